// Places blocks by best fit in memory that is mapped once, from end to end. A block that fits no gap gets a view: a
// second mapping, which shows several gaps side by side. Views are kept, so a repeated step calls no driver.
//
// The memory grows only when the gaps together are too small. So where a block goes depends on the requests so far, and
// never on the cap, on streams or on empty_cache. Whatever fits one cap fits every larger one, on any card.
#include <algorithm>
#include <atomic>
#include <list>
#include <memory>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "api.h"
#include "heap.hpp"
#include "problem.hpp"
#include "stitching.hpp"

using namespace alloclab;

namespace {

// The driver's time goes by the number of handles, and the waste at the edge of a gap by their size. So the handles
// that are added for a block are a share of it.
constexpr size_t kHandlesPerBlock = 192, kLargestHandleBytes = 8 * kPageBytes;
// Of the views that hold no block. Past either bound, the half that were used longest ago are dropped.
constexpr size_t kMostIdleViews = 1024, kMostIdleBytesPerByte = 32;
constexpr size_t kMostSeats = 4096;
constexpr size_t kEndless = size_t{1} << 47;

PerCard<std::atomic<uint64_t>> page_moves{};  // read without the wrapper's lock

struct View {
  char* base;
  size_t bytes;
  Pieces pieces;  // whole handles
  size_t blocks = 0;
  uint64_t last_use = 0;
};

// A place for a block in a view.
struct Seat {
  View* view;
  char* address;
  Pieces pieces;
  uint64_t releases;  // of handles, when it was last known to be mapped
  bool is_taken = false;
};

class Remap {
 public:
  Remap(char* base, size_t cap_bytes) : most_bytes_(cap_bytes), cap_bytes_(cap_bytes), handles_(base) {}

  void* allocate(size_t bytes, Stream stream) {
    if (bytes > most_bytes_) return nullptr;
    bytes = align_up(bytes, Heap::kAlignment);
    // Blocks of whole pages start on a page, and so leave no part of one to waste.
    const Heap::Place place = bytes % kPageBytes ? heap_.find(bytes) : heap_.find(bytes, kPageBytes);
    if (place.offset + bytes > handles_.mapped_up_to()) return allocate_with_care(place, bytes, stream);
    return take(place, bytes, stream);
  }

  // False if no live block starts there.
  bool deallocate(void* pointer, Stream stream) {
    const uint64_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(handles_.base());
    return offset < most_bytes_ ? heap_.give_back(offset, order_.freed_on(stream)) : leave_seat(pointer, stream);
  }

  // The host waits for the whole card, since a stream that the program never told us of would fault on an unmapped
  // page, where another allocator would forgive it.
  void empty_cache() {
    if (!idle_bytes() && dropped_.empty()) return;
    cuda::synchronize_device();
    for (const Span& gap : gaps()) handles_.release_within(gap);
    unmap_dropped_views();
    wrapper_note_reserved(handles_.held_bytes());
  }

  void limit(size_t cap_bytes) {
    cap_bytes_ = std::min(cap_bytes, most_bytes_);
    if (handles_.held_bytes() > cap_bytes_ && !cuda::is_capturing(nullptr)) empty_cache();
  }

  size_t spare_bytes() { return cap_bytes_ - std::min(cap_bytes_, handles_.held_bytes() - idle_bytes()); }

  bool share_with_peers() const { return handles_.grant_access_again(); }

  void close() {
    cuda::synchronize_device();
    dropped_.splice(dropped_.end(), views_);
    unmap_dropped_views();
    handles_.truncate(0);
    cuda::free_addresses(handles_.base(), std::max(most_bytes_, kPageBytes));
    order_.close();
  }

 private:
  __attribute__((always_inline)) void* take(Heap::Place place, size_t bytes, Stream stream) {
    order_.before_use_on(stream, place.gap->users);
    heap_.take(place, bytes);
    return handles_.base() + place.offset;
  }

  // The place is past the end of the memory, or above some that was given back.
  __attribute__((noinline)) void* allocate_with_care(Heap::Place place, size_t bytes, Stream stream) {
    if (place.offset + bytes > handles_.end() && bytes >= kPageBytes) {
      if (Seat* const seat = remembered_seat(bytes)) return take_seat(*seat, stream);
      const std::vector<Span> free = gaps();
      if (Seat* const seat = seat_in_a_view(free, bytes)) return take_seat(*seat, stream);
      const Pieces pieces = gather(free, handles_, bytes);
      uint64_t top = handles_.end();
      for (const Span& piece : pieces) top = std::max(top, piece.end);
      if (align_up(top, kPageBytes) < align_up(place.offset + bytes, kPageBytes)) {
        if (pieces.size() > 1) return take_new_view(pieces, top, bytes, stream);
        place = place_of(pieces.front());  // it was passed over only because it does not start on a page
      }
    }
    const Span whole{place.offset, place.offset + bytes};
    const uint64_t old_end = handles_.end();
    if (!grow(whole.end, bytes)) return nullptr;
    if (map(handles_.base() + whole.start, {whole}, stream)) return take(place, bytes, stream);
    return fail(old_end);
  }

