// Which parts of the plan's memory are in use. This, and not the plan, is what keeps two blocks apart.
//
// Memory is cut at every offset where a planned block starts or ends, and the cuts are numbered. A tree of 64-bit
// words marks the cuts at which a live block starts, so the nearest one below is found in a fixed few steps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace alloclab {

class Occupancy {
 public:
  static constexpr uint32_t kNone = UINT32_MAX;

  explicit Occupancy(size_t cuts) : ends_(cuts + 1) {
    size_t words = cuts + 1;
    do levels_.emplace_back(words = (words + 63) / 64);
    while (words > 1);
  }

  bool is_free(uint32_t first, uint32_t last) const {
    const uint32_t below = start_before(last);
    return below == kNone || ends_[below] <= first;
  }

  void take(uint32_t first, uint32_t last) {
    ends_[first] = last;
    for (std::vector<uint64_t>& level : levels_) {
      const uint64_t before = level[first / 64];
      level[first / 64] = before | uint64_t{1} << first % 64;
      if (before) return;
      first /= 64;
    }
  }

  // False if no live block starts here.
  bool give_back(uint32_t first) {
    if (!(levels_[0][first / 64] >> first % 64 & 1)) return false;
    for (std::vector<uint64_t>& level : levels_) {
      if (level[first / 64] &= ~(uint64_t{1} << first % 64)) break;
      first /= 64;
    }
    return true;
  }

  // The highest cut below this one at which a live block starts.
  uint32_t start_before(uint32_t cut) const {
    for (size_t depth = 0; depth < levels_.size(); ++depth, cut /= 64) {
      const uint64_t lower = levels_[depth][cut / 64] & ((uint64_t{1} << cut % 64) - 1);
      if (!lower) continue;
      cut = cut / 64 * 64 + highest(lower);
      while (depth--) cut = cut * 64 + highest(levels_[depth][cut]);
      return cut;
    }
    return kNone;
  }

  uint32_t end_of(uint32_t first) const { return ends_[first]; }

 private:
  static uint32_t highest(uint64_t bits) { return 63 - __builtin_clzll(bits); }

  std::vector<std::vector<uint64_t>> levels_;
  std::vector<uint32_t> ends_;
};

}  // namespace alloclab
