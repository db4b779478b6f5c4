// Managed memory. The driver moves it to the host when the card is full, so it takes none of the card's capacity.
#include <algorithm>
#include <map>

#include "memory.hpp"

namespace vgpu {
namespace {

struct Managed {
  std::map<uintptr_t, size_t> allocations;
  size_t bytes = 0, peak_bytes = 0;
};

Managed& managed = *new Managed;  // never destroyed: programs free memory during exit

// Prefetches and advice only move pages between the host and the card, which nothing here tells apart.
cudaError_t accept_hint(const void* pointer, size_t bytes) {
  Lock lock(mutex);
  return bytes && is_managed(reinterpret_cast<uintptr_t>(pointer), bytes) ? cudaSuccess : fail(cudaErrorInvalidValue);
}

}  // namespace

bool is_managed(uintptr_t address, size_t bytes) {
  const auto after = managed.allocations.upper_bound(address);
  if (after == managed.allocations.begin()) return false;
  const uintptr_t end = std::prev(after)->first + std::prev(after)->second;
  return address < end && bytes <= end - address;
}

bool free_managed(uintptr_t address) {
  const auto found = managed.allocations.extract(address);
  if (!found) return false;
  host_waits_for_device();
  give_back_addresses(address, found.mapped());
  managed.bytes -= found.mapped();
  return true;
}

}  // namespace vgpu

using namespace vgpu;

extern "C" {

uint64_t vgpu_peak_managed_bytes() {
  Lock lock(mutex);
  return managed.peak_bytes;
}

cudaError_t cudaMallocManaged(void** pointer, size_t bytes, unsigned flags) {
  if (!pointer || (flags != cudaMemAttachGlobal && flags != cudaMemAttachHost)) return fail(cudaErrorInvalidValue);
  Lock lock(mutex);
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  const uintptr_t address = take_addresses(bytes);
  if (!address) return fail(cudaErrorMemoryAllocation);
  managed.allocations[address] = bytes;
  managed.bytes += bytes;
  managed.peak_bytes = std::max(managed.peak_bytes, managed.bytes);
  *pointer = reinterpret_cast<void*>(address);
  return cudaSuccess;
}

// Their later arguments differ between CUDA 12 and 13, so they are defined apart from the headers' declarations.
#define HINT(call)                                              \
  cudaError_t hint_##call(const void*, size_t) asm(#call);      \
  cudaError_t hint_##call(const void* pointer, size_t bytes) { return accept_hint(pointer, bytes); }
HINT(cudaMemPrefetchAsync)
HINT(cudaMemPrefetchAsync_v2)
HINT(cudaMemAdvise)
HINT(cudaMemAdvise_v2)

}  // extern "C"
