// For standing in front of libc's functions. Calls that only read are not trapped, and are redirected this way.
#pragma once

#include <dlfcn.h>

#include "layer.hpp"

// Defines the symbol `name` apart from libc's declaration of it, which differs between releases.
#define WRAP(result, name, parameters)                                                      \
  extern "C" __attribute__((visibility("default"))) result wrapped_##name parameters asm(#name); \
  result wrapped_##name parameters

// The function that the wrapper of `name` stands in front of.
#define NEXT(name)                                          \
  ([] {                                                     \
    static void* next = nullptr;                            \
    if (!next) next = dlsym(RTLD_NEXT, #name);              \
    return reinterpret_cast<decltype(&wrapped_##name)>(next); \
  }())

namespace rehearsal {

// The path to hand to the kernel for one that the job wants to read. The job's own, where the layer plays no part.
class Redirect {
 public:
  Redirect(int folder, const char* given, bool follow = true)
      : node(folder, guards_files() ? given : nullptr, follow), path(given) {
    note_read(folder, given);
    if (!node.diverted) return;
    error = node.error ? node.error : node.exists() ? 0 : -ENOENT;
    path = error ? "" : node.stored();
  }

  // Calls `read` with the path, or fails as libc would.
  template <class Result, class Read>
  Result then(Result failure, Read read) const {
    if (!error) return read(path);
    errno = static_cast<int>(-error);
    return failure;
  }

  const Node node;
  const char* path;
  long error = 0;
};

inline long as_libc(long result) {
  if (result >= 0) return result;
  errno = static_cast<int>(-result);
  return -1;
}

// `start` is a variable's name with its "=".
inline const char* find_variable(char* const* environment, std::string_view start) {
  for (; environment && *environment; ++environment) {
    if (starts_with(*environment, start)) return *environment + start.size();
  }
  return nullptr;
}

// Notes this library's path, for children that are given an environment without it.
void remember_library();

}  // namespace rehearsal
