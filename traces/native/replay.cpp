// Pairs a trace's allocations with their frees, and replays a trace through any allocate and deallocate pair.
#include <map>

#include "address_map.hpp"
#include "api.h"
#include "ties.hpp"

using alloclab::AddressMap;

namespace {

// Stream 0 is the default one. The virtual GPU accepts any other handle; a real card gets streams of its own.
struct Target {
  allocate_fn allocate;
  deallocate_fn deallocate;
  void* const* streams;
  void (*empty_cache)();                                   // may be null
  void (*expect_segment)(uint64_t address, size_t bytes);  // may be null
  alloclab::Ties* ties;                                    // may be null
};

// Kept out of the replay's loop, which it would slow for every other trace.
__attribute__((noinline)) void* settle_tie(const Target& target, const trace_event* events, size_t index, void* given) {
  const size_t bytes = events[index].bytes;
  void* const stream = target.streams[events[index].stream];
  const auto allocate = [&] { return target.allocate(bytes, 0, stream); };
  const auto deallocate = [&](void* block) { target.deallocate(block, bytes, 0, stream); };
  return target.ties->settle(events, index, given, allocate, deallocate);
}

}  // namespace

extern "C" {

// ends[i] becomes the index of the free of the allocation at i, or `count` if it has none.
// Returns the index of the first event that does not pair, or `count`.
size_t trace_pair(const trace_event* events, size_t count, uint32_t* ends) {
  AddressMap live;
  for (uint32_t i = 0; i < count; ++i) {
    const trace_event& event = events[i];
    ends[i] = static_cast<uint32_t>(count);
    if (event.kind != TRACE_ALLOC && event.kind != TRACE_FREE) continue;
    const uint32_t earlier = live.take(event.address);
    if (event.kind == TRACE_ALLOC) {
      if (earlier != AddressMap::kMissing || event.bytes == 0) return i;
      live.insert(event.address, i);
    } else {
      if (earlier == AddressMap::kMissing || events[earlier].bytes != event.bytes) return i;
      ends[earlier] = i;
    }
  }
  return count;
}

// The index of the first allocation that shares a byte with a live block, or `count`.
size_t trace_first_overlap(const trace_event* events, size_t count) {
  std::map<uint64_t, uint64_t> start_by_end;
  for (size_t i = 0; i < count; ++i) {
    const uint64_t start = events[i].address, end = start + events[i].bytes;
    if (events[i].kind == TRACE_FREE) start_by_end.erase(end);
    if (events[i].kind != TRACE_ALLOC) continue;
    const auto next = start_by_end.upper_bound(start);
    if (next != start_by_end.end() && next->second < end) return i;
    start_by_end.emplace_hint(next, end, start);
  }
  return count;
}

// From here on, the target breaks ties as the recording did. A process has one replay at a time.
void replay_follow_ties(Target* target, size_t start_events) {
  static alloclab::Ties ties;
  ties = alloclab::Ties(start_events);
  target->ties = &ties;
}

// Does events [first, last), and returns the index at which it stopped: before `last` if an allocation failed.
// `addresses` has a place for each event and one more. An allocation writes its address there, and at its free.
size_t replay_run(const Target* target, const trace_event* events, const uint32_t* ends, void** addresses, size_t first,
                  size_t last) {
  for (size_t i = first; i < last; ++i) {
    const trace_event& event = events[i];
    if (event.kind == TRACE_ALLOC) {
      void* block = target->allocate(event.bytes, 0, target->streams[event.stream]);
      if (target->ties) block = settle_tie(*target, events, i, block);
      addresses[i] = addresses[ends[i]] = block;
      if (!block) return i;
    } else if (event.kind == TRACE_FREE) {
      target->deallocate(addresses[i], event.bytes, 0, target->streams[event.stream]);
    } else if ((event.kind == TRACE_EMPTY_CACHE || event.kind == TRACE_OOM) && target->empty_cache) {
      target->empty_cache();  // PyTorch gives its cache back before it lets a request fail
    } else if (event.kind == TRACE_RESERVE && target->expect_segment) {
      target->expect_segment(event.address, event.bytes);
    }
  }
  return last;
}

}  // extern "C"
