// A model of the policy of RMM's pool_memory_resource, for the virtual GPU, which RMM's wheels cannot see.
//
// Each stream has its own free list, searched best fit. A stream that finds nothing takes a block from another
// stream's list; then merges the other lists into its own, one at a time; then grows the pool.
#include <algorithm>
#include <set>
#include <vector>

#include "api.h"
#include "cuda.hpp"
#include "gaps.hpp"

using namespace alloclab;

namespace {

constexpr size_t kAlignment = 256;

void* as_pointer(uint64_t address) { return reinterpret_cast<void*>(address); }

struct Lane {
  Stream stream;
  Event last_free;
  Gaps blocks;
  bool listed = true;  // a list that was merged away is not visited again until its stream next calls
};

struct Pool {
  size_t maximum_bytes, bytes = 0;
  std::set<uint64_t> chunks{};  // the starts of what cudaMalloc gave; blocks never merge across one
  std::vector<Lane> lanes{};    // RMM orders them by event handle; here that is the order of first use

  Lane& lane_of(Stream stream) {
    if (reinterpret_cast<uintptr_t>(stream) == 1) stream = nullptr;  // two names for the default stream
    auto found = std::find_if(lanes.begin(), lanes.end(), [&](const Lane& lane) { return lane.stream == stream; });
    Lane& lane = found != lanes.end() ? *found : lanes.emplace_back(Lane{stream, cuda::create_event(), {}});
    lane.listed = true;
    return lane;
  }

  // Asks for `wanted`, halving down to `least` while the card refuses. The part past `keep` joins the free list.
  void* grow(Lane& lane, size_t wanted, size_t least, size_t keep) {
    for (;; wanted = std::max(least, wanted / 2)) {
      if (const auto start = reinterpret_cast<uint64_t>(cuda::try_malloc(wanted))) {
        bytes += wanted;
        chunks.insert(start);
        if (wanted > keep) lane.blocks.put(start + keep, wanted - keep, chunks);
        return as_pointer(start);
      }
      if (wanted == least) return nullptr;
    }
  }
};

Pool* pool = nullptr;

}  // namespace

int rmm_model_open(size_t initial_bytes, size_t maximum_bytes) {
  pool = new Pool{maximum_bytes};
  return initial_bytes == 0 || pool->grow(pool->lane_of(nullptr), initial_bytes, initial_bytes, 0);
}

void rmm_model_close() {
  if (!pool) return;
  for (const uint64_t chunk : pool->chunks) cuda::free(as_pointer(chunk));
  for (const Lane& lane : pool->lanes) cuda::destroy_event(lane.last_free);
  delete pool;
  pool = nullptr;
}

void* rmm_model_allocate(size_t bytes, int, void* stream) {
  bytes = align_up(bytes, kAlignment);
  Lane& own = pool->lane_of(stream);
  if (const uint64_t start = own.blocks.take(bytes); start != Gaps::kNone) return as_pointer(start);
  for (const bool merge : {false, true}) {
    for (Lane& other : pool->lanes) {
      if (&other == &own || !other.listed) continue;
      if (merge) {
        other.blocks.drain_into(own.blocks, pool->chunks);
        other.listed = false;
      }
      const uint64_t start = (merge ? own : other).blocks.take(bytes);
      if (start != Gaps::kNone || merge) cuda::wait(stream, other.last_free);
      if (start != Gaps::kNone) return as_pointer(start);
    }
  }
  const size_t room = pool->maximum_bytes - pool->bytes;
  if (bytes > align_up(room, kAlignment)) return nullptr;
  return pool->grow(own, std::max(bytes, align_up(room, kAlignment) / 2), bytes, bytes);
}

void rmm_model_deallocate(void* pointer, size_t bytes, int, void* stream) {
  Lane& own = pool->lane_of(stream);
  cuda::record(own.last_free, stream);
  own.blocks.put(reinterpret_cast<uint64_t>(pointer), align_up(bytes, kAlignment), pool->chunks);
}

size_t rmm_model_largest_free() {
  size_t largest = 0;
  for (const Lane& lane : pool->lanes) largest = std::max(largest, lane.blocks.largest());
  return largest;
}

size_t rmm_model_pool_size() { return pool->bytes; }