  Heap::Place place_of(const Span& piece) const { return heap_.find_at(piece.start, piece.bytes()); }

  bool grow(uint64_t end, size_t block_bytes) {
    if (end <= handles_.end()) return true;
    if (align_up(end, kPageBytes) > cap_bytes_) return false;
    const size_t share = block_bytes / kHandlesPerBlock / kPageBytes * kPageBytes;
    handles_.extend(end, std::clamp(share, kPageBytes, kLargestHandleBytes));
    return true;
  }

  // A request that fails leaves the layout as it was.
  void* fail(uint64_t old_end) {
    handles_.truncate(old_end);
    wrapper_note_reserved(handles_.held_bytes());
    return nullptr;
  }

  bool try_to_map(char* address, const Pieces& pieces) {
    const auto maps = [&](const Span& piece) {
      return handles_.map(std::exchange(address, address + piece.bytes()), piece, cap_bytes_);
    };
    const bool is_mapped = std::all_of(pieces.begin(), pieces.end(), maps);
    if (is_mapped) wrapper_note_reserved(handles_.held_bytes());
    return is_mapped;
  }

  // Idle memory has to move only if the cap was lowered, or if others took what empty_cache gave back.
  bool map(char* address, const Pieces& pieces, Stream stream) {
    if (try_to_map(address, pieces)) return true;
    if (cuda::is_capturing(stream)) return false;
    empty_cache();
    const uint64_t held_bytes = handles_.held_bytes();
    if (!try_to_map(address, pieces)) return false;
    page_moves[cuda::card()] += (handles_.held_bytes() - held_bytes) / kPageBytes;
    return true;
  }

  Seat* remembered_seat(size_t bytes) {
    const auto is_free = [&](const Span& piece) { return place_of(piece).gap != nullptr; };
    for (Seat* const seat : seats_by_size_[bytes]) {
      if (!seat->is_taken && std::all_of(seat->pieces.begin(), seat->pieces.end(), is_free)) return seat;
    }
    return nullptr;
  }

  Seat* seat_in_a_view(const std::vector<Span>& free, size_t bytes) {
    for (View& view : views_) {
      uint64_t position = 0;
      if (view.bytes < bytes) continue;
      Pieces pieces = room_in(view.pieces, free, bytes, position);
      if (!pieces.empty()) return &remember({&view, view.base + position, std::move(pieces), kNever}, bytes);
    }
    return nullptr;
  }

  void* take_new_view(const Pieces& pieces, uint64_t top, size_t bytes, Stream stream) {
    const uint64_t old_end = handles_.end();
    if (!grow(top, bytes)) return nullptr;
    drop_old_views(stream);
    View view{nullptr, 0, {}};
    for (const Span& piece : pieces) {
      view.bytes +=
          view.pieces.emplace_back(Span{handles_.edge_below(piece.start), handles_.edge_above(piece.end)}).bytes();
    }
    view.base = cuda::try_reserve_addresses(view.bytes);
    if (view.base) {
      char* const address = view.base + (pieces.front().start - view.pieces.front().start);
      if (map(address, pieces, stream)) {
        return take_seat(remember({&views_.emplace_back(view), address, pieces, handles_.releases()}, bytes), stream);
      }
      unmap(view);
    }
    return fail(old_end);
  }

  Seat& remember(Seat seat, size_t bytes) {
    if (seats_.size() >= kMostSeats + taken_.size()) forget_free_seats();
    return *seats_by_size_[bytes].emplace_back(&seats_.emplace_back(std::move(seat)));
  }

  void forget_free_seats() {
    seats_by_size_.clear();
    seats_.remove_if([](const Seat& seat) { return !seat.is_taken; });
  }

  void* take_seat(Seat& seat, Stream stream) {
    const bool is_mapped = seat.releases == handles_.releases();
    if (!is_mapped && !map(seat.address, seat.pieces, stream)) return fail(handles_.end());
    seat.releases = handles_.releases();
    for (const Span& piece : seat.pieces) take(place_of(piece), piece.bytes(), stream);
    seat.is_taken = true;
    ++seat.view->blocks;
    seat.view->last_use = ++uses_;
    taken_.emplace(seat.address, &seat);
    return seat.address;
  }

  __attribute__((noinline)) bool leave_seat(void* address, Stream stream) {
    const auto entry = taken_.extract(address);
    if (!entry) return false;
    Seat& seat = *entry.mapped();
    const Users users = order_.freed_on(stream);
    for (const Span& piece : seat.pieces) heap_.give_back(piece.start, users);
    seat.is_taken = false;
    --seat.view->blocks;
    return true;
  }

