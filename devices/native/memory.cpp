// Device memory: reserved host address space and a count of capacity for each card. Also pinned host memory, and copies.
#include "memory.hpp"

#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <utility>

namespace vgpu {
namespace {

constexpr size_t kReadBack = 4096;  // a copy to the host this small is a value that the program will look at
constexpr double kMallocSeconds = 69e-6, kFreeSeconds = 57e-6;  // of the host: the sums of virtual_memory.cpp's calls

// Addresses go from the top down and freed ranges are reused, as on a card. They are the same in every run,
// which matters because PyTorch's allocator breaks ties by address.
class AddressSpace {
 public:
  AddressSpace() {
    for (size_t bytes = size_t{32} << 40; bytes >= size_t{64} << 30; bytes /= 2) {
      void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kUntouched, -1, 0);
      if (base == MAP_FAILED) continue;
      madvise(base, bytes, MADV_DONTDUMP);
      madvise(base, bytes, MADV_NOHUGEPAGE);
      low_ = whole_pages(reinterpret_cast<uintptr_t>(base));
      high_ = low_ + bytes - kPage;
      gaps_[high_] = high_ - low_;
      return;
    }
    give_up("cannot reserve address space;", "check ulimit -v and vm.overcommit_memory");
  }

  uintptr_t take(size_t bytes) {
    for (auto [end, gap] : gaps_) {
      if (gap < bytes) continue;
      gaps_.erase(end);
      if (gap > bytes) gaps_[end - bytes] = gap - bytes;
      return end - bytes;
    }
    return 0;
  }

  void give_back(uintptr_t start, size_t bytes) {
    madvise(reinterpret_cast<void*>(start), bytes, MADV_DONTNEED);
    const uintptr_t end = start + bytes;
    if (auto below = gaps_.extract(start)) bytes += below.mapped();
    auto next = gaps_.lower_bound(end);
    if (next != gaps_.begin() && std::prev(next)->first - std::prev(next)->second == end) {
      std::prev(next)->second += bytes;
    } else {
      gaps_[end] = bytes;
    }
  }

  bool holds(uintptr_t address) const { return low_ <= address && address < high_; }

 private:
  uintptr_t low_ = 0, high_ = 0;
  std::map<uintptr_t, size_t, std::greater<>> gaps_;  // end -> bytes, highest first
};

struct Allocation {
  size_t bytes;
  int card;
};

struct Memory {
  AddressSpace space;
  std::array<size_t, kMostCards> used_bytes{}, others_bytes{};
  std::map<uintptr_t, Allocation> allocations;
  std::map<uintptr_t, size_t> pinned;
  std::pair<uintptr_t, size_t> expected{};  // where the next allocation goes, if it has this size

  uintptr_t place(size_t bytes) {
    const auto [address, size] = std::exchange(expected, {});
    const auto next = allocations.lower_bound(address + bytes);
    const bool taken = next != allocations.begin() && std::prev(next)->first + std::prev(next)->second.bytes > address;
    return size == bytes && !taken ? address : space.take(bytes);
  }
};

// Never destroyed: PyTorch frees memory from its own static destructors.
Memory& memory() {
  static auto* instance = new Memory;
  return *instance;
}

size_t free_bytes(int index) {
  const size_t held = card.context_bytes + memory().used_bytes[index] + memory().others_bytes[index];
  return card.total_bytes > held ? card.total_bytes - held : 0;
}

bool has_room(int index, size_t bytes) { return bytes <= free_bytes(index) && whole_pages(bytes) <= free_bytes(index); }

int card_of(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto after = memory().allocations.upper_bound(address);
  if (after != memory().allocations.begin()) {
    const auto& [start, allocation] = *std::prev(after);
    if (address < start + allocation.bytes) return allocation.card;
  }
  const int mapped = card_of_mapping(address);
  return mapped < 0 ? current_card() : mapped;
}

bool can_use(const void* pointer, size_t bytes, bool writes) {
  return is_accessible(reinterpret_cast<uintptr_t>(pointer), bytes, writes);
}

cudaError_t copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  bool to_device, from_device, pinned, between_cards;
  {
    Lock lock(mutex);
    if (!can_use(to, bytes, true) || !can_use(from, bytes, false)) return fail(cudaErrorInvalidValue);
    to_device = is_device(reinterpret_cast<uintptr_t>(to));
    from_device = is_device(reinterpret_cast<uintptr_t>(from));
    pinned = is_pinned(reinterpret_cast<uintptr_t>(to_device ? from : to));
    between_cards = to_device && from_device && card_of(to) != card_of(from);
  }
  if (to_device != from_device) {
    (to_device ? counters.h2d_bytes : counters.d2h_bytes) += bytes;
    time_copy(stream, bytes, to_device, pinned);
  } else if (between_cards) {
    launched();
    time_peer_copy(stream, bytes);
  } else if (to_device) {
    launched();
    time_kernel(stream, 2.0 * bytes);
  }
  if (card.real_numbers || !(to_device || from_device)) {
    std::memmove(to, from, bytes);
  } else if (!to_device && bytes <= kReadBack) {
    std::memset(to, 0, bytes);  // nobody computed it; zero is at least a valid index
  }
  return cudaSuccess;
}

}  // namespace

