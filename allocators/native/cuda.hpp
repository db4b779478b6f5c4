// The CUDA runtime calls that the allocators make, looked up in whichever runtime the process has loaded:
// PyTorch's own, or the virtual GPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace alloclab {

using Stream = void*;
using Event = void*;

inline size_t align_up(size_t bytes, size_t alignment) { return (bytes + alignment - 1) & ~(alignment - 1); }

namespace cuda {

// Each throws std::runtime_error if the call fails.
char* try_malloc(size_t bytes);  // nullptr when the card is full
void free(void* pointer);
Event create_event();
void destroy_event(Event event);
void record(Event event, Stream stream);
bool is_done(Event event);
void wait(Stream stream, Event event);
void synchronize_event(Event event);
void synchronize_device();

}  // namespace cuda
}  // namespace alloclab
