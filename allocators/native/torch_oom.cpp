// Programs, and PyTorch's own convolution code, recover from an OOM by catching c10::OutOfMemoryError.
// To throw that type without linking to PyTorch, its constructor and type are looked up by name.
#include "torch_oom.hpp"

#include <cxxabi.h>
#include <dlfcn.h>

#include <stdexcept>
#include <typeinfo>

namespace alloclab {
namespace {

constexpr size_t kRoomForError = 1024;  // c10::Error takes under 200 bytes

// This searches libc10.so too. Which of the two has the type differs between releases.
void* in_c10(const char* symbol) {
  static void* c10 = dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  return c10 ? dlsym(c10, symbol) : nullptr;
}

}  // namespace

void throw_torch_oom(const std::string& message) {
  const auto construct = reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(
      in_c10("_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
  void* old_constructor = in_c10("_ZN3c105ErrorC2ENS_14SourceLocationESs");
  auto* type = static_cast<std::type_info*>(in_c10("_ZTIN3c1016OutOfMemoryErrorE"));
  if (!(construct || old_constructor) || !type) throw std::runtime_error(message);
  // The subclass adds no members and overrides nothing, so its base's constructor makes a whole one.
  void* error = __cxxabiv1::__cxa_allocate_exception(kRoomForError);
  const SourceLocation here{__func__, "alloclab", __LINE__};
  if (construct) {
    construct(error, here, message);
  } else {
    construct_with_old_string(old_constructor, error, here, message.c_str());
  }
  __cxxabiv1::__cxa_throw(error, type, [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

}  // namespace alloclab
