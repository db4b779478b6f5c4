// What memory.cpp, managed_memory.cpp and virtual_memory.cpp share. Every function needs the lock.
#pragma once

#include <sys/mman.h>

#include <vector>

#include "state.hpp"

namespace vgpu {

constexpr int kUntouched = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

inline size_t whole_pages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

// Device addresses, which are readable and writable host memory. `take_addresses` returns 0 if there are too few.
uintptr_t take_addresses(size_t bytes);
void give_back_addresses(uintptr_t start, size_t bytes);

// A card's capacity, in whole pages. `take_capacity` returns false if the card is too full.
bool take_capacity(int index, size_t bytes);
void give_back_capacity(int index, size_t bytes);
int card_of_mapping(uintptr_t address);  // that cuMemMap has put there; -1 for other memory

bool is_managed(uintptr_t address, size_t bytes);
// False if no managed allocation starts at this address.
bool free_managed(uintptr_t address);

// A part of a range of addresses, and where cuMemMap has put it.
struct Placed {
  uintptr_t address;
  size_t bytes;
  unsigned long long handle;
  size_t offset;
};

std::vector<Placed> physical_places(uintptr_t address, size_t bytes);  // none for other memory

// False if part of the range is reserved for cuMemMap, and is either not mapped or mapped without this access.
bool is_accessible(uintptr_t address, size_t bytes, bool writes);

}  // namespace vgpu
