// The driver's virtual-memory calls, held to the rules in cuda.h. Expandable segments and `remap` are built on them.
//
// Physical memory has an identity. With real numbers it is a stretch of one in-memory file, mapped wherever the program
// maps it and with the access that the program set: two mappings of a page show the same bytes, and a use without
// access faults. With shapes only, the same rules are kept in tables, and no host memory is touched.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <optional>
#include <unordered_map>

#include "memory.hpp"

namespace vgpu {
namespace {

// Of the host, for one call on one 2 MiB page: Table 3 of vAttention (Prabhu et al., ASPLOS 2025). They are charged
// for each handle whatever its size, since PyTorch's note on expandable segments finds the cost to go by handles.
constexpr double kCreateSeconds = 29e-6, kMapSeconds = 2e-6, kSetAccessSeconds = 38e-6;
constexpr double kUnmapSeconds = 34e-6, kReleaseSeconds = 23e-6;

using Handle = CUmemGenericAllocationHandle;

struct Physical {
  size_t bytes;
  off_t offset;  // in the file
  int device;
  size_t mappings = 0;
  bool released = false, in_file = false;
  std::map<size_t, uint64_t>
      words{};  // that the driver's copies have written, by offset, where there are no real numbers
};

struct Mapping {
  size_t bytes;
  Handle handle;
  CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
};

using Mappings = std::map<uintptr_t, Mapping>;

struct Reservation {
  size_t bytes;
  uintptr_t taken_start;  // with the slack that aligned it
  size_t taken_bytes;
  bool real_numbers;
  Mappings mappings{};
};

struct VirtualMemory {
  std::map<uintptr_t, Reservation> reservations;
  std::unordered_map<Handle, Physical> physical;
  Handle last_handle = 0;
  int file = -1;
  off_t file_bytes = 0;  // offsets are never reused, and what is freed becomes a hole
};

VirtualMemory& state = *new VirtualMemory;  // never destroyed: PyTorch frees memory from its own static destructors

void require(bool succeeded) {
  if (!succeeded) give_up("cannot map host memory for real numbers (see vm.max_map_count):", std::strerror(errno));
}

void* as_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

void make_blank(uintptr_t start, size_t bytes, int protection) {
  require(mmap(as_pointer(start), bytes, protection, kUntouched | MAP_FIXED, -1, 0) != MAP_FAILED);
  madvise(as_pointer(start), bytes, MADV_DONTDUMP);
  madvise(as_pointer(start), bytes, MADV_NOHUGEPAGE);
}

void map_from_file(uintptr_t start, size_t bytes, Physical& memory) {
  if (state.file < 0) require((state.file = memfd_create("virtual-gpu", MFD_CLOEXEC)) >= 0);
  if (!memory.in_file) {
    memory.in_file = true;
    memory.offset = state.file_bytes;
    state.file_bytes += memory.bytes;
    require(ftruncate(state.file, state.file_bytes) == 0);
  }
  require(mmap(as_pointer(start), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, state.file, memory.offset) != MAP_FAILED);
}

int protection_for(CUmemAccess_flags access) {
  if (access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return PROT_READ | PROT_WRITE;
  return access == CU_MEM_ACCESS_FLAGS_PROT_READ ? PROT_READ : PROT_NONE;
}

// The card gets memory back once its handle is released and its last mapping is gone, in either order.
void free_if_unused(Handle handle) {
  const Physical& memory = state.physical.at(handle);
  if (!memory.released || memory.mappings) return;
  if (memory.in_file) fallocate(state.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, memory.offset, memory.bytes);
  give_back_capacity(memory.device, memory.bytes);
  state.physical.erase(handle);
}

// The reservation that holds all of the range, or null.
Reservation* reservation_of(uintptr_t start, size_t bytes) {
  const auto after = state.reservations.upper_bound(start);
  if (after == state.reservations.begin()) return nullptr;
  auto& [base, reservation] = *std::prev(after);
  const uintptr_t end = base + reservation.bytes;
  return start < end && bytes <= end - start ? &reservation : nullptr;
}

struct Stretch {
  Reservation* reservation;
  Mappings::iterator first, last;
};

// Nothing unless the range is exactly one or more whole mappings, end to end.
std::optional<Stretch> whole_mappings(uintptr_t start, size_t bytes) {
  Reservation* reservation = reservation_of(start, bytes);
  if (!reservation || !bytes) return {};
  const auto first = reservation->mappings.find(start);
  auto last = first;
  uintptr_t at = start;
  for (; at < start + bytes && last != reservation->mappings.end() && last->first == at; ++last) {
    at += last->second.bytes;
  }
  if (at != start + bytes) return {};
  return Stretch{reservation, first, last};
}

bool is_card(const CUmemLocation& location) {
  int count = 0;
  cudaGetDeviceCount(&count);
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && 0 <= location.id && location.id < count;
}

CUresult check_properties(const CUmemAllocationProp* properties) {
  if (!properties || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED) return CUDA_ERROR_INVALID_VALUE;
  const CUmemLocationType place = properties->location.type;
  if (place == CU_MEM_LOCATION_TYPE_INVALID) return CUDA_ERROR_INVALID_VALUE;
  if (place != CU_MEM_LOCATION_TYPE_DEVICE) return static_cast<CUresult>(unknown("host memory from cuMemCreate"));
  return is_card(properties->location) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// A program may check its mappings by copying a word through them, which then works without real numbers too.
uint64_t* word_at(uintptr_t address, size_t bytes, bool writes) {
  const std::vector<Placed> placed = physical_places(address, bytes);
  if (bytes != sizeof(uint64_t) || address % bytes || placed.empty() || !is_accessible(address, bytes, writes))
    return nullptr;
  if (reservation_of(address, bytes)->real_numbers) return static_cast<uint64_t*>(as_pointer(address));
  return &state.physical.at(placed[0].handle).words[placed[0].offset];
}

}  // namespace

std::vector<Placed> physical_places(uintptr_t address, size_t bytes) {
  std::vector<Placed> found;
  const Reservation* reservation = reservation_of(address, 1);
  if (!reservation) return found;
  auto each = reservation->mappings.upper_bound(address);
  if (each != reservation->mappings.begin()) --each;
  for (; each != reservation->mappings.end() && each->first < address + bytes; ++each) {
    const uintptr_t start = std::max(address, each->first),
                    end = std::min(address + bytes, each->first + each->second.bytes);
    if (start < end) found.push_back({start, end - start, each->second.handle, start - each->first});
  }
  return found;
}

int card_of_mapping(uintptr_t address) {
  const std::vector<Placed> placed = physical_places(address, 1);
  return placed.empty() ? -1 : state.physical.at(placed[0].handle).device;
}

bool is_accessible(uintptr_t address, size_t bytes, bool writes) {
  const Reservation* reservation = reservation_of(address, 1);
  if (!reservation || !bytes) return true;
  const Mappings& mappings = reservation->mappings;
  auto next = mappings.upper_bound(address);
  if (next == mappings.begin()) return false;
  uintptr_t at = address;
  for (--next; at < address + bytes; ++next) {
    if (next == mappings.end() || at < next->first || at >= next->first + next->second.bytes) return false;
    if (!(protection_for(next->second.access) & (writes ? PROT_WRITE : PROT_READ))) return false;
    at = next->first + next->second.bytes;
  }
  return true;
}

}  // namespace vgpu

using namespace vgpu;

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  if (const CUresult error = check_properties(properties)) return error;
  *bytes = kPage;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  const size_t host_page = getpagesize();
  if (!bytes || bytes % host_page || hint % host_page || alignment & (alignment - 1) || flags) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Lock lock(mutex);
  alignment = std::max(alignment, kPage);
  const size_t taken_bytes = bytes + (alignment - kPage);
  const uintptr_t taken = taken_bytes < bytes ? 0 : take_addresses(taken_bytes);
  if (!taken) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = (taken + alignment - 1) & ~(alignment - 1);
  state.reservations.emplace(*pointer, Reservation{bytes, taken, taken_bytes, card.real_numbers != 0});
  if (card.real_numbers) make_blank(*pointer, bytes, PROT_NONE);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) {
  Lock lock(mutex);
  const auto found = state.reservations.find(pointer);
  if (found == state.reservations.end()) return CUDA_ERROR_INVALID_VALUE;
  const Reservation& reservation = found->second;
  if (reservation.bytes != bytes || !reservation.mappings.empty()) return CUDA_ERROR_INVALID_VALUE;
  if (reservation.real_numbers) make_blank(pointer, bytes, PROT_READ | PROT_WRITE);
  give_back_addresses(reservation.taken_start, reservation.taken_bytes);
  state.reservations.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(Handle* handle, size_t bytes, const CUmemAllocationProp* properties, unsigned long long flags) {
  if (!bytes || bytes % kPage || flags) return CUDA_ERROR_INVALID_VALUE;
  if (const CUresult error = check_properties(properties)) return error;
  Lock lock(mutex);
  ++counters.mapping_calls;
  if (!take_capacity(properties->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = ++state.last_handle;
  state.physical.emplace(*handle, Physical{bytes, 0, properties->location.id});
  time_host(kCreateSeconds);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(Handle handle) {
  Lock lock(mutex);
  ++counters.mapping_calls;
  const auto found = state.physical.find(handle);
  if (found == state.physical.end() || found->second.released) return CUDA_ERROR_INVALID_VALUE;
  found->second.released = true;
  free_if_unused(handle);
  time_host(kReleaseSeconds);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t bytes, size_t offset, Handle handle, unsigned long long flags) {
  if (!bytes || bytes % kPage || pointer % kPage || offset || flags) return CUDA_ERROR_INVALID_VALUE;
  Lock lock(mutex);
  ++counters.mapping_calls;
  Reservation* reservation = reservation_of(pointer, bytes);
  const auto found = state.physical.find(handle);
  if (!reservation || found == state.physical.end()) return CUDA_ERROR_INVALID_VALUE;
  Physical& memory = found->second;
  if (memory.released || bytes > memory.bytes) return CUDA_ERROR_INVALID_VALUE;
  const auto above = reservation->mappings.lower_bound(pointer + bytes);
  if (above != reservation->mappings.begin() && std::prev(above)->first + std::prev(above)->second.bytes > pointer) {
    return CUDA_ERROR_INVALID_VALUE;  // something is mapped there already
  }
  if (reservation->real_numbers) map_from_file(pointer, bytes, memory);
  reservation->mappings.emplace_hint(above, pointer, Mapping{bytes, handle});
  ++memory.mappings;
  counters.mapped_bytes += bytes;
  time_host(kMapSeconds);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t bytes, const CUmemAccessDesc* grants, size_t count) {
  if (!grants || !count) return CUDA_ERROR_INVALID_VALUE;
  if (!std::all_of(grants, grants + count, [](const CUmemAccessDesc& grant) { return is_card(grant.location); })) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  Lock lock(mutex);
  ++counters.mapping_calls;
  const auto stretch = whole_mappings(pointer, bytes);
  if (!stretch) return CUDA_ERROR_INVALID_VALUE;
  for (auto each = stretch->first; each != stretch->last; ++each) {
    auto& [start, mapping] = *each;
    for (const CUmemAccessDesc* grant = grants; grant < grants + count; ++grant) {
      if (grant->location.id == state.physical.at(mapping.handle).device) mapping.access = grant->flags;
    }
    if (stretch->reservation->real_numbers) {
      require(mprotect(as_pointer(start), mapping.bytes, protection_for(mapping.access)) == 0);
    }
    time_host(kSetAccessSeconds);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  Lock lock(mutex);
  uint64_t* const word = word_at(to, bytes, true);
  return word ? (std::memcpy(word, from, bytes), CUDA_SUCCESS) : static_cast<CUresult>(unknown("cuMemcpyHtoD"));
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  Lock lock(mutex);
  const uint64_t* const word = word_at(from, bytes, false);
  return word ? (std::memcpy(to, word, bytes), CUDA_SUCCESS) : static_cast<CUresult>(unknown("cuMemcpyDtoH"));
}

// Unlike cudaFree, this waits for nothing: work that is still pending on the range fails the stream check.
CUresult cuMemUnmap(CUdeviceptr pointer, size_t bytes) {
  Lock lock(mutex);
  ++counters.mapping_calls;
  const auto stretch = whole_mappings(pointer, bytes);
  if (!stretch) return CUDA_ERROR_INVALID_VALUE;
  host_releases(pointer, bytes, "unmapping");
  if (stretch->reservation->real_numbers) {
    make_blank(pointer, bytes, PROT_NONE);
  } else {
    madvise(as_pointer(pointer), bytes, MADV_DONTNEED);
  }
  for (auto each = stretch->first; each != stretch->last; ++each) {
    --state.physical.at(each->second.handle).mappings;
    free_if_unused(each->second.handle);
    time_host(kUnmapSeconds);
  }
  stretch->reservation->mappings.erase(stretch->first, stretch->last);
  return CUDA_SUCCESS;
}

}  // extern "C"
