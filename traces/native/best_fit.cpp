// Packs blocks as an allocator would, in order of time, each into the smallest gap that holds it. It is rarely the
// lowest packing, but it takes n log n time whatever the blocks are, so the planner always has one.
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <queue>
#include <set>
#include <utility>
#include <vector>

namespace {

class Gaps {
 public:
  Gaps() { add(0, INT64_MAX); }

  int64_t take(int64_t size) {
    const auto [gap_size, offset] = *by_size_.lower_bound({size, 0});
    remove(by_offset_.find(offset));
    if (gap_size > size) add(offset + size, gap_size - size);
    return offset;
  }

  void give_back(int64_t offset, int64_t size) {
    if (const auto above = by_offset_.find(offset + size); above != by_offset_.end()) size += remove(above);
    if (const auto next = by_offset_.lower_bound(offset); next != by_offset_.begin()) {
      if (const auto below = std::prev(next); below->first + below->second == offset) {
        offset = below->first;
        size += remove(below);
      }
    }
    add(offset, size);
  }

 private:
  void add(int64_t offset, int64_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }

  // Returns its size.
  int64_t remove(std::map<int64_t, int64_t>::iterator gap) {
    const auto [offset, size] = *gap;
    by_size_.erase({size, offset});
    by_offset_.erase(gap);
    return size;
  }

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

}  // namespace

// Block i is live from i up to ends[i].
extern "C" void pack_best_fit(const int64_t* sizes, const int64_t* ends, int64_t* offsets, size_t count) {
  using Ending = std::pair<size_t, size_t>;  // the time, and the block
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> live;
  Gaps gaps;
  for (size_t i = 0; i < count; ++i) {
    for (; !live.empty() && live.top().first <= i; live.pop()) {
      const size_t ended = live.top().second;
      gaps.give_back(offsets[ended], sizes[ended]);
    }
    offsets[i] = gaps.take(sizes[i]);
    live.emplace(ends[i], i);
  }
}
