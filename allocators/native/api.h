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
  uint64_t live_bytes, peak_live_bytes, allocations;  // with the tensors in private pools
  uint64_t reserved_bytes, peak_reserved_bytes;
  uint64_t ooms, oom_requested_bytes, oom_live_bytes, oom_reserved_bytes, oom_largest_free_bytes;  // of the latest OOM
  uint64_t refused_shares;      // calls to share a tensor with another process
  uint64_t peak_foreign_bytes;  // of private pools that took their memory from elsewhere than the backend
};

// One event of a trace. traces/format.py mirrors it.
enum { TRACE_ALLOC, TRACE_FREE, TRACE_RESERVE, TRACE_RELEASE, TRACE_EMPTY_CACHE, TRACE_OOM };
struct trace_event {
  uint64_t address, bytes;
  uint32_t site;
  uint16_t stream, kind;
};

// Each card has a wrapper and a backend of its own. Call this with the card current, before its backend is opened.
// Returns NULL, or what went wrong.
const char* wrapper_use_current_card(void);
// A function that is given no card acts on the one that its thread has chosen, or with -1 on the one that was first put
// to use. Returns the choice before.
int wrapper_choose_card(int card);

// `largest_free` may be NULL.
void wrapper_open(allocate_fn allocate, deallocate_fn deallocate, measure_fn largest_free, size_t cap_bytes);
// After wrapper_open, for a backend that can give memory back, or that can change its cap. Either may be NULL.
void wrapper_can_shrink(void (*give_back)(void), void (*limit)(size_t cap_bytes));
// Makes a call of the backend's own under the wrapper's lock. Returns NULL, or what went wrong.
const char* wrapper_call_backend(void (*call)(void));
void wrapper_close(void);
void* wrapper_try_allocate(size_t bytes, int device, void* stream);  // NULL when full
void wrapper_deallocate(void* pointer, size_t bytes, int device, void* stream);
void wrapper_record_stream(void* pointer, void* stream);
void wrapper_empty_cache(void);
void wrapper_limit(size_t cap_bytes);  // at most the cap that it was opened with
void wrapper_note_reserved(size_t bytes);  // what the backend holds of the card; it may call this from within a call
// For a backend that does not. `tell` is called before PyTorch reads its statistics, until wrapper_close.
void wrapper_ask_for_reserved(void (*tell)(void), int also_after_each_request);
void wrapper_read_stats(struct wrapper_stats* out);
void wrapper_reset_peak(void);

// While `find_site` is not NULL, events are recorded, and it is asked where each request of `site_bytes` or more is made.
// The segments of private pools get `pool_site`.
void wrapper_trace(uint32_t (*find_site)(void), size_t site_bytes, uint32_t pool_site);
size_t wrapper_take_events(struct trace_event* out, size_t room);  // the oldest first; returns how many

// Puts the wrapper behind PyTorch's own allocator. These return NULL, or what went wrong.
const char* overlay_switch_on(const char* name);  // after `import torch`, and before its first tensor on a card
const char* overlay_prove(void);                  // once CUDA has started, with the card current, before wrapper_open
int overlay_is_on(void);
void overlay_forget_requests(void);  // those of a proof, which are not the program's; nothing may be live
// Leaves each card alone until its first request. `open` opens its wrapper, or writes why not into `problem`.
void overlay_open_at_first_request(void (*open)(int device, char* problem, size_t room));
void overlay_has_opened(void);  // so `open` is not called for this card again

// A block that PyTorch has from the wrapper, or an event in the program's own memory history.
struct books_entry {
  uint64_t address, bytes, stream, time_us;
  uint32_t site;
  uint16_t card, is_free;
};
// `find_site` may be NULL. While `most_events` is 0, no history is kept.
void books_record(uint32_t (*find_site)(void), size_t most_events, int clear);
// Copies the live blocks and then the history, as of one moment. They stay until the thread's next call.
const struct books_entry* books_read(size_t* blocks, size_t* events);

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
const char* remap_prove_aliases(void);     // likewise
void remap_share_with_peers(void);         // after another card was put to use
void remap_close(void);
void* remap_allocate(size_t bytes, int device, void* stream);
void remap_deallocate(void* pointer, size_t bytes, int device, void* stream);
size_t remap_largest_free(void);
void remap_empty_cache(void);
void remap_limit(size_t cap_bytes);
uint64_t remap_page_moves(void);  // pages that it could take only after giving back idle ones, since remap_open

int rmm_model_open(size_t initial_bytes, size_t maximum_bytes);
void rmm_model_close(void);
void* rmm_model_allocate(size_t bytes, int device, void* stream);
void rmm_model_deallocate(void* pointer, size_t bytes, int device, void* stream);
size_t rmm_model_largest_free(void);
size_t rmm_model_pool_size(void);
}
