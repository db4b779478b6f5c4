// Lets memory freed on one stream be reused on another: the new stream waits, on the device, for the old one.
// Placement therefore never depends on streams or timing, and a program with one stream makes no CUDA call at all.
#pragma once

#include <algorithm>
#include <array>

#include "cuda.hpp"

namespace alloclab {

// Who last used a free range: a bit for each stream's lane, and the number of the latest free among them.
struct Users {
  uint64_t lanes = 0, latest_free = 0;

  void add(const Users& other) {
    lanes |= other.lanes;
    latest_free = std::max(latest_free, other.latest_free);
  }
};

class StreamOrder {
 public:
  Users freed_on(Stream stream) {
    return stream ? freed_on_other(stream) : Users{1, lanes_[kDefaultLane].latest_free = ++frees_};
  }

  __attribute__((noinline)) Users freed_on_other(Stream stream) {
    const int lane = lane_of(stream);
    if (lane == kNoLane) {
      reinterpret_cast<uintptr_t>(stream) == kPerThread ? cuda::synchronize_device() : cuda::synchronize_stream(stream);
      return {};
    }
    // The default stream's event can be recorded when it is needed. Any other stream might be destroyed by then.
    if (lane != kDefaultLane) cuda::record(event_of(lane), stream);
    return {uint64_t{1} << lane, lanes_[lane].latest_free = ++frees_};
  }

  void before_use_on(Stream stream, const Users& users) {
    if (stream || users.lanes >> 1) wait_for(stream, users);  // else the default stream is the only one involved
  }

  __attribute__((noinline)) void wait_for(Stream stream, const Users& users) {
    const int lane = lane_of(stream);
    uint64_t others = lane == kNoLane ? users.lanes : users.lanes & ~(uint64_t{1} << lane);
    for (; others; others &= others - 1) {
      const int other = __builtin_ctzll(others);
      const uint64_t latest = lanes_[other].latest_free;
      if (lane != kNoLane && lanes_[lane].waited[other] >= std::min(latest, users.latest_free)) continue;
      if (other == kDefaultLane) cuda::record(event_of(other), nullptr);
      cuda::wait(stream, event_of(other));
      if (lane != kNoLane) lanes_[lane].waited[other] = latest;
    }
  }

  void close() {
    for (Lane& lane : lanes_) {
      if (lane.event) cuda::destroy_event(lane.event);
      lane = {};
    }
  }

 private:
  static constexpr int kLanes = 64, kDefaultLane = 0, kNoLane = -1;
  static constexpr uintptr_t kLegacy = 1, kPerThread = 2;

  struct Lane {
    Stream stream = nullptr;
    Event event = nullptr;
    uint64_t latest_free = 0;
    std::array<uint64_t, kLanes> waited{};  // the latest free of each other lane that this one has waited for
  };

  // Streams past the 64th get no lane, nor does the per-thread handle, which names many streams.
  int lane_of(Stream stream) {
    if (reinterpret_cast<uintptr_t>(stream) <= kLegacy) return kDefaultLane;
    if (reinterpret_cast<uintptr_t>(stream) == kPerThread) return kNoLane;
    for (int lane = 1; lane < kLanes; ++lane) {
      if (!lanes_[lane].stream) lanes_[lane].stream = stream;
      if (lanes_[lane].stream == stream) return lane;
    }
    return kNoLane;
  }

  Event event_of(int lane) { return lanes_[lane].event ? lanes_[lane].event : lanes_[lane].event = cuda::create_event(); }

  std::array<Lane, kLanes> lanes_;
  uint64_t frees_ = 0;
};

}  // namespace alloclab
