// Pairs a trace's allocations with their frees, and replays a trace through any allocate and deallocate pair.
#include <vector>

#include "address_map.hpp"
#include "api.h"

using alloclab::AddressMap;

namespace {

// Stream 0 is the default one. The virtual GPU accepts any other handle; a real card gets streams of its own.
struct Target {
  allocate_fn allocate;
  deallocate_fn deallocate;
  void* const* streams;
  void (*empty_cache)();                                   // may be null
  void (*expect_segment)(uint64_t address, size_t bytes);  // may be null
};

struct Replay {
  struct Block {
    void* pointer;
    size_t bytes;
    void* stream;
  };

  Target target;
  AddressMap by_recorded_address{};
  std::vector<Block> blocks{};
  std::vector<uint32_t> spare{};

  void* allocate(const trace_event& event) {
    void* stream = target.streams[event.stream];
    const Block block{target.allocate(event.bytes, 0, stream), event.bytes, stream};
    if (!block.pointer) return nullptr;
    if (spare.empty()) {
      spare.push_back(static_cast<uint32_t>(blocks.size()));
      blocks.emplace_back();
    }
    blocks[spare.back()] = block;
    by_recorded_address.insert(event.address, spare.back());
    spare.pop_back();
    return block.pointer;
  }

  void* free(const trace_event& event) {
    Block& block = blocks[spare.emplace_back(by_recorded_address.take(event.address))];
    void* pointer = block.pointer;
    target.deallocate(pointer, block.bytes, 0, target.streams[event.stream]);
    block.pointer = nullptr;
    return pointer;
  }
};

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

Replay* replay_open(const Target* target) { return new Replay{*target}; }

// The events must pair. Returns how many were done: fewer than `count` if an allocation failed.
// `addresses` may be null; else it receives the address that each block has in this replay.
size_t replay_run(Replay* replay, const trace_event* events, size_t count, uint64_t* addresses) {
  const Target& target = replay->target;
  for (size_t i = 0; i < count; ++i) {
    const trace_event& event = events[i];
    void* pointer = nullptr;
    if (event.kind == TRACE_ALLOC) {
      if (!(pointer = replay->allocate(event))) return i;
    } else if (event.kind == TRACE_FREE) {
      pointer = replay->free(event);
    } else if (event.kind == TRACE_EMPTY_CACHE && target.empty_cache) {
      target.empty_cache();
    } else if (event.kind == TRACE_RESERVE && target.expect_segment) {
      target.expect_segment(event.address, event.bytes);
    }
    if (addresses) addresses[i] = reinterpret_cast<uintptr_t>(pointer);
  }
  return count;
}

// Frees whatever is still live.
void replay_close(Replay* replay) {
  for (const Replay::Block& block : replay->blocks) {
    if (block.pointer) replay->target.deallocate(block.pointer, block.bytes, 0, block.stream);
  }
  delete replay;
}

}  // extern "C"
