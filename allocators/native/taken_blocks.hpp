// Finds a heap's taken blocks by offset, in a hash table. A bucket has its newest block first, which is the likeliest
// to be freed next.
#pragma once

#include <utility>
#include <vector>

#include "block.hpp"

namespace alloclab {

class TakenBlocks {
 public:
  void add(Block* block) { block->next = std::exchange(bucket_of(block->offset), block); }

  // Null if no block was taken at this offset.
  Block* remove(uint64_t offset) {
    for (Block** link = &bucket_of(offset); *link; link = &(*link)->next) {
      if ((*link)->offset == offset) return std::exchange(*link, (*link)->next);
    }
    return nullptr;
  }

  // Call it whenever the heap has one more block, free or taken.
  void make_room_for(size_t blocks) {
    if (blocks * 2 <= buckets_.size()) return;
    const std::vector<Block*> old = std::exchange(buckets_, std::vector<Block*>(buckets_.size() * 2));
    --shift_;
    for (Block* block : old) {
      while (block) add(std::exchange(block, block->next));
    }
  }

 private:
  Block*& bucket_of(uint64_t offset) { return buckets_[offset * 0x9E3779B97F4A7C15ull >> shift_]; }

  std::vector<Block*> buckets_ = std::vector<Block*>(256);
  int shift_ = 56;
};

}  // namespace alloclab
