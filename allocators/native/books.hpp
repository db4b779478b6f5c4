// What PyTorch's allocator would know of the blocks that the wrapper serves: their sizes and streams, their statistics,
// and the program's own memory history. Counts are those of the chosen card.
#pragma once

#include <optional>

#include "api.h"
#include "torch_layouts.hpp"

namespace alloclab::books {

uint32_t site();  // runs Python, while the program records its history
void add(void* pointer, size_t bytes, void* stream, uint32_t site);
std::optional<books_entry> remove(void* pointer);  // nothing if the block is PyTorch's own
bool has(void* pointer);

// PyTorch keeps the blocks of its private pools. They are only counted here, so that one peak covers both.
void count_in_pool(size_t bytes, bool is_free);

struct Counts {
  c10::StatArray blocks, bytes;
  int64_t in_pools_bytes;
};

Counts counts();
void reset_peaks();
void reset_totals();
void forget();  // the counts and the history

}  // namespace alloclab::books
