// Finds a heap's free blocks by size. They are kept in bins, but for the few that changed last: a job cuts and merges
// the same few again and again, and looking at each of those costs less than moving them from bin to bin.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "block.hpp"

namespace alloclab {

class FreeBlocks {
 public:
  // The smallest block that holds the request; among equals, the lowest. Null if there is none.
  Block* best_fit(size_t bytes) const {
    Block* const recent = best_in(heads_[kRecent], bytes, nullptr);
    return bytes > binned_bytes_limit_ ? recent : best_binned(bytes, recent);
  }

  void add(Block* block) {
    if (recent_count_ == kMostRecent) sort_recent();
    ++recent_count_;
    push(kRecent, block);
  }

  void remove(Block* block) {
    *block->link = block->next;
    if (block->next) block->next->link = block->link;
    block->link = nullptr;
    if (block->bin == kRecent) {
      --recent_count_;
    } else if (!heads_[block->bin]) {
      mark_empty(block->bin);
    }
  }

  void resized(Block* block) {
    if (block->bin == kRecent) return;
    remove(block);
    add(block);
  }

  // The first block of about `least_bytes` or more that passes the test. Null if there is none.
  template <class Test>
  Block* first_from(size_t least_bytes, const Test& passes) const {
    for (size_t bin = kRecent; bin < kBins; bin = first_filled_bin(bin == kRecent ? bin_of(least_bytes) : bin + 1)) {
      for (Block* block = heads_[bin]; block; block = block->next) {
        if (passes(*block)) return block;
      }
    }
    return nullptr;
  }

 private:
  static constexpr size_t kBinBits = 4, kBins = 48 << kBinBits;  // 16 bins to each power of two
  static constexpr size_t kRecent = 0;                           // no size belongs in this bin
  static constexpr size_t kMostRecent = 4;

  // The size's exponent as a double, then the top bits of its fraction. Counting leading zeros is slower on AMD.
  static size_t bin_of(size_t bytes) {
    constexpr size_t kFractionBits = 52, kExponentBias = 1023;
    const double size = static_cast<double>(static_cast<int64_t>(bytes));
    uint64_t bits;
    std::memcpy(&bits, &size, sizeof bits);
    return (bits >> (kFractionBits - kBinBits)) - (kExponentBias << kBinBits);
  }

  static Block* best_in(Block* list, size_t bytes, Block* best) {
    for (Block* block = list; block; block = block->next) {
      if (block->bytes < bytes) continue;
      if (!best || block->bytes < best->bytes || (block->bytes == best->bytes && block->offset < best->offset)) {
        best = block;
      }
    }
    return best;
  }

  Block* best_binned(size_t bytes, Block* rival) const {
    const size_t own_bin = bin_of(bytes);
    size_t bin = first_filled_bin(own_bin);
    if (bin == own_bin) {  // the only one that can have blocks that are too small
      rival = best_in(heads_[bin], bytes, rival);
      if (rival && bin_of(rival->bytes) == bin) return rival;
      bin = first_filled_bin(bin + 1);
    }
    return bin == kBins ? rival : best_in(heads_[bin], bytes, rival);
  }

  size_t first_filled_bin(size_t from) const {
    const size_t word = from / 64;
    if (const uint64_t bits = filled_[word] >> from % 64) return from + __builtin_ctzll(bits);
    const uint64_t words = filled_words_ >> (word + 1) << (word + 1);
    return words ? __builtin_ctzll(words) * 64 + __builtin_ctzll(filled_[__builtin_ctzll(words)]) : kBins;
  }

  void push(size_t bin, Block* block) {
    block->bin = bin;
    block->link = &heads_[bin];
    block->next = std::exchange(heads_[bin], block);
    if (block->next) block->next->link = &block->next;
  }

  __attribute__((noinline)) void sort_recent() {
    recent_count_ = 0;
    for (Block* block = std::exchange(heads_[kRecent], nullptr); block;) {
      const size_t bin = bin_of(block->bytes);
      binned_bytes_limit_ = std::max(binned_bytes_limit_, block->bytes);
      filled_[bin / 64] |= uint64_t{1} << bin % 64;
      filled_words_ |= uint64_t{1} << bin / 64;
      push(bin, std::exchange(block, block->next));
    }
  }

  void mark_empty(size_t bin) {
    if (!(filled_[bin / 64] ^= uint64_t{1} << bin % 64)) filled_words_ ^= uint64_t{1} << bin / 64;
    if (!filled_words_) binned_bytes_limit_ = 0;
  }

  size_t recent_count_ = 0;
  uint64_t binned_bytes_limit_ = 0;  // no block in a bin is larger
  std::array<Block*, kBins> heads_{};
  std::array<uint64_t, kBins / 64 + 1> filled_{};  // a bit for each bin that has a block
  uint64_t filled_words_ = 0;
};

}  // namespace alloclab
