// Estimated time. docs/design/timing.md gives the measurement behind each constant.
// Unless they say otherwise, these functions take the lock, and do nothing until the timeline is started.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

namespace vgpu {

// What the card sustains in a second. probe/timing/timeline.py fills it.
struct Rates {
  double half_flops, float_flops, memory_bytes, link_bytes;
  double sm_cycles;  // of all SMs together
  double operator_seconds;
  double peer_bytes;
};

extern Rates rates;
extern std::atomic<bool> timing;

// kernel_time.cpp: how long a kernel takes.
void time_kernel(cudaStream_t stream, double bytes);
void time_product(cudaStream_t stream, double arithmetic_seconds, double bytes);
void time_issue();   // the host's part of a launch or a copy. Needs the lock
void empty_cache();  // needs the lock

// timeline.cpp: when it runs.
enum class Order { kRecord, kForget, kStreamWaits, kHostWaitsForEvent, kHostWaitsForStream, kHostWaitsForDevice };
void run_on_sms(cudaStream_t stream, double seconds);  // needs the lock
void time_host(double seconds);                        // needs the lock
void time_copy(cudaStream_t stream, double bytes, bool to_device, bool is_pinned);
void time_peer_copy(cudaStream_t stream, double bytes);
void time_collective(cudaStream_t stream);
void time_order(Order order, cudaStream_t stream, cudaEvent_t event);

// graphs.cpp. If the stream is being captured, its graph takes the time and this returns true.
bool capture_takes(cudaStream_t stream, double seconds);
// Lets a stream join a capture. For kRecord and kStreamWaits.
void capture_sees(Order order, cudaStream_t stream, cudaEvent_t event);

}  // namespace vgpu
