// Free ranges of addresses, for best fit. RMM's model and the planner use it; our own allocators need Heap's speed.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <utility>

namespace alloclab {

class Gaps {
 public:
  static constexpr uint64_t kNone = UINT64_MAX;

  // The start of the smallest gap that is large enough, or kNone. Among equals, the lowest.
  uint64_t take(uint64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) return kNone;
    const auto [size, start] = *best;
    remove(by_start_.find(start));
    if (size > bytes) add(start + bytes, size - bytes);
    return start;
  }

  // Joins the range to the gaps beside it, but never across one of the `walls`.
  void put(uint64_t start, uint64_t bytes, const std::set<uint64_t>& walls = {}) {
    if (const auto above = by_start_.find(start + bytes); above != by_start_.end() && !walls.count(start + bytes)) {
      bytes += remove(above);
    }
    if (const auto next = by_start_.lower_bound(start); next != by_start_.begin()) {
      if (const auto below = std::prev(next); below->first + below->second == start && !walls.count(start)) {
        start = below->first;
        bytes += remove(below);
      }
    }
    add(start, bytes);
  }

  void drain_into(Gaps& other, const std::set<uint64_t>& walls) {
    for (const auto& [start, bytes] : by_start_) other.put(start, bytes, walls);
    *this = {};
  }

  uint64_t largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

 private:
  void add(uint64_t start, uint64_t bytes) {
    by_start_.emplace(start, bytes);
    by_size_.emplace(bytes, start);
  }

  // Returns its size.
  uint64_t remove(std::map<uint64_t, uint64_t>::iterator gap) {
    const auto [start, bytes] = *gap;
    by_size_.erase({bytes, start});
    by_start_.erase(gap);
    return bytes;
  }

  std::map<uint64_t, uint64_t> by_start_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;
};

}  // namespace alloclab
