// The one file in which std::string has the layout of before C++11.
#undef _GLIBCXX_USE_CXX11_ABI
#define _GLIBCXX_USE_CXX11_ABI 0
#include "torch_oom.hpp"

void alloclab::construct_with_old_string(void* constructor, void* error, SourceLocation where, const char* message) {
  reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(constructor)(error, where, message);
}
