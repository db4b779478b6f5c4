// A model of the policy of RMM's pool_memory_resource, for the virtual GPU, which RMM's wheels cannot see.
//
// Each stream has its own free list, searched best fit. A stream that finds nothing takes a block from another
// stream's list; then merges the other lists into its own, one at a time; then grows the pool.
#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "address_map.hpp"
#include "api.h"
#include "cuda.hpp"

using namespace alloclab;

namespace {

constexpr size_t kAlignment = 256;

using Chunks = std::set<char*>;  // the starts of what cudaMalloc gave; blocks never merge across one

// Free blocks, found by either end through hash tables, and by size through one short sorted list for each bin.
class FreeList {
 public:
  // The smallest block that is large enough; among equals, the lowest.
  char* take(size_t bytes) {
    for (size_t bin = bin_of(bytes); bin < by_size_.size(); ++bin) {
      const auto best = std::lower_bound(by_size_[bin].begin(), by_size_[bin].end(), Block{bytes, nullptr});
      if (best == by_size_[bin].end()) continue;
      const auto [size, start] = remove(by_start_.get(key(best->second)));
      if (size > bytes) add(start + bytes, size - bytes);
      return start;
    }
    return nullptr;
  }

  void put(char* start, size_t bytes, const Chunks& chunks) {
    if (const uint32_t above = by_start_.get(key(start + bytes)); above != kMissing && !chunks.count(start + bytes)) {
      bytes += remove(above).first;
    }
    if (const uint32_t below = by_end_.get(key(start)); below != kMissing && !chunks.count(start)) {
      const auto [size, lower] = remove(below);
      start = lower;
      bytes += size;
    }
    add(start, bytes);
  }

  void drain_into(FreeList& other, const Chunks& chunks) {
    for (const std::vector<Block>& bin : by_size_) {
      for (const auto& [bytes, start] : bin) other.put(start, bytes, chunks);
    }
    *this = {};
  }

  size_t largest() const {
    const auto top = std::find_if(by_size_.rbegin(), by_size_.rend(), [](auto& bin) { return !bin.empty(); });
    return top == by_size_.rend() ? 0 : top->back().first;
  }

 private:
  using Block = std::pair<size_t, char*>;
  static constexpr uint32_t kMissing = AddressMap::kMissing;

  static uint64_t key(char* address) { return reinterpret_cast<uintptr_t>(address); }
  static size_t bin_of(size_t bytes) { return 63 - __builtin_clzll(bytes); }

  void add(char* start, size_t bytes) {
    if (spare_.empty()) {
      spare_.push_back(static_cast<uint32_t>(blocks_.size()));
      blocks_.emplace_back();
    }
    const Block& block = blocks_[spare_.back()] = {bytes, start};
    by_start_.insert(key(start), spare_.back());
    by_end_.insert(key(start + bytes), spare_.back());
    spare_.pop_back();
    std::vector<Block>& bin = by_size_[bin_of(bytes)];
    bin.insert(std::lower_bound(bin.begin(), bin.end(), block), block);
  }

  Block remove(uint32_t id) {
    const Block block = blocks_[spare_.emplace_back(id)];
    by_start_.take(key(block.second));
    by_end_.take(key(block.second + block.first));
    std::vector<Block>& bin = by_size_[bin_of(block.first)];
    bin.erase(std::lower_bound(bin.begin(), bin.end(), block));
    return block;
  }

  std::vector<Block> blocks_;
  std::vector<uint32_t> spare_;
  AddressMap by_start_, by_end_;
  std::array<std::vector<Block>, 64> by_size_;
};

struct Lane {
  Stream stream;
  Event last_free;
  FreeList blocks;
  bool listed = true;  // a list that was merged away is not visited again until its stream next calls
};

struct Pool {
  size_t maximum_bytes, bytes = 0;
  Chunks chunks{};
  std::vector<Lane> lanes{};  // RMM orders them by event handle; here that is the order of first use

  Lane& lane_of(Stream stream) {
    if (reinterpret_cast<uintptr_t>(stream) == 1) stream = nullptr;  // two names for the default stream
    auto found = std::find_if(lanes.begin(), lanes.end(), [&](const Lane& lane) { return lane.stream == stream; });
    Lane& lane = found != lanes.end() ? *found : lanes.emplace_back(Lane{stream, cuda::create_event(), {}});
    lane.listed = true;
    return lane;
  }

  // Asks for `wanted`, halving down to `least` while the card refuses. The part past `keep` joins the free list.
  char* grow(Lane& lane, size_t wanted, size_t least, size_t keep) {
    for (;; wanted = std::max(least, wanted / 2)) {
      if (char* start = cuda::try_malloc(wanted)) {
        bytes += wanted;
        chunks.insert(start);
        if (wanted > keep) lane.blocks.put(start + keep, wanted - keep, chunks);
        return start;
      }
      if (wanted == least) return nullptr;
    }
  }
};

PerCard<Pool*> pools{};

}  // namespace

int rmm_model_open(size_t initial_bytes, size_t maximum_bytes) {
  Pool* const pool = pools[cuda::card()] = new Pool{maximum_bytes};
  return initial_bytes == 0 || pool->grow(pool->lane_of(nullptr), initial_bytes, initial_bytes, 0);
}

void rmm_model_close() {
  Pool* const pool = std::exchange(pools[cuda::card()], nullptr);
  if (!pool) return;
  for (char* chunk : pool->chunks) cuda::free(chunk);
  for (const Lane& lane : pool->lanes) cuda::destroy_event(lane.last_free);
  delete pool;
}

void* rmm_model_allocate(size_t bytes, int card, void* stream) {
  Pool* const pool = pools[card];
  bytes = align_up(bytes, kAlignment);
  Lane& own = pool->lane_of(stream);
  if (char* start = own.blocks.take(bytes)) return start;
  for (const bool merge : {false, true}) {
    for (Lane& other : pool->lanes) {
      if (&other == &own || !other.listed) continue;
      if (merge) {
        other.blocks.drain_into(own.blocks, pool->chunks);
        other.listed = false;
      }
      char* start = (merge ? own : other).blocks.take(bytes);
      if (start || merge) cuda::wait(stream, other.last_free);
      if (start) return start;
    }
  }
  const size_t room = pool->maximum_bytes - pool->bytes;
  if (bytes > align_up(room, kAlignment)) return nullptr;
  return pool->grow(own, std::max(bytes, align_up(room, kAlignment) / 2), bytes, bytes);
}

void rmm_model_deallocate(void* pointer, size_t bytes, int card, void* stream) {
  Pool* const pool = pools[card];
  Lane& own = pool->lane_of(stream);
  cuda::record(own.last_free, stream);
  own.blocks.put(static_cast<char*>(pointer), align_up(bytes, kAlignment), pool->chunks);
}

size_t rmm_model_largest_free() {
  size_t largest = 0;
  for (const Lane& lane : pools[cuda::card()]->lanes) largest = std::max(largest, lane.blocks.largest());
  return largest;
}

size_t rmm_model_pool_size() { return pools[cuda::card()]->bytes; }
