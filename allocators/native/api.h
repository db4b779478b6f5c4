// The C interface of liballocators.so. core.py mirrors it.
#pragma once

#include <stddef.h>
#include <stdint.h>

extern "C" {

// A backend is a pair of functions with the signatures of PyTorch's pluggable allocator. When it is full, `allocate`
// returns NULL or throws std::bad_alloc. The wrapper makes one call at a time, so a backend needs no lock.
typedef void* (*allocate_fn)(size_t bytes, int device, void* stream);
typedef void (*deallocate_fn)(void* pointer, size_t bytes, int device, void* stream);
typedef size_t (*measure_fn)(void);

struct wrapper_stats {
  uint64_t live_bytes, peak_live_bytes, allocations;
  uint64_t ooms, oom_requested_bytes, oom_live_bytes, oom_largest_free_bytes;  // of the latest OOM
  uint64_t refused_cards;  // requests for another card than the one that is served
};

// One event of a trace. traces/format.py mirrors it.
enum { TRACE_ALLOC, TRACE_FREE, TRACE_RESERVE, TRACE_RELEASE, TRACE_EMPTY_CACHE, TRACE_OOM };
struct trace_event {
  uint64_t address, bytes;
  uint32_t site;
  uint16_t stream, kind;
};

// A process's pool is on one card: the one that was current at this call, which comes before the backend is opened.
// Returns NULL, or what went wrong.
const char* wrapper_use_current_card(void);
// Leaves the choice of card to the first request. `open` opens the wrapper, or writes why not into `problem`.
void wrapper_open_at_first_request(void (*open)(int device, char* problem, size_t room));

// `largest_free` may be NULL.
void wrapper_open(allocate_fn allocate, deallocate_fn deallocate, measure_fn largest_free, size_t cap_bytes);
void wrapper_close(void);
void* wrapper_allocate(size_t bytes, int device, void* stream);      // throws torch.OutOfMemoryError when full
void* wrapper_try_allocate(size_t bytes, int device, void* stream);  // returns NULL instead
void wrapper_deallocate(void* pointer, size_t bytes, int device, void* stream);
void wrapper_record_stream(void* pointer, void* stream);
void wrapper_on_empty_cache(void (*give_back)(void));  // after wrapper_open, for a backend that can give memory back
void wrapper_empty_cache(void);
void wrapper_capture_begins(void);  // PyTorch's hooks around a graph's capture; their arguments are not needed
void wrapper_capture_ends(void);
void wrapper_read_stats(struct wrapper_stats* out);
void wrapper_reset_peak(void);
void wrapper_observe_ooms(void (*observer)(size_t bytes));  // it is called just before wrapper_allocate throws
void wrapper_observe_allocations(void (*observer)(void));  // it is called after each request, until wrapper_close

// While `find_site` is not NULL, events are recorded, and it is asked where each request of `site_bytes` or more is made.
void wrapper_trace(uint32_t (*find_site)(void), size_t site_bytes);
size_t wrapper_take_events(struct trace_event* out, size_t room);  // the oldest first; returns how many

void* torch_caching_allocate(size_t bytes, int device, void* stream);  // NULL when full
void torch_caching_deallocate(void* pointer, size_t bytes, int device, void* stream);

// One size and offset for each expected request; the arena has none. Offsets must be multiples of 256; they need not
// be safe. This and rmm_model_open return 0 if the card cannot supply the memory.
int planned_open(size_t slab_bytes, const uint64_t* sizes, const uint64_t* offsets, size_t count);
void planned_close(void);
void* planned_allocate(size_t bytes, int device, void* stream);
void planned_deallocate(void* pointer, size_t bytes, int device, void* stream);
size_t planned_largest_free(void);
void planned_rewind(size_t request);  // that one is expected next
uint64_t planned_hits(void);
uint64_t planned_misses(void);

const char* remap_open(size_t cap_bytes);  // NULL, or what went wrong
void remap_close(void);
void* remap_allocate(size_t bytes, int device, void* stream);
void remap_deallocate(void* pointer, size_t bytes, int device, void* stream);
size_t remap_largest_free(void);
void remap_empty_cache(void);
uint64_t remap_reserved_bytes(void);
uint64_t remap_peak_reserved_bytes(void);
void remap_reset_peak(void);
uint64_t remap_page_moves(void);  // pages taken from one address for another, since remap_open

int rmm_model_open(size_t initial_bytes, size_t maximum_bytes);
void rmm_model_close(void);
void* rmm_model_allocate(size_t bytes, int device, void* stream);
void rmm_model_deallocate(void* pointer, size_t bytes, int device, void* stream);
size_t rmm_model_largest_free(void);
size_t rmm_model_pool_size(void);
}
