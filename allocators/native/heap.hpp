// The arena's bookkeeping: which offsets of one slab are in use. It knows nothing of CUDA.
// Blocks are linked to their neighbours, so a free coalesces at once, and free blocks sit in bins by size.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "address_map.hpp"
#include "stream_order.hpp"

namespace alloclab {

class Heap {
 public:
  static constexpr size_t kAlignment = 256;  // what cudaMalloc promises
  static constexpr uint64_t kFull = UINT64_MAX;

  explicit Heap(size_t bytes) : blocks_(1) {
    heads_.fill(kNone);
    if (bytes >= kAlignment) link(new_block({0, bytes / kAlignment * kAlignment}));
  }

  // Returns an offset, or kFull. `users` receives whoever last used that memory.
  uint64_t take(size_t bytes, Users& users) {
    if (bytes > kMostBytes) return kFull;
    bytes = align_up(bytes, kAlignment);
    uint32_t id = best_fit(bytes);
    if (id == kNone) return kFull;
    unlink(id);
    users = blocks_[id].users;
    if (const size_t spare = blocks_[id].bytes - bytes) {
      // The older neighbour is likely to stay longer, so what is left over goes beside the one likely to be freed.
      const bool at_top = blocks_[blocks_[id].above].born < blocks_[blocks_[id].below].born;
      const uint32_t upper = split(id, at_top ? spare : bytes);
      link(at_top ? std::exchange(id, upper) : upper);
    }
    blocks_[id].born = ++requests_;
    taken_.insert(blocks_[id].offset, id);
    return blocks_[id].offset;
  }

  // False if nothing was taken at this offset.
  bool give_back(uint64_t offset, const Users& users) {
    uint32_t id = taken_.take(offset);
    if (id == AddressMap::kMissing) return false;
    blocks_[id].users = users;
    if (const uint32_t above = blocks_[id].above; blocks_[above].is_free) {
      unlink(above);
      absorb_above(id);
    }
    if (const uint32_t below = blocks_[id].below; blocks_[below].is_free) {
      unlink(below);
      absorb_above(id = below);
    }
    link(id);
    return true;
  }

  size_t largest_free_bytes() const {
    size_t largest = 0;
    for (const Block& block : blocks_) largest = block.is_free ? std::max<size_t>(largest, block.bytes) : largest;
    return largest;
  }

 private:
  static constexpr uint32_t kNone = 0;  // blocks_[0] is a never-free sentinel, which saves a branch at each link
  static constexpr size_t kMostBytes = size_t{1} << 47;
  static constexpr int kBinBits = 4, kBins = 48 << kBinBits;  // 16 bins to each power of two

  struct Block {
    uint64_t offset = 0, bytes = 0;
    Users users{};
    uint32_t below = kNone, above = kNone;    // neighbours by address
    uint32_t previous = kNone, next = kNone;  // in its bin
    uint64_t born = 0;                        // the request that took it
    bool is_free = false;
  };

  static int bin_of(size_t bytes) {
    const int power = 63 - __builtin_clzll(bytes);
    return power << kBinBits | (bytes >> (power - kBinBits) & ((1 << kBinBits) - 1));
  }

  int first_filled_bin(int from) const {
    for (int word = from / 64; word < kBins / 64; ++word) {
      const uint64_t bits = word == from / 64 ? filled_[word] >> (from % 64) << (from % 64) : filled_[word];
      if (bits) return word * 64 + __builtin_ctzll(bits);
    }
    return kBins;
  }

  // The smallest block that holds the request; among equals, the lowest.
  uint32_t best_fit(size_t bytes) const {
    for (int bin = first_filled_bin(bin_of(bytes)); bin < kBins; bin = first_filled_bin(bin + 1)) {
      uint32_t best = kNone;
      for (uint32_t id = heads_[bin]; id != kNone; id = blocks_[id].next) {
        const Block &block = blocks_[id], &rival = blocks_[best];
        if (block.bytes < bytes) continue;
        if (best == kNone || block.bytes < rival.bytes || (block.bytes == rival.bytes && block.offset < rival.offset)) {
          best = id;
        }
      }
      if (best != kNone) return best;
    }
    return kNone;
  }

  void link(uint32_t id) {
    const int bin = bin_of(blocks_[id].bytes);
    blocks_[id].is_free = true;
    blocks_[id].previous = kNone;
    blocks_[id].next = heads_[bin];
    blocks_[heads_[bin]].previous = id;
    heads_[bin] = id;
    filled_[bin / 64] |= uint64_t{1} << (bin % 64);
  }

  void unlink(uint32_t id) {
    Block& block = blocks_[id];
    block.is_free = false;
    blocks_[block.next].previous = block.previous;
    if (block.previous != kNone) {
      blocks_[block.previous].next = block.next;
    } else if (const int bin = bin_of(block.bytes); (heads_[bin] = block.next) == kNone) {
      filled_[bin / 64] &= ~(uint64_t{1} << (bin % 64));
    }
  }

  // Cuts the block after `bytes`, and returns the upper part.
  uint32_t split(uint32_t id, size_t bytes) {
    const Block whole = blocks_[id];
    const uint32_t upper = new_block({whole.offset + bytes, whole.bytes - bytes, whole.users, id, whole.above});
    blocks_[whole.above].below = blocks_[id].above = upper;
    blocks_[id].bytes = bytes;
    return upper;
  }

  void absorb_above(uint32_t id) {
    Block &block = blocks_[id], &upper = blocks_[block.above];
    spare_.push_back(block.above);
    block.bytes += upper.bytes;
    block.users.add(upper.users);
    block.above = upper.above;
    blocks_[upper.above].below = id;
  }

  uint32_t new_block(const Block& block) {
    if (spare_.empty()) {
      blocks_.push_back(block);
      return static_cast<uint32_t>(blocks_.size() - 1);
    }
    const uint32_t id = spare_.back();
    spare_.pop_back();
    blocks_[id] = block;
    return id;
  }

  std::vector<Block> blocks_;
  std::vector<uint32_t> spare_;
  std::array<uint32_t, kBins> heads_;
  std::array<uint64_t, kBins / 64> filled_{};
  AddressMap taken_;
  uint64_t requests_ = 0;
};

}  // namespace alloclab
