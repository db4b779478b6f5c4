// Which cards there are and what they are, and the runtime's error state.
#include <dlfcn.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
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

// The cards that CUDA_VISIBLE_DEVICES lists, by their numbers in the machine. There is always one.
static std::vector<int> listed_cards() {
  std::vector<int> numbers;
  const char* const listed = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream words(listed ? listed : "");
  for (std::string word; numbers.size() < kMostCards && std::getline(words, word, ',');) {
    const int number = std::isdigit(word[0]) ? std::atoi(word.c_str()) : -1;  // or it is a UUID
    numbers.push_back(0 <= number && number < kMostCards ? number : static_cast<int>(numbers.size()));
  }
  return numbers.empty() ? std::vector{0} : numbers;
}

// Like the driver, this reads the variable for the last time when the cards are first counted.
static std::atomic<const std::vector<int>*> counted_cards{nullptr};

static int count_cards() {
  static const auto* const cards = counted_cards = new std::vector(listed_cards());
  return static_cast<int>(cards->size());
}

static std::atomic<int> missing_card{0};
static thread_local int current_index = 0;
static std::atomic<uint32_t> contexts{0};  // a bit for each card

int vgpu::current_card() { return current_index; }
void vgpu::make_current(int index) { current_index = index; }
void vgpu::need_context() { contexts.fetch_or(1u << current_index, std::memory_order_relaxed); }
bool vgpu::has_context(int index) { return contexts >> index & 1; }

cudaStream_t vgpu::named_stream(cudaStream_t stream) {
  constexpr uintptr_t kFirst = 0x100;  // below every handle that is given out
  return stream && stream != cudaStreamLegacy ? stream : reinterpret_cast<cudaStream_t>(kFirst + current_index);
}

static cudaError_t check_index(int device) {
  return device == 0 || (0 < device && device < count_cards()) ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

extern "C" {

void vgpu_configure(const Card* next) { card = *next; }
const Counters* vgpu_counters() { return &counters; }
const char* vgpu_name() { return card.name; }
int vgpu_cards() { return counted_cards ? count_cards() : static_cast<int>(listed_cards().size()); }
int vgpu_number_of(int index) { return counted_cards ? counted_cards.load()->at(index) : listed_cards().at(index); }
int vgpu_missing_card() { return missing_card; }
uint32_t vgpu_contexts() { return contexts; }
void vgpu_set_contexts(uint32_t cards) { contexts = cards; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_index); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, count_cards()); }

cudaError_t cudaSetDevice(int device) {
  if (device >= count_cards()) missing_card = device;
  if (const cudaError_t error = check_index(device)) return error;
  current_index = device;
  need_context();
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return answer(can, card.peer_access && device != peer);
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  return card.peer_access ? check_index(peer) : fail(cudaErrorPeerAccessUnsupported);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  if (const cudaError_t error = check_index(device)) return error;
  const int number = vgpu_number_of(device);
  std::memset(p, 0, sizeof *p);
  std::snprintf(p->name, sizeof p->name, "%s", card.name);
  p->uuid.bytes[15] = static_cast<char>(number + 1);  // nvml.cpp spells the same one
  p->pciBusID = number;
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
  return cudaSuccess;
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
