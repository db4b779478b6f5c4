// The arena: one slab taken at the start, shared by all streams.
#include <stdexcept>

#include "api.h"
#include "heap.hpp"

using namespace alloclab;

namespace {

struct Arena {
  char* base;
  Heap heap;
  StreamOrder order;
};

Arena* arena = nullptr;

}  // namespace

int arena_open(size_t bytes) {
  char* base = cuda::try_malloc(bytes);
  if (!base && bytes) return 0;
  arena = new Arena{base, Heap(bytes), {}};
  return 1;
}

void arena_close() {
  if (!arena) return;
  cuda::free(arena->base);
  arena->order.close();
  delete arena;
  arena = nullptr;
}

void* arena_allocate(size_t bytes, int, void* stream) {
  Users users;
  const uint64_t offset = arena->heap.take(bytes, users);
  if (offset == Heap::kFull) return nullptr;
  arena->order.before_use_on(stream, users);
  return arena->base + offset;
}

void arena_deallocate(void* pointer, size_t, int, void* stream) {
  if (!arena->heap.give_back(static_cast<char*>(pointer) - arena->base, arena->order.freed_on(stream))) {
    throw std::invalid_argument("the arena was given a pointer that it did not hand out, or the same one twice");
  }
}

size_t arena_largest_free() { return arena->heap.largest_free_bytes(); }
