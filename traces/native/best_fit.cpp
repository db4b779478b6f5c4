// Packs blocks as an allocator would, in order of time, each into the smallest gap that holds it. It is rarely the
// lowest packing, but it takes n log n time whatever the blocks are, so the planner always has one.
#include <cstdint>
#include <functional>
#include <queue>
#include <vector>

#include "gaps.hpp"

// Block i is live from i up to ends[i].
extern "C" void pack_best_fit(const int64_t* sizes, const int64_t* ends, int64_t* offsets, size_t count) {
  using Ending = std::pair<size_t, size_t>;  // the time, and the block
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> live;
  alloclab::Gaps gaps;
  gaps.put(0, INT64_MAX);
  for (size_t i = 0; i < count; ++i) {
    for (; !live.empty() && live.top().first <= i; live.pop()) {
      const size_t ended = live.top().second;
      gaps.put(offsets[ended], sizes[ended]);
    }
    offsets[i] = gaps.take(sizes[i]);
    live.emplace(ends[i], i);
  }
}
