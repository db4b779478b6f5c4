// The CUDA calls that the allocators make, looked up in whichever runtime and driver the process has loaded:
// PyTorch's own and NVIDIA's, or the virtual GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace alloclab {

using Stream = void*;
using Event = void*;
using PhysicalPage = unsigned long long;

constexpr size_t kPageBytes = size_t{2} << 20;

inline size_t align_up(size_t bytes, size_t alignment) { return (bytes + alignment - 1) & ~(alignment - 1); }

// Each function throws std::runtime_error if its call fails.
namespace cuda {

// From here on, the calls below go to the card that is current now, whichever thread makes them.
void adopt_current_card();
int card();

char* try_malloc(size_t bytes);  // nullptr when the card is full
void free(void* pointer);
Event create_event();
void destroy_event(Event event);
void record(Event event, Stream stream);
bool is_done(Event event);
void wait(Stream stream, Event event);
void synchronize_event(Event event);
void synchronize_device();

// Whether a graph is being captured: on this stream, on a blocking one, or on any between the two calls below.
bool is_capturing(Stream stream);
void capture_begins();
void capture_ends();

// Virtual memory. The `try_` calls fail, without throwing, for want of memory or of addresses.
bool can_map_pages();
char* try_reserve_addresses(size_t bytes);
void free_addresses(char* start, size_t bytes);
std::optional<PhysicalPage> try_create_page();
void release_page(PhysicalPage page);
bool try_map_page(char* address, PhysicalPage page);
void unmap_page(char* address);
bool try_grant_access(char* start, size_t bytes);

}  // namespace cuda
}  // namespace alloclab
