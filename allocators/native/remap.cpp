// Places blocks in a range of addresses far larger than the card, and backs only the pages that they touch.
// Pages under free blocks stay where they are until the cap is reached, and are then moved to where they are needed.
//
// Where a block goes depends only on the requests so far, never on the cap, on streams or on which pages are mapped.
// So whatever fits one cap fits every larger one, and fits on a card as it does on the virtual GPU.
#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

#include "api.h"
#include "heap.hpp"
#include "page_table.hpp"

using namespace alloclab;

namespace {

// Each kind of block has a region of addresses to itself. Blocks of whole pages then never waste a byte, and a small
// block that outlives its neighbours does not hold a page among the large ones.
enum Kind { kWholePages, kLarge, kSmall, kKinds };
constexpr size_t kSmallBytes = size_t{1} << 20;

struct Region {
  uint64_t mapped_up_to;  // every page of the region below this offset is mapped, so most requests need not look
  Heap heap;
};

// Addresses cost nothing, so a region has far more than a job is likely to fragment. Sizes are given as powers of two.
constexpr size_t kAddressesPerByte = 8;
constexpr int kFewestRegionBits = 37, kMostRegionBits = 42;

// Read without the wrapper's lock.
std::atomic<uint64_t> reserved_bytes{0}, peak_reserved_bytes{0}, page_moves{0};

// Mapped pages that no live block touches.
struct Idle {
  std::vector<size_t> pages;
  Users users;
};

class Remap {
 public:
  Remap(char* base, int region_bits, size_t cap_bytes)
      : region_bits_(region_bits),
        cap_pages_(cap_bytes / kPageBytes),
        table_(base, start_of(kKinds)),
        regions_{new_region(kWholePages), new_region(kLarge), new_region(kSmall)} {}

  void* allocate(size_t bytes, Stream stream) {
    Region& region = region_for(bytes);
    Users users;
    const uint64_t offset = region.heap.take(bytes, users);
    if (offset == Heap::kFull) return nullptr;
    if (offset + bytes > region.mapped_up_to && !back(region, offset, bytes, stream, users)) return nullptr;
    order_.before_use_on(stream, users);
    return table_.base() + offset;
  }

  // False if no live block starts there.
  bool deallocate(void* pointer, Stream stream) {
    const uint64_t offset = static_cast<char*>(pointer) - table_.base(), kind = offset >> region_bits_;
    return kind < kKinds && regions_[kind].heap.give_back(offset, order_.freed_on(stream));
  }

  void empty_cache() {
    const Idle idle = find_idle(SIZE_MAX);
    about_to_unmap(idle);
    table_.release(idle.pages);
    count_reserved();
  }

  size_t spare_bytes() {
    return (cap_pages_ - table_.mapped_pages() + find_idle(SIZE_MAX).pages.size()) * kPageBytes;
  }

  void close() {
    cuda::synchronize_device();
    table_.close();
    order_.close();
  }

 private:
  uint64_t start_of(size_t kind) const { return kind << region_bits_; }
  Region new_region(Kind kind) const { return {start_of(kind), Heap(start_of(1), Heap::Top::kOpen, start_of(kind))}; }

  Region& region_for(size_t bytes) {
    if (bytes < kSmallBytes) return regions_[kSmall];
    return align_up(bytes, Heap::kAlignment) % kPageBytes ? regions_[kLarge] : regions_[kWholePages];
  }

  void about_to_unmap(const Idle& idle) {
    order_.before_unmapping(idle.users);
    for (const size_t page : idle.pages) {
      uint64_t& mapped_up_to = regions_[page * kPageBytes >> region_bits_].mapped_up_to;
      mapped_up_to = std::min<uint64_t>(mapped_up_to, page * kPageBytes);
    }
  }

  // Best fit uses the largest free blocks last, and each from the bottom up, so their top pages are given up first.
  Idle find_idle(size_t most) {
    Idle idle;
    for (Region& region : regions_) {
      region.heap.free_blocks().each_from_largest(kPageBytes, [&](const Block& gap) {
        const size_t before = idle.pages.size();
        table_.collect_mapped(pages_within(gap.offset, gap.bytes), most, idle.pages);
        if (idle.pages.size() > before) idle.users.add(gap.users);
        return idle.pages.size() < most;
      });
    }
    return idle;
  }

