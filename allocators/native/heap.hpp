// Which offsets of one range of memory are in use. It knows nothing of CUDA.
// Blocks are linked to their neighbours, so a free coalesces at once, and free blocks sit in bins by size.
#pragma once

#include <deque>
#include <utility>

#include "free_blocks.hpp"
#include "taken_blocks.hpp"

namespace alloclab {

class Heap {
 public:
  static constexpr size_t kAlignment = 256;  // what cudaMalloc promises
  static constexpr uint64_t kFull = UINT64_MAX;

  // A slab is filled from both ends. A range whose top is open only grows upwards, and so has one partly used end.
  enum class Top { kClosed, kOpen };

  explicit Heap(size_t bytes, Top top = Top::kClosed, uint64_t first_offset = 0) {
    if (top == Top::kOpen) ceiling_.born = UINT64_MAX;
    if (bytes < kAlignment) return;
    Block* whole = new_block();
    whole->offset = first_offset;
    whole->bytes = bytes / kAlignment * kAlignment;
    whole->below = &floor_;
    whole->above = &ceiling_;
    free_.add(whole);
  }

  Heap(const Heap&) = delete;  // its blocks point into it

  // Returns an offset, or kFull. `users` receives whoever last used that memory.
  __attribute__((always_inline)) uint64_t take(size_t bytes, Users& users) {
    if (bytes > kMostBytes) return kFull;
    bytes = align_up(bytes, kAlignment);
    Block* block = free_.best_fit(bytes);
    if (!block) return kFull;
    users = block->users;
    if (block->bytes == bytes) {
      free_.remove(block);
    } else {
      // The older neighbour is likely to stay longer, so what is left over goes beside the one likely to be freed.
      block = cut(block, bytes, block->above->born < block->below->born);
    }
    block->born = ++requests_;
    taken_.add(block);
    return block->offset;
  }

  // False if nothing was taken at this offset.
  __attribute__((always_inline)) bool give_back(uint64_t offset, const Users& users) {
    Block* const block = taken_.remove(offset);
    if (!block) return false;
    Block *const below = block->below, *const above = block->above;
    if (below->is_free()) {
      absorb_above(below, users);
      if (above->is_free()) {
        free_.remove(above);
        absorb_above(below, above->users);
      }
      free_.resized(below);
    } else if (above->is_free()) {
      absorb_below(above, users);
      free_.resized(above);
    } else {
      block->users = users;
      free_.add(block);
    }
    return true;
  }

  size_t largest_free_bytes() {
    size_t largest = 0;
    free_.each_from_largest(kAlignment, [&](const Block& block) {
      largest = std::max<size_t>(largest, block.bytes);
      return true;
    });
    return largest;
  }

  FreeBlocks& free_blocks() { return free_; }

 private:
  static constexpr size_t kMostBytes = size_t{1} << 47;

  // Cuts a new block from the top or bottom of a free one.
  Block* cut(Block* rest, size_t bytes, bool at_top) {
    Block* const block = new_block();
    block->bytes = bytes;
    rest->bytes -= bytes;
    if (at_top) {
      block->offset = rest->offset + rest->bytes;
      join(block, rest->above);
      join(rest, block);
    } else {
      block->offset = std::exchange(rest->offset, rest->offset + bytes);
      join(rest->below, block);
      join(block, rest);
    }
    free_.resized(rest);
    return block;
  }

  static void join(Block* lower, Block* upper) {
    lower->above = upper;
    upper->below = lower;
  }

  // A free block grows over its neighbour, which must be in neither index.
  void absorb_above(Block* block, const Users& users) {
    Block* const gone = block->above;
    join(block, gone->above);
    absorb(block, gone, users);
  }

  void absorb_below(Block* block, const Users& users) {
    Block* const gone = block->below;
    block->offset = gone->offset;
    join(gone->below, block);
    absorb(block, gone, users);
  }

  void absorb(Block* block, Block* gone, const Users& users) {
    block->bytes += gone->bytes;
    block->users.add(users);
    gone->next = std::exchange(spare_, gone);
  }

  Block* new_block() { return spare_ ? std::exchange(spare_, spare_->next) : add_block(); }

  __attribute__((noinline, cold)) Block* add_block() {
    taken_.make_room_for(blocks_.size() + 1);
    return &blocks_.emplace_back();
  }

  Block* spare_ = nullptr;
  uint64_t requests_ = 0;
  TakenBlocks taken_;
  FreeBlocks free_;
  Block floor_, ceiling_;  // empty and never freed, so that every other block has two neighbours
  std::deque<Block> blocks_;
};

}  // namespace alloclab
