// What the wrapper offers the overlay, beyond api.h. A function that takes a site must be called without PyTorch's lock
// or the wrapper's to find it, since `site_of` runs Python. One that is given no card acts on the chosen one.
#pragma once

#include "api.h"
#include "cuda.hpp"

namespace alloclab::wrapper {

uint32_t site_of(size_t bytes);
void* take(size_t bytes, int device, Stream stream, uint32_t site);  // null when full, which is not yet an OOM
void note_oom(size_t bytes, Stream stream, uint32_t site, bool in_pool);
void note_refused_share();
void forget_requests();
size_t largest_request();

// PyTorch's private pools take their segments from the backend, as they would from cudaMalloc and cudaFree.
bool is_open();
void pool_opens(Stream current);
void pool_closes(Stream current);
void* lend(size_t bytes);
bool take_back(void* segment);  // false if no card has lent it
void note_in_pool(uint16_t kind, void* pointer, size_t bytes, Stream stream, uint32_t site);
bool is_past_cap();  // only a pool with an allocator of its own can bring that about

// The program can reset this peak, and not the one in wrapper_stats. Reading may run Python.
struct Reserved {
  uint64_t bytes, peak_bytes;
  uint64_t of_pools_bytes;
};
Reserved reserved();
void reset_reserved_peak();

}  // namespace alloclab::wrapper
