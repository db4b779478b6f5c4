// Follows a program's requests along the plan's, and finds the place again after they differ.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace alloclab {

class PlanCursor {
 public:
  static constexpr size_t kLost = SIZE_MAX;

  explicit PlanCursor(std::vector<uint64_t> sizes) : sizes_(std::move(sizes)), count_(sizes_.size()) {
    sizes_.push_back(0);  // no request is empty, so the end needs no check of its own
  }

  void rewind(size_t request) { next_ = request, missed_ = 0; }

  // The planned request that this one is, or kLost. `usable` says whether a planned request's memory is free.
  template <class Usable>
  size_t follow(uint64_t bytes, const Usable& usable) {
    if (missed_ == 0 && sizes_[next_] == bytes) return next_++;
    return recover(bytes, usable);
  }

 private:
  static constexpr size_t kNear = 32;  // how far around the last known place is searched request by request
  static constexpr size_t kRun = 6;    // requests in a row that identify a place anywhere in the plan

  template <class Usable>
  __attribute__((noinline)) size_t recover(uint64_t bytes, const Usable& usable) {
    std::copy(recent_.begin() + 1, recent_.end(), recent_.begin());
    recent_.back() = bytes;
    size_t found = next_ < count_ ? search_near(usable) : kLost;
    if (found == kLost && missed_ + 1 >= kRun) found = search_anywhere(usable);
    missed_ = found == kLost ? missed_ + 1 : 0;
    if (found != kLost) next_ = found + 1;
    return found;
  }

  // How many of the requests since the place was lost equal the planned ones that end here.
  size_t agreement(size_t at) const {
    const size_t most = std::min({missed_ + 1, kRun, at + 1});
    size_t run = 0;
    while (run < most && sizes_[at - run] == recent_[kRun - 1 - run]) ++run;
    return run;
  }

  // One request is evidence enough that those missed were all extra, or all resized. Any other place needs two,
  // because a block at the wrong place may outlive its slot and turn later requests away.
  template <class Usable>
  size_t search_near(const Usable& usable) const {
    size_t best = kLost, best_score = 0;
    const size_t last = std::min(next_ + std::min(missed_, kNear) + kNear, count_);
    for (size_t at = next_ - std::min(next_, kNear); at < last; ++at) {
      const bool expected = at == next_ || at == next_ + missed_;
      const size_t run = agreement(at), distance = at < next_ ? kNear + next_ - at : at - next_;
      const size_t score = run * 4 * kNear - distance;
      if (run >= (expected && missed_ < kRun ? 1 : 2) && score > best_score && usable(at)) {
        best = at;
        best_score = score;
      }
    }
    return best;
  }

  // For a long detour, or a program that runs more steps than were planned.
  template <class Usable>
  size_t search_anywhere(const Usable& usable) {
    if (runs_.empty()) index_runs();
    const uint64_t key = hash(recent_.data());
    for (const size_t from : {next_, size_t{0}}) {  // the next such place, else the first
      const auto first = std::lower_bound(runs_.begin(), runs_.end(), std::pair{key, from});
      for (auto run = first; run != runs_.end() && run->first == key && run - first < int{kNear}; ++run) {
        if (agreement(run->second) == kRun && usable(run->second)) return run->second;
      }
    }
    return kLost;
  }

  void index_runs() {
    for (size_t end = kRun; end <= count_; ++end) runs_.emplace_back(hash(&sizes_[end - kRun]), end - 1);
    std::sort(runs_.begin(), runs_.end());
  }

  static uint64_t hash(const uint64_t* sizes) {
    uint64_t value = 0;
    for (size_t i = 0; i < kRun; ++i) value = ((value ^ value >> 29) + sizes[i]) * 0x9E3779B97F4A7C15ull;
    return value;
  }

  std::vector<uint64_t> sizes_;
  size_t count_, next_ = 0, missed_ = 0;
  std::array<uint64_t, kRun> recent_{};
  std::vector<std::pair<uint64_t, size_t>> runs_;  // the hash of each run of planned sizes, and where it ends
};

}  // namespace alloclab