  // A capture forbids waiting, so there they are unmapped later. They are out of use at once, to keep placement the
  // same.
  void drop_old_views(Stream stream) {
    std::vector<uint64_t> last_uses;
    size_t idle_bytes = 0;
    for (const View& view : views_) {
      if (view.blocks) continue;
      last_uses.push_back(view.last_use);
      idle_bytes += view.bytes;
    }
    if (last_uses.size() >= kMostIdleViews || idle_bytes > kMostIdleBytesPerByte * handles_.end()) {
      std::sort(last_uses.begin(), last_uses.end());
      for (auto next = views_.begin(); next != views_.end();) {
        const auto view = next++;
        if (!view->blocks && view->last_use <= last_uses[last_uses.size() / 2])
          dropped_.splice(dropped_.end(), views_, view);
      }
      forget_free_seats();
    }
    if (dropped_.empty() || cuda::is_capturing(stream)) return;
    cuda::synchronize_device();
    unmap_dropped_views();
  }

  void unmap_dropped_views() {
    for (; !dropped_.empty(); dropped_.pop_front()) unmap(dropped_.front());
  }

  void unmap(const View& view) {
    char* address = view.base;
    for (const Span& piece : view.pieces) {
      handles_.unmap(address, piece);
      address += piece.bytes();
    }
    cuda::free_addresses(view.base, view.bytes);
  }

  std::vector<Span> gaps() {
    std::vector<Span> found;
    heap_.each_gap([&](const Block& gap) {
      found.push_back({gap.offset, std::min(gap.offset + gap.bytes, handles_.end())});
    });
    std::sort(found.begin(), found.end(), [](Span a, Span b) { return a.start < b.start; });
    return found;
  }

  uint64_t idle_bytes() {
    uint64_t bytes = 0;
    for (const Span& gap : gaps()) bytes += handles_.held_within(gap);
    return bytes;
  }

  static constexpr uint64_t kNever = UINT64_MAX;

  const size_t most_bytes_;  // the cap that it was opened with, and so its addresses
  size_t cap_bytes_;
  Handles handles_;
  Heap heap_{kEndless, Heap::Top::kOpen};
  StreamOrder order_;
  std::list<View> views_, dropped_;
  std::list<Seat> seats_;
  std::unordered_map<size_t, std::vector<Seat*>> seats_by_size_;
  std::unordered_map<void*, Seat*> taken_;
  uint64_t uses_ = 0;
};

PerCard<Remap*> remaps{};

}  // namespace

const char* remap_open(size_t cap_bytes) {
  return problem_in([&] {
    if (!cuda::can_map_pages()) throw std::runtime_error("this card and driver cannot map memory in pages of 2 MiB");
    cap_bytes = cap_bytes / kPageBytes * kPageBytes;
    char* const base = cuda::try_reserve_addresses(std::max(cap_bytes, kPageBytes));
    if (!base) throw std::runtime_error("the driver would not reserve enough addresses (see ulimit -v)");
    page_moves[cuda::card()] = 0;
    remaps[cuda::card()] = new Remap(base, cap_bytes);
  });
}

const char* remap_prove_aliases() {
  return problem_in([] {
    char* const base = cuda::try_reserve_addresses(2 * kPageBytes);
    char* const alias = base + kPageBytes;
    Handles page(base);
    page.extend(kPageBytes, kPageBytes);
    if (!base || !page.map(alias, {0, kPageBytes}, kPageBytes))
      throw std::runtime_error("the card has no page to spare");
    constexpr uint64_t kWord = 0x0123456789abcdef, kLast = kPageBytes - sizeof kWord;
    cuda::write_word(base, kWord);
    cuda::write_word(alias + kLast, ~kWord);
    const bool is_shared = cuda::read_word(alias) == kWord && cuda::read_word(base + kLast) == ~kWord;
    page.truncate(0);
    cuda::free_addresses(base, 2 * kPageBytes);
    if (!is_shared)
      throw std::runtime_error("bytes written through one mapping of a page were not read through another");
  });
}

void remap_share_with_peers() {
  if (!remaps[cuda::card()]->share_with_peers()) throw std::runtime_error("the driver has no room to map a peer");
}

void remap_close() {
  const std::unique_ptr<Remap> remap(std::exchange(remaps[cuda::card()], nullptr));
  if (remap) remap->close();
}

void* remap_allocate(size_t bytes, int card, void* stream) { return remaps[card]->allocate(bytes, stream); }

void remap_deallocate(void* pointer, size_t, int card, void* stream) {
  if (!remaps[card]->deallocate(pointer, stream)) {
    throw std::invalid_argument("remap was given a pointer that it did not hand out, or the same one twice");
  }
}

size_t remap_largest_free() { return remaps[cuda::card()]->spare_bytes(); }
void remap_empty_cache() { remaps[cuda::card()]->empty_cache(); }
void remap_limit(size_t cap_bytes) { remaps[cuda::card()]->limit(cap_bytes); }
uint64_t remap_page_moves() { return page_moves[cuda::card()]; }
