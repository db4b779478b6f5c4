// Packs a few dozen blocks whose lifetimes may wrap around, by backtracking. It builds upwards: the lowest place where
// a block can lie either gets one or is left empty. Any packing can be built so.
//
// An early wrong choice is rarely undone, so many short tries in random orders do better than one long one. All
// arithmetic is in integers and all sorts are stable, so that every compiler gives the same packing.
#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <vector>

namespace {

constexpr int kMostMoments = 64;  // the bits of Block::moments

// What each operation counts as, in the steps of packing/parameters.py.
constexpr int64_t kStepsToVisitABlock = 12, kStepsToVisitAMoment = 2;

template <class Visit>
void each_moment(uint64_t moments, const Visit& visit) {
  for (; moments; moments &= moments - 1) visit(__builtin_ctzll(moments));
}

struct Block {
  size_t index;
  int64_t size;
  uint64_t moments;      // a bit for each at which it is live
  int64_t rank;          // the higher is tried first
  int64_t floor = 0;     // the top of what is placed beneath it
  int64_t refused = -1;  // the height at which it has been tried in vain

  bool is_open() const { return floor > refused; }
  bool can_lie_at(int64_t height) const { return is_open() && floor == height; }
};

// The blocks that are still to be placed, seen from each moment.
struct Outlook {
  std::array<int64_t, kMostMoments> load{};  // their bytes
  std::array<int64_t, kMostMoments> lowest;  // the lowest offset that any of them can get
  uint64_t ready = 0;                        // the moments at which one can lie at the height being filled

  bool fits(int64_t room) const {
    for (int at = 0; at < kMostMoments; ++at) {
      if (lowest[at] + load[at] > room) return false;
    }
    return true;
  }

  int fullest_ready_moment() const {
    int fullest = __builtin_ctzll(ready);
    each_moment(ready, [&](int at) { fullest = load[at] > load[fullest] ? at : fullest; });
    return fullest;
  }
};

class Try {
 public:
  Try(int64_t room, int64_t* offsets, int choices) : room_(room), offsets_(offsets), choices_left_(choices) {}

  int64_t steps() const { return steps_; }

  // Whether it found offsets for all the blocks that are `left`.
  bool extend(std::vector<Block> left) {
    if (left.empty()) return true;
    const int64_t height = lowest_open_floor(left);
    if (--choices_left_ < 0 || height == INT64_MAX) return false;
    const Outlook outlook = look_ahead(left, height);
    if (!outlook.fits(room_)) return false;

    const int moment = outlook.fullest_ready_moment();
    for (Block& block : left) {
      if (!block.can_lie_at(height) || !(block.moments >> moment & 1)) continue;
      offsets_[block.index] = height;
      if (extend(on_top_of(block, left))) return true;
      if (choices_left_ < 0) return false;
      for (Block& same : left) {
        if (same.size == block.size && same.moments == block.moments) same.refused = height;
      }
    }
    const bool can_leave_a_gap = height + outlook.load[moment] < room_;
    return can_leave_a_gap && extend(std::move(left));
  }

 private:
  static int64_t lowest_open_floor(const std::vector<Block>& left) {
    int64_t height = INT64_MAX;
    for (const Block& block : left) {
      if (block.is_open()) height = std::min(height, block.floor);
    }
    return height;
  }

  Outlook look_ahead(const std::vector<Block>& left, int64_t height) {
    int64_t smallest = INT64_MAX;
    for (const Block& block : left) smallest = std::min(smallest, block.size);
    Outlook outlook;
    outlook.lowest.fill(room_);
    for (const Block& block : left) {
      // A block that was refused at its floor must end up on top of some other.
      const int64_t low = block.is_open() ? block.floor : std::max(block.floor, height) + smallest;
      each_moment(block.moments, [&](int at) {
        outlook.load[at] += block.size;
        outlook.lowest[at] = std::min(outlook.lowest[at], low);
        steps_ += kStepsToVisitAMoment;
      });
      if (block.can_lie_at(height)) outlook.ready |= block.moments;
    }
    steps_ += kStepsToVisitABlock * left.size() + kStepsToVisitAMoment * kMostMoments;
    return outlook;
  }

  static std::vector<Block> on_top_of(const Block& placed, const std::vector<Block>& left) {
    std::vector<Block> rest;
    rest.reserve(left.size());
    for (Block block : left) {
      if (block.moments & placed.moments) block.floor = std::max(block.floor, placed.floor + placed.size);
      if (block.index != placed.index) rest.push_back(block);
    }
    return rest;
  }

  int64_t room_;
  int64_t* offsets_;
  int choices_left_;
  int64_t steps_ = 0;
};

}  // namespace

// Each block has a bit for each moment at which it is live. Returns the steps taken; the offsets are all -1 if no try
// found a packing within `room`. packing/parameters.py explains `tries`, `choices` and `noise_percent`.
extern "C" int64_t pack_circle(const int64_t* sizes, const uint64_t* moments, int64_t* offsets, size_t count,
                               int64_t room, int64_t seed, int64_t tries, int64_t choices, int64_t noise_percent) {
  std::mt19937 random(seed);
  int64_t steps = 0;
  while (tries--) {
    std::vector<Block> blocks;
    for (size_t i = 0; i < count; ++i) {
      const int64_t percent = 100 - noise_percent + random() % (2 * noise_percent + 1);
      blocks.push_back({i, sizes[i], moments[i], __builtin_popcountll(moments[i]) * percent});
    }
    std::stable_sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.rank > b.rank; });
    Try attempt(room, offsets, choices);
    const bool found = attempt.extend(std::move(blocks));
    steps += attempt.steps();
    if (found) return steps;
  }
  std::fill(offsets, offsets + count, -1);
  return steps;
}
