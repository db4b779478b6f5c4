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

  // A slab is filled from both ends. A range whose top is open only grows upwards, and so has one partly used end.
  enum class Top { kClosed, kOpen };

  explicit Heap(size_t bytes, Top top = Top::kClosed) {
    if (top == Top::kOpen) ceiling_.born = UINT64_MAX;
    if (bytes < kAlignment) return;
    Block* whole = new_block();
    whole->bytes = bytes / kAlignment * kAlignment;
    whole->below = &floor_;
    whole->above = &ceiling_;
    free_.add(whole);
  }

  Heap(const Heap&) = delete;  // its blocks point into it

  // Where a block could go. Sizes here and below are multiples of kAlignment.
  struct Place {
    Block* gap;  // null if there is no room
    uint64_t offset;
  };

  // In the smallest gap that will do. The alignment is a power of two that divides the size.
  __attribute__((always_inline)) Place find(size_t bytes, size_t alignment = kAlignment) const {
    if (bytes > kMostBytes) return {};
    Block* gap = free_.best_fit(bytes);
    if (alignment > kAlignment && gap && align_up(gap->offset, alignment) + bytes > gap->end()) {
      gap = free_.best_fit(bytes + alignment);
    }
    if (!gap) return {};
    // The older neighbour is likely to stay longer, so what is left over goes beside the one likely to be freed.
    const bool at_top = gap->above->born < gap->below->born;
    return {gap, at_top ? (gap->end() - bytes) & ~(alignment - 1) : align_up(gap->offset, alignment)};
  }

  Place find_at(uint64_t offset, size_t bytes) const {
    const auto holds_it = [&](const Block& gap) { return gap.offset <= offset && offset + bytes <= gap.end(); };
    return {free_.first_from(bytes, holds_it), offset};
  }

  __attribute__((always_inline)) void take(Place place, size_t bytes) {
    Block* block = place.gap;
    if (block->bytes == bytes) {
      free_.remove(block);
    } else {
      const bool at_top = place.offset + bytes == block->end();
      if (!at_top && place.offset != block->offset) split(block, place.offset);
      block = cut(block, bytes, at_top);
    }
    block->born = ++requests_;
    taken_.add(block);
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

  template <class Visit>
  void each_gap(const Visit& visit) const {
    free_.first_from(kAlignment, [&](const Block& gap) { return visit(gap), false; });
  }

  size_t largest_free_bytes() const {
    size_t largest = 0;
    each_gap([&](const Block& gap) { largest = std::max<size_t>(largest, gap.bytes); });
    return largest;
  }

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

  // Makes what lies below the offset a gap of its own. A block must then be cut from the bottom of the rest.
  void split(Block* gap, uint64_t offset) {
    Block* const lower = cut(gap, offset - gap->offset, false);
    lower->users = gap->users;
    free_.add(lower);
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
