// Serves requests at offsets that were planned ahead. The slab has the plan at the bottom and an arena above it,
// for requests that the plan did not foresee or whose place is still in use. `allocator=arena` has an empty plan.
#include <stdexcept>
#include <utility>

#include "address_map.hpp"
#include "api.h"
#include "heap.hpp"
#include "occupancy.hpp"
#include "plan_cursor.hpp"

using namespace alloclab;

namespace {

struct Cuts {
  uint32_t first, last;  // cuts; equal for a block that lies beyond the slab
};

struct Planned {
  char* base;
  std::vector<uint64_t> cuts;
  std::vector<Cuts> spans;
  PlanCursor cursor;
  Occupancy occupancy;
  Heap heap;
  AddressMap cut_at{};
  StreamOrder order{};
  Users users{};  // of the plan's memory as a whole
  uint64_t hits = 0, misses = 0;

  bool usable(size_t index) const {
    const Cuts span = spans[index];
    return span.first != span.last && occupancy.is_free(span.first, span.last);
  }

  void* take(Cuts span, Stream stream) {
    order.before_use_on(stream, users);
    occupancy.take(span.first, span.last);
    return base + cuts[span.first];
  }

  // Calls `visit` with each free stretch of the plan's memory, from the top down.
  template <class Visit>
  void each_gap(const Visit& visit) const {
    for (auto top = static_cast<uint32_t>(cuts.size() - 1); top != Occupancy::kNone;) {
      const uint32_t below = occupancy.start_before(top);
      visit(Cuts{below == Occupancy::kNone ? 0 : occupancy.end_of(below), top});
      top = below;
    }
  }

  size_t bytes_in(Cuts span) const { return cuts[span.last] - cuts[span.first]; }

  __attribute__((noinline)) void* take_unplanned(size_t bytes, Stream stream) {
    ++misses;
    const size_t aligned = align_up(bytes, Heap::kAlignment);
    if (const Heap::Place place = heap.find(aligned); place.gap) {
      order.before_use_on(stream, place.gap->users);
      heap.take(place, aligned);
      return base + cuts.back() + place.offset;
    }
    // Better to spoil some of the plan than to fail while its memory lies idle.
    Cuts best{0, 0};
    each_gap([&](Cuts gap) {
      if (bytes_in(gap) >= bytes && (best.first == best.last || bytes_in(gap) < bytes_in(best))) best = gap;
    });
    if (best.first == best.last) return nullptr;
    best.first = std::upper_bound(cuts.begin(), cuts.end(), cuts[best.last] - bytes) - cuts.begin() - 1;
    return take(best, stream);
  }
};

PerCard<Planned*> on_card{};

}  // namespace

int planned_open(size_t slab_bytes, const uint64_t* sizes, const uint64_t* offsets, size_t count) {
  char* base = cuda::try_malloc(slab_bytes);
  if (!base && slab_bytes) return 0;
  std::vector<uint64_t> aligned(count), cuts{0};
  const auto in_slab = [&](size_t i) { return offsets[i] <= slab_bytes && aligned[i] <= slab_bytes - offsets[i]; };
  AddressMap cut_at;
  cut_at.insert(0, 0);
  for (size_t i = 0; i < count; ++i) {
    aligned[i] = align_up(sizes[i], Heap::kAlignment);
    if (!in_slab(i)) continue;
    for (const uint64_t cut : {offsets[i], offsets[i] + aligned[i]}) {
      if (cut_at.get(cut) == AddressMap::kMissing) cut_at.insert(cuts.emplace_back(cut), 0);
    }
  }
  std::sort(cuts.begin(), cuts.end());
  cut_at = {};
  for (uint32_t index = 0; index < cuts.size(); ++index) cut_at.insert(cuts[index], index);
  std::vector<Cuts> spans(count);
  for (size_t i = 0; i < count; ++i) {
    if (in_slab(i)) spans[i] = {cut_at.get(offsets[i]), cut_at.get(offsets[i] + aligned[i])};
  }
  on_card[cuda::card()] = new Planned{base, cuts, std::move(spans), PlanCursor(std::move(aligned)),
                                      Occupancy(cuts.size()), Heap(slab_bytes - cuts.back()), std::move(cut_at)};
  return 1;
}

void planned_close() {
  Planned* const planned = std::exchange(on_card[cuda::card()], nullptr);
  if (!planned) return;
  cuda::free(planned->base);
  planned->order.close();
  delete planned;
}

void* planned_allocate(size_t bytes, int card, void* stream) {
  Planned& self = *on_card[card];
  if (self.spans.empty()) return self.take_unplanned(bytes, stream);
  const auto usable = [&](size_t index) { return self.usable(index); };
  const size_t index = self.cursor.follow(align_up(bytes, Heap::kAlignment), usable);
  if (index == PlanCursor::kLost || !usable(index)) return self.take_unplanned(bytes, stream);
  ++self.hits;
  return self.take(self.spans[index], stream);
}

void planned_deallocate(void* pointer, size_t, int card, void* stream) {
  Planned& self = *on_card[card];
  const uint64_t offset = static_cast<char*>(pointer) - self.base;
  const Users users = self.order.freed_on(stream);
  if (offset < self.cuts.back()) {
    self.users.add(users);
    const uint32_t cut = self.cut_at.get(offset);
    if (cut != AddressMap::kMissing && self.occupancy.give_back(cut)) return;
  } else if (self.heap.give_back(offset - self.cuts.back(), users)) {
    return;
  }
  throw std::invalid_argument("the allocator was given a pointer that it did not hand out, or the same one twice");
}

size_t planned_largest_free() {
  Planned* const planned = on_card[cuda::card()];
  size_t largest = planned->heap.largest_free_bytes();
  planned->each_gap([&](Cuts gap) { largest = std::max(largest, planned->bytes_in(gap)); });
  return largest;
}

void planned_rewind(size_t request) {
  Planned* const planned = on_card[cuda::card()];
  planned->cursor.rewind(request);
  planned->hits = planned->misses = 0;
}

uint64_t planned_hits() { return on_card[cuda::card()]->hits; }
uint64_t planned_misses() { return on_card[cuda::card()]->misses; }
