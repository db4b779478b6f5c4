// PyTorch's out-of-memory error.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

namespace alloclab {

bool is_torch_oom(const std::exception& error);
[[noreturn]] void throw_torch_oom(const std::string& message);

// PyTorch's own message knows only the memory of its pools. This keeps what it says of the request and of the card.
std::string oom_text(const std::string& torchs_text, int64_t live_bytes, int64_t idle_in_pools_bytes,
                     int64_t reserved_bytes, const std::string& allocator);

struct SourceLocation {  // c10's
  const char *function, *file;
  uint32_t line;
};

// Calls a constructor of c10::Error that takes the std::string of before C++11, as torch's wheels did up to 2.6.
void construct_with_old_string(void* constructor, void* error, SourceLocation where, const char* message);

}  // namespace alloclab
