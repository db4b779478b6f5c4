#pragma once

#include <string>

namespace alloclab {

// Throws what Python sees as torch.OutOfMemoryError, or std::runtime_error in a process without PyTorch.
[[noreturn]] void throw_torch_oom(const std::string& message);

}  // namespace alloclab
