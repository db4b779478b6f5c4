// What the files of the virtual GPU share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "timing.hpp"

namespace vgpu {

constexpr size_t kPage = size_t{2} << 20;  // the driver hands out memory in these units
constexpr int kMostCards = 16;  // as in virtual.py
constexpr uint64_t kQueuedLaunches = 1024;  // the host can be this far ahead of the card

// Mirrors _Card in virtual.py. All the cards of a machine are alike.
struct Card {
  char name[64];
  uint64_t total_bytes, context_bytes, l2_bytes;
  int32_t major, minor, sms, threads_per_sm, shared_bytes_per_sm;
  int32_t real_numbers;  // copies and fills move bytes
  int32_t peer_access;   // cards reach each other's memory
};

// Mirrors Counters in virtual.py.
struct Counters {
  std::atomic<uint64_t> launches, h2d_bytes, d2h_bytes, unknown_calls;
  std::atomic<uint64_t> mapping_calls;  // that create, map, open, unmap or release memory
  std::atomic<uint64_t> mapped_bytes;   // given to cuMemMap
  std::atomic<uint64_t> pinned_bytes;   // of host memory, now
};

extern Card card;
extern Counters counters;
extern std::mutex mutex;  // guards memory, clocks and the race record
using Lock = std::lock_guard<std::mutex>;

// Sets the thread's last error, as every failing runtime call does.
cudaError_t fail(cudaError_t error);
int current_card();  // of this thread
void make_current(int index);
// For a call that would make a context on the current card, if the process had none there.
void need_context();
bool has_context(int index);
// Each card has a default stream of its own. This gives the current card's a handle, and returns any other as it is.
cudaStream_t named_stream(cudaStream_t stream);
// Counts a call that has no answer here, and names it on stderr.
void report_unknown(const char* call);
// Reports such a call, and returns the "not supported" code that runtime and driver share.
int unknown(const char* call);
// Ends the process with a message, where going on would give wrong figures.
[[noreturn]] void give_up(const char* problem, const char* subject);
// The handle of a library that is already in this process. Gives up if it is not.
void* loaded_library(const char* soname);

inline cudaError_t launched() {
  counters.launches.fetch_add(1, std::memory_order_relaxed);
  return cudaSuccess;
}

// For a call that only reports a value. 0 is success in every NVIDIA library.
template <class Status = cudaError_t, class T, class V>
Status answer(T* out, V value) {
  *out = value;
  return Status{};
}

// For calls whose arguments are all ignored.
#define LAUNCH(call) int call() { return vgpu::time_kernel(nullptr, 0), vgpu::launched(); }
#define ACCEPT(call) int call() { return 0; }
// For a call that makes a handle and reads nothing.
#define CREATE(call) int call(void** handle) { return vgpu::answer(handle, vgpu::new_handle<void*>()); }

template <class Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> next{0x1000};
  return reinterpret_cast<Handle>(next += 16);
}

// Stream checking. Each stream, and the host, is a lane; clock[lane] is how much of that lane is known to be done.
using Clock = std::vector<uint64_t>;
constexpr uint32_t kHostLane = 0;
extern std::atomic<bool> checking;

// These need the lock.
uint32_t lane_of(cudaStream_t stream);
Clock& clock_of(uint32_t lane);
void host_waits_for_device();
bool is_device(uintptr_t address);
bool is_pinned(uintptr_t address);
void host_releases(uintptr_t address, size_t bytes, const char* operation);

}  // namespace vgpu
