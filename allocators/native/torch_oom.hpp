// Throws PyTorch's own out-of-memory error, or std::runtime_error in a process without PyTorch.
#pragma once

#include <cstdint>
#include <string>

namespace alloclab {

[[noreturn]] void throw_torch_oom(const std::string& message);

struct SourceLocation {  // c10's
  const char *function, *file;
  uint32_t line;
};

// Calls a constructor of c10::Error that takes the std::string of before C++11, as torch's wheels did up to 2.6.
void construct_with_old_string(void* constructor, void* error, SourceLocation where, const char* message);

}  // namespace alloclab
