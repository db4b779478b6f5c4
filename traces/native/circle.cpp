// Packs a few dozen blocks whose lifetimes may wrap around. It builds upwards: the lowest place where a block can lie
// gets one, or is given up. Any packing can be built so.
#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <vector>

namespace {

constexpr int kMostMoments = 64, kSteps = 1000;  // steps of one search, before another starts in a new order
using Heights = std::array<int64_t, kMostMoments>;

template <class Visit>
void each_moment(uint64_t moments, const Visit& visit) {
  for (; moments; moments &= moments - 1) visit(__builtin_ctzll(moments));
}

struct Block {
  size_t index;
  int64_t size;
  uint64_t moments;
  double rank;
  int64_t floor = 0;     // the top of what is placed beneath it
  int64_t refused = -1;  // the height at which it has been tried in vain

  bool is_open() const { return floor > refused; }
};

struct Search {
  int64_t room;
  int64_t* offsets;
  int steps = 0;

  bool extend(std::vector<Block> left) {
    if (left.empty()) return true;
    int64_t height = INT64_MAX, smallest = INT64_MAX;
    for (const Block& block : left) {
      if (block.is_open()) height = std::min(height, block.floor);
      smallest = std::min(smallest, block.size);
    }
    if (++steps > kSteps || height == INT64_MAX) return false;

    Heights load{}, lowest;
    lowest.fill(room);
    uint64_t ready = 0;
    for (const Block& block : left) {
      const int64_t low = block.is_open() ? block.floor : std::max(block.floor, height) + smallest;
      each_moment(block.moments, [&](int at) { load[at] += block.size, lowest[at] = std::min(lowest[at], low); });
      if (block.is_open() && block.floor == height) ready |= block.moments;
    }
    for (int at = 0; at < kMostMoments; ++at) {
      if (lowest[at] + load[at] > room) return false;
    }
    int tightest = __builtin_ctzll(ready);
    each_moment(ready, [&](int at) { tightest = load[at] > load[tightest] ? at : tightest; });

    for (Block& block : left) {
      if (!block.is_open() || block.floor != height || !(block.moments >> tightest & 1)) continue;
      offsets[block.index] = height;
      if (extend(on_top_of(block, left))) return true;
      for (Block& twin : left) {
        if (twin.size == block.size && twin.moments == block.moments) twin.refused = height;
      }
    }
    return height + load[tightest] < room && extend(std::move(left));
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
};

}  // namespace

// Each block has a bit for each moment at which it is live. Returns whether one of the searches found offsets.
extern "C" int pack_circle(const int64_t* sizes, const uint64_t* moments, int64_t* offsets, size_t count, int64_t room,
                           uint32_t seed, int searches) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> noise(0.3, 1.7);
  while (searches--) {
    std::vector<Block> blocks;
    for (size_t i = 0; i < count; ++i) {
      blocks.push_back({i, sizes[i], moments[i], __builtin_popcountll(moments[i]) * noise(random)});
    }
    std::sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.rank > b.rank; });
    if (Search{room, offsets}.extend(std::move(blocks))) return 1;
  }
  return 0;
}