  // Fewer than were asked for if the cap is reached, or if others have filled the card.
  std::vector<PhysicalPage> create_pages(size_t wanted) const {
    std::vector<PhysicalPage> physical;
    while (physical.size() < std::min(wanted, cap_pages_ - table_.mapped_pages())) {
      const std::optional<PhysicalPage> page = cuda::try_create_page();
      if (!page) break;
      physical.push_back(*page);
    }
    return physical;
  }

  // Unmaps this many idle pages and adds them to `physical`, or does nothing and returns false.
  bool take_idle_pages(size_t count, Stream stream, std::vector<PhysicalPage>& physical) {
    const Idle idle = find_idle(count);
    // A capture forbids waiting, and the graph would later run on the pages that had been taken from it.
    if (idle.pages.size() < count || cuda::is_capturing(stream)) return false;
    about_to_unmap(idle);
    for (const size_t page : idle.pages) physical.push_back(table_.unmap(page));
    page_moves += count;
    return true;
  }

  // Puts memory behind a block that has just been placed. If there is not enough, takes it back and returns false.
  __attribute__((noinline)) bool back(Region& region, uint64_t offset, size_t bytes, Stream stream, Users users) {
    const PageSpan span = pages_touched(offset, bytes);
    if (!table_.all_mapped(span) && !map_missing(span, stream)) {
      region.heap.give_back(offset, users);
      return false;
    }
    if (span.first * kPageBytes <= region.mapped_up_to) region.mapped_up_to = span.last * kPageBytes;
    return true;
  }

  bool map_missing(PageSpan span, Stream stream) {
    const std::vector<size_t> missing = table_.unmapped_in(span);
    std::vector<PhysicalPage> physical = create_pages(missing.size());
    if (physical.size() < missing.size() && !take_idle_pages(missing.size() - physical.size(), stream, physical)) {
      std::for_each(physical.begin(), physical.end(), cuda::release_page);
      return false;
    }
    const bool mapped = table_.map(missing, physical);
    count_reserved();
    return mapped;
  }

  void count_reserved() const {
    reserved_bytes = table_.mapped_pages() * kPageBytes;
    peak_reserved_bytes = std::max<uint64_t>(peak_reserved_bytes, reserved_bytes);
  }

  int region_bits_;
  size_t cap_pages_;
  PageTable table_;
  Region regions_[kKinds];
  StreamOrder order_;
};

Remap* remap = nullptr;

}  // namespace

const char* remap_open(size_t cap_bytes) try {
  if (!cuda::can_map_pages()) return "this card and driver cannot map memory in pages of 2 MiB";
  reserved_bytes = peak_reserved_bytes = page_moves = 0;
  int bits = kFewestRegionBits;
  while (bits < kMostRegionBits && (size_t{1} << bits) / kAddressesPerByte < cap_bytes) ++bits;
  for (; size_t{1} << bits >= std::max(cap_bytes, kPageBytes); --bits) {  // where addresses are limited, fewer will do
    if (char* base = cuda::try_reserve_addresses(size_t{kKinds} << bits)) {
      remap = new Remap(base, bits, cap_bytes);
      return nullptr;
    }
  }
  return "the driver would not reserve enough addresses (see ulimit -v)";
} catch (const std::runtime_error& error) {
  static std::string problem;
  problem = error.what();
  return problem.c_str();
}

void remap_close() {
  if (!remap) return;
  remap->close();
  delete remap;
  remap = nullptr;
  reserved_bytes = 0;
}

void* remap_allocate(size_t bytes, int, void* stream) { return remap->allocate(bytes, stream); }

void remap_deallocate(void* pointer, size_t, int, void* stream) {
  if (!remap->deallocate(pointer, stream)) {
    throw std::invalid_argument("remap was given a pointer that it did not hand out, or the same one twice");
  }
}

size_t remap_largest_free() { return remap->spare_bytes(); }
void remap_empty_cache() { remap->empty_cache(); }
uint64_t remap_reserved_bytes() { return reserved_bytes; }
uint64_t remap_peak_reserved_bytes() { return peak_reserved_bytes; }
void remap_reset_peak() { peak_reserved_bytes = reserved_bytes.load(); }
uint64_t remap_page_moves() { return page_moves; }
