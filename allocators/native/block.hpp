// A stretch of a heap. It carries the links of the index that it is in, so that serving a request allocates nothing.
#pragma once

#include <cstdint>

#include "stream_order.hpp"

namespace alloclab {

struct Block {
  uint64_t offset = 0, bytes = 0;
  Block *below = nullptr, *above = nullptr;  // neighbours by address
  Block* next = nullptr;                     // in its bin or bucket, or among the spare blocks
  Block** link = nullptr;                    // what points to it in its bin; null unless it is free
  union {
    uint64_t born = 0;  // of a taken block: the request that took it
    uint64_t bin;       // of a free one
  };
  Users users{};  // of a free block: whoever last used its memory

  uint64_t end() const { return offset + bytes; }
  bool is_free() const { return link != nullptr; }
};

}  // namespace alloclab
