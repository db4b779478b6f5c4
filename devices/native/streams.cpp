// Streams and events. Work is done the moment it is issued, except while checking or while the host runs ahead: then
// each stream keeps a vector clock, and work stays pending until something waits for it.
#include <algorithm>
#include <deque>
#include <unordered_map>

#include "state.hpp"

namespace vgpu {
std::atomic<bool> checking{false};

namespace {

// On a card the host issues work until the queue of launches is full, so an allocator finds the events of
// record_stream pending and holds those blocks longer.
constexpr int kPollsOfAWait = 256;  // a host that asks this often without launching anything is waiting

std::atomic<bool> host_runs_ahead{false};
thread_local bool issues_work = false;  // a watchdog's thread does not, and must never be kept waiting

struct Pending {
  uint64_t recorded_at = 0, polled_at = 0;  // counts of launches
  int polls = 0;
};

struct Clocks {
  std::unordered_map<cudaStream_t, uint32_t> lanes;
  std::deque<Clock> by_lane{1};
  std::unordered_map<cudaEvent_t, Clock> by_event;
  std::unordered_map<cudaEvent_t, Pending> pending;
};

Clocks& clocks = *new Clocks;  // never destroyed: programs make calls during exit

void join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t lane = 0; lane < other.size(); ++lane) clock[lane] = std::max(clock[lane], other[lane]);
}

bool host_has_seen(const Clock& clock) {
  Clock joined = clock_of(kHostLane), host = joined;
  join(joined, clock);
  host.resize(joined.size());
  return joined == host;
}

template <class Body>
cudaError_t if_clocked(Body body) {
  if (!checking.load(std::memory_order_relaxed) && !host_runs_ahead.load(std::memory_order_relaxed)) return cudaSuccess;
  Lock lock(mutex);
  return body() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t host_waits_for(const Clock& (*find)(void*), void* handle) {
  return if_clocked([&] {
    join(clock_of(kHostLane), Clock(find(handle)));
    return true;
  });
}

const Clock& stream_clock(void* stream) { return clock_of(lane_of(static_cast<cudaStream_t>(stream))); }
const Clock& event_clock(void* event) { return clocks.by_event[static_cast<cudaEvent_t>(event)]; }

bool card_has_reached(cudaEvent_t event) {
  if (!issues_work) return true;
  Pending& pending = clocks.pending[event];
  const uint64_t launches = counters.launches;
  pending.polls = pending.polled_at == launches ? pending.polls + 1 : 1;
  pending.polled_at = launches;
  if (pending.polls >= kPollsOfAWait) join(clock_of(kHostLane), event_clock(event));
  return launches - pending.recorded_at >= kQueuedLaunches || host_has_seen(event_clock(event));
}

}  // namespace

uint32_t lane_of(cudaStream_t stream) {
  auto [entry, added] = clocks.lanes.try_emplace(named_stream(stream), static_cast<uint32_t>(clocks.by_lane.size()));
  if (added) clocks.by_lane.emplace_back();
  return entry->second;
}

// Whatever is issued now comes after all that the host has seen finish.
Clock& clock_of(uint32_t lane) {
  Clock& clock = clocks.by_lane[lane];
  clock.resize(clocks.by_lane.size());
  if (lane != kHostLane) join(clock, clocks.by_lane[kHostLane]);
  return clock;
}

void host_waits_for_device() {
  for (size_t lane = 1; lane < clocks.by_lane.size(); ++lane) join(clock_of(kHostLane), clocks.by_lane[lane]);
}

}  // namespace vgpu

using namespace vgpu;

extern "C" {

void vgpu_let_host_run_ahead() { host_runs_ahead = true; }

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  need_context();
  return answer(stream, new_handle<cudaStream_t>());
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return answer(id, reinterpret_cast<uintptr_t>(stream ? stream : cudaStreamLegacy));
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  need_context();
  return answer(event, new_handle<cudaEvent_t>());
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  time_order(Order::kForget, nullptr, event);
  return if_clocked([&] {
    clocks.by_event.erase(event);
    clocks.pending.erase(event);
    return true;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  time_order(Order::kRecord, stream, event);
  capture_sees(Order::kRecord, stream, event);
  return if_clocked([&] {
    if (host_runs_ahead) {
      const uint32_t lane = lane_of(stream);
      ++clock_of(lane)[lane];
      clocks.pending[event] = {counters.launches};
      issues_work = true;
    }
    clocks.by_event[event] = stream_clock(stream);
    return true;
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  time_order(Order::kStreamWaits, stream, event);
  capture_sees(Order::kStreamWaits, stream, event);
  return if_clocked([&] {
    join(clock_of(lane_of(stream)), event_clock(event));
    return true;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  need_context();
  time_order(Order::kHostWaitsForStream, stream, nullptr);
  return host_waits_for(stream_clock, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  time_order(Order::kHostWaitsForEvent, nullptr, event);
  return host_waits_for(event_clock, event);
}

cudaError_t cudaDeviceSynchronize() {
  need_context();
  time_order(Order::kHostWaitsForDevice, nullptr, nullptr);
  return if_clocked([] {
    host_waits_for_device();
    return true;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return if_clocked([&] { return !checking || host_has_seen(stream_clock(stream)); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return if_clocked([&] { return checking ? host_has_seen(event_clock(event)) : card_has_reached(event); });
}

// For scripts that time themselves. A placeholder, chosen so that they can divide by it.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 1); }

}  // extern "C"
