// The card's identity, and the runtime's error state.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "state.hpp"

namespace vgpu {
Card card;
Counters counters;
std::mutex mutex;
static thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

void report_unknown(const char* call) {
  ++counters.unknown_calls;
  std::fprintf(stderr, "alloclab: the virtual GPU does not support %s\n", call);
}

int unknown(const char* call) {
  static_assert(int{cudaErrorNotSupported} == int{CUDA_ERROR_NOT_SUPPORTED});
  report_unknown(call);
  return std::strncmp(call, "cuda", 4) == 0 ? fail(cudaErrorNotSupported) : cudaErrorNotSupported;
}

void give_up(const char* problem, const char* subject) {
  std::fprintf(stderr, "alloclab: the virtual GPU %s %s\n", problem, subject);
  std::abort();
}

void* loaded_library(const char* soname) {
  void* library = dlopen(soname, RTLD_NOW | RTLD_NOLOAD);
  if (!library) give_up("needs a library that this process has not loaded:", soname);
  return library;
}
}  // namespace vgpu

using namespace vgpu;

static int shared_bytes_per_block() { return card.shared_bytes_per_sm - 1024; }

// The one card can be shown under several indices, since a rank's card has the index of its local rank.
static int cards = 1;
static std::atomic<bool> cards_were_counted{false};
static std::atomic<int> missing_card{0};
static thread_local int current_card = 0;
static std::atomic<bool> first_card_was_used{false};

void vgpu::need_context() {
  if (current_card == 0) first_card_was_used = true;
}

static cudaError_t check_index(int device) {
  return 0 <= device && device < cards ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

extern "C" {

void vgpu_configure(const Card* next) { card = *next; }
const Counters* vgpu_counters() { return &counters; }
const char* vgpu_name() { return card.name; }
int vgpu_cards() { return cards; }
int vgpu_missing_card() { return missing_card; }
int vgpu_has_used_first_card() { return first_card_was_used; }
void vgpu_forget_use_of_first_card() { first_card_was_used = false; }

int vgpu_show_cards(int count) {
  if (!cards_were_counted) cards = count;
  return cards == count;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_card); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  cards_were_counted = true;
  return answer(count, cards);
}

cudaError_t cudaSetDevice(int device) {
  if (device >= cards) missing_card = device;
  if (const cudaError_t error = check_index(device)) return error;
  return answer(&current_card, device);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  std::memset(p, 0, sizeof *p);
  std::snprintf(p->name, sizeof p->name, "%s", card.name);
  p->uuid.bytes[15] = static_cast<char>(device + 1);  // nvml.cpp spells the same one
  p->pciBusID = device;
  p->totalGlobalMem = card.total_bytes;
  p->major = card.major;
  p->minor = card.minor;
  p->multiProcessorCount = card.sms;
  p->maxThreadsPerMultiProcessor = card.threads_per_sm;
  p->maxBlocksPerMultiProcessor = card.threads_per_sm == 2048 ? 32 : 16;
  p->sharedMemPerMultiprocessor = card.shared_bytes_per_sm;
  p->sharedMemPerBlockOptin = shared_bytes_per_block();
  p->sharedMemPerBlock = 48 << 10;
  p->l2CacheSize = static_cast<int>(card.l2_bytes);
  p->warpSize = 32;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->unifiedAddressing = p->canMapHostMemory = p->concurrentKernels = 1;
  return check_index(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (cudaError_t error = cudaGetDeviceProperties(&p, device)) return error;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, p.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, p.minor);
    case cudaDevAttrMultiProcessorCount: return answer(value, p.multiProcessorCount);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(value, p.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxBlocksPerMultiprocessor: return answer(value, p.maxBlocksPerMultiProcessor);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return answer(value, p.sharedMemPerMultiprocessor);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, p.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, p.sharedMemPerBlock);
    case cudaDevAttrL2CacheSize: return answer(value, p.l2CacheSize);
    case cudaDevAttrWarpSize: return answer(value, p.warpSize);
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return answer(value, p.regsPerBlock);
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return answer(value, p.maxThreadsPerBlock);
    case cudaDevAttrMaxBlockDimZ: return answer(value, p.maxThreadsDim[2]);
    case cudaDevAttrMaxGridDimX: return answer(value, p.maxGridSize[0]);
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return answer(value, p.maxGridSize[1]);
    case cudaDevAttrUnifiedAddressing: return answer(value, 1);
    default: return answer(value, 0);  // optional features are absent, and no clock rate is claimed
  }
}

}  // extern "C"
