// Lowers a packing by local search. A packing is an order of its blocks, each resting on the earlier ones that it
// meets. A step takes a few blocks out of the stacks that are too high, and puts each back where it adds least.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int kMostMoved = 6, kNearby = 20;

struct Block {
  int64_t size;
  size_t first, last;  // moments: the times just before some block ends
  int64_t top = 0;     // if everything falls to the floor
  int64_t depth = 0;   // of its bottom, if everything rises to the ceiling

  bool meets(const Block& other) const { return first < other.last && other.first < last; }
};

class Search {
 public:
  Search(const int64_t* sizes, const int64_t* ends, const int64_t* offsets, size_t count, int64_t room)
      : room_(room), order_(count) {
    std::vector<size_t> moments(count + 1);
    for (size_t i = 0; i < count; ++i) moments[ends[i]] = 1;
    std::partial_sum(moments.begin(), moments.end(), moments.begin());
    skyline_.resize(moments.back());
    for (size_t i = 0; i < count; ++i) blocks_.push_back({sizes[i], moments[i], moments[ends[i]]});
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(), [&](size_t a, size_t b) { return offsets[a] < offsets[b]; });
    cost_ = judge(too_high_);
  }

  bool fits() const { return too_high_.empty(); }

  void step() {
    const std::vector<size_t> before = order_, moved = choose();
    const auto is_moved = [&](size_t block) { return std::count(moved.begin(), moved.end(), block); };
    order_.erase(std::remove_if(order_.begin(), order_.end(), is_moved), order_.end());
    for (const size_t block : moved) insert(block);
    std::vector<size_t> too_high;
    if (const double cost = judge(too_high); cost <= cost_) {
      cost_ = cost;
      too_high_ = std::move(too_high);
    } else {
      order_ = before;
    }
  }

  void write(int64_t* offsets) {
    settle();
    for (size_t i = 0; i < blocks_.size(); ++i) offsets[i] = blocks_[i].top - blocks_[i].size;
  }

 private:
  template <class Iterator>
  void stack(Iterator next, Iterator end, int64_t Block::*far_side) {
    std::fill(skyline_.begin(), skyline_.end(), 0);
    for (; next != end; ++next) {
      Block& block = blocks_[*next];
      int64_t *const first = skyline_.data() + block.first, *const last = skyline_.data() + block.last, floor = 0;
      for (const int64_t* at = first; at != last; ++at) floor = std::max(floor, *at);
      std::fill(first, last, block.*far_side = floor + block.size);
    }
  }

  void settle() {
    stack(order_.begin(), order_.end(), &Block::top);
    stack(order_.rbegin(), order_.rend(), &Block::depth);
  }

  // Summed over blocks, so that mending one of many peaks counts.
  double judge(std::vector<size_t>& too_high) {
    settle();
    double cost = 0;
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const Block& block = blocks_[i];
      if (const int64_t excess = block.top + block.depth - block.size - room_; excess > 0) {
        cost += static_cast<double>(excess) * block.size;
        too_high.push_back(i);
      }
    }
    return cost;
  }

  size_t large_and_too_high() {
    const size_t one = too_high_[random_() % too_high_.size()], other = too_high_[random_() % too_high_.size()];
    return blocks_[one].size > blocks_[other].size ? one : other;
  }

  std::vector<size_t> choose() {
    std::vector<size_t> chosen{large_and_too_high()};
    const size_t count = 1 + random_() % kMostMoved;
    for (int tries = 0; chosen.size() < count && tries < 200; ++tries) {
      const size_t block = random_() % 2 ? large_and_too_high() : chosen[0] + random_() % (2 * kNearby + 1) - kNearby;
      const bool is_new = block < blocks_.size() && !std::count(chosen.begin(), chosen.end(), block);
      if (is_new && blocks_[block].meets(blocks_[chosen[0]])) chosen.push_back(block);
    }
    std::shuffle(chosen.begin(), chosen.end(), random_);
    return chosen;
  }

  void insert(size_t index) {
    settle();
    std::sort(order_.begin(), order_.end(), [&](size_t a, size_t b) { return blocks_[a].top < blocks_[b].top; });
    int64_t above = 0, least = INT64_MAX;
    size_t best = 0, ties = 0;
    for (size_t at = order_.size() + 1; at--;) {
      const Block* below = at ? &blocks_[order_[at - 1]] : nullptr;
      if (below && !below->meets(blocks_[index])) continue;
      const int64_t height = std::max(room_, (below ? below->top : 0) + blocks_[index].size + above);
      if (height < least) least = height, ties = 0;
      if (height == least && random_() % ++ties == 0) best = at;
      if (below) above = std::max(above, below->depth);
    }
    order_.insert(order_.begin() + best, index);
  }

  int64_t room_;
  double cost_;
  std::vector<Block> blocks_;
  std::vector<size_t> order_, too_high_;
  std::vector<int64_t> skyline_;
  std::mt19937 random_{0};
};

}  // namespace

// Block i is live from i up to ends[i]. The offsets are a packing, before and after.
extern "C" void pack_reinsert(const int64_t* sizes, const int64_t* ends, int64_t* offsets, size_t count, int64_t room,
                              double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  Search search(sizes, ends, offsets, count, room);
  while (!search.fits() && std::chrono::steady_clock::now() < deadline) search.step();
  search.write(offsets);
}