uintptr_t take_addresses(size_t bytes) {
  return whole_pages(bytes) < bytes ? 0 : memory().space.take(whole_pages(bytes));
}

void give_back_addresses(uintptr_t start, size_t bytes) { memory().space.give_back(start, whole_pages(bytes)); }

bool take_capacity(int index, size_t bytes) {
  if (!has_room(index, bytes)) return false;
  memory().used_bytes[index] += whole_pages(bytes);
  return true;
}

void give_back_capacity(int index, size_t bytes) { memory().used_bytes[index] -= whole_pages(bytes); }

bool is_device(uintptr_t address) { return memory().space.holds(address); }

bool is_pinned(uintptr_t address) {
  auto after = memory().pinned.upper_bound(address);
  return after != memory().pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

}  // namespace vgpu

using namespace vgpu;

extern "C" {

// For replay, which touches no memory: a segment takes its recorded place in the order of addresses.
// The added bit keeps it clear of all real ones.
void vgpu_expect_segment(uint64_t address, size_t bytes) {
  Lock lock(mutex);
  memory().expected = {address | uint64_t{1} << 60, bytes};
}

void vgpu_let_others_hold(int index, size_t bytes) {
  Lock lock(mutex);
  memory().others_bytes.at(index) = bytes;
}

// Unlike cudaMemGetInfo, it makes no context. A card with a negative index is empty.
void vgpu_memory(int index, size_t* free, size_t* total) {
  Lock lock(mutex);
  *free = index < 0 ? card.total_bytes : free_bytes(index);
  *total = card.total_bytes;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  need_context();
  vgpu_memory(current_card(), free, total);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  need_context();
  Lock lock(mutex);
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  const uintptr_t address = has_room(current_card(), bytes) ? memory().place(whole_pages(bytes)) : 0;
  if (!address) return fail(cudaErrorMemoryAllocation);
  take_capacity(current_card(), bytes);
  memory().allocations[address] = {whole_pages(bytes), current_card()};
  *pointer = reinterpret_cast<void*>(address);
  time_host(kMallocSeconds);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (pointer) time_order(Order::kHostWaitsForDevice, nullptr, nullptr);
  Lock lock(mutex);
  if (!pointer || free_managed(reinterpret_cast<uintptr_t>(pointer))) return cudaSuccess;
  auto found = memory().allocations.extract(reinterpret_cast<uintptr_t>(pointer));
  if (!found) return fail(cudaErrorInvalidValue);
  host_waits_for_device();
  time_host(kFreeSeconds);
  if (is_device(found.key())) memory().space.give_back(found.key(), found.mapped().bytes);
  give_back_capacity(found.mapped().card, found.mapped().bytes);
  return cudaSuccess;
}

// Pinned host memory.

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  need_context();
  Lock lock(mutex);
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (!pointer || !bytes) return fail(cudaErrorInvalidValue);
  if (is_pinned(address)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  memory().pinned[address] = bytes;
  counters.pinned_bytes += bytes;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  Lock lock(mutex);
  auto found = memory().pinned.extract(reinterpret_cast<uintptr_t>(pointer));
  if (!found) return fail(cudaErrorHostMemoryNotRegistered);
  counters.pinned_bytes -= found.mapped();
  host_releases(found.key(), found.mapped(), "unpinning");
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  need_context();
  *pointer = bytes ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kUntouched, -1, 0) : nullptr;
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  return bytes ? cudaHostRegister(*pointer, bytes, flags) : cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }

// With unified addresses the card reaches pinned memory at the host's own.
cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  Lock lock(mutex);
  if (!on_device || flags || !is_pinned(reinterpret_cast<uintptr_t>(on_host))) return fail(cudaErrorInvalidValue);
  *on_device = on_host;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  Lock lock(mutex);
  if (!pointer) return cudaSuccess;
  auto found = memory().pinned.extract(reinterpret_cast<uintptr_t>(pointer));
  if (!found) return fail(cudaErrorInvalidValue);
  host_waits_for_device();
  counters.pinned_bytes -= found.mapped();
  munmap(pointer, found.mapped());
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock(mutex);
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  *attributes = {};
  if (is_managed(address, 1)) {
    attributes->type = cudaMemoryTypeManaged;
    attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  } else if (is_device(address)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = card_of(pointer);
    attributes->devicePointer = const_cast<void*>(pointer);
  } else if (is_pinned(address)) {
    attributes->type = cudaMemoryTypeHost;
    attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  }
  return cudaSuccess;
}

// Copies and fills happen at once. The stream check is what holds programs to their real ordering.

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return copy(to, from, bytes, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  if (const cudaError_t error = copy(to, from, bytes, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return copy(to, from, bytes, stream);
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  if (Lock lock(mutex); !can_use(pointer, bytes, true)) return fail(cudaErrorInvalidValue);
  launched();
  time_kernel(stream, bytes);
  if (card.real_numbers) std::memset(pointer, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* pointer, int value, size_t bytes) { return cudaMemsetAsync(pointer, value, bytes, 0); }

}  // extern "C"
