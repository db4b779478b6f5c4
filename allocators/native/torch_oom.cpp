// Programs, and PyTorch's own convolution code, recover from an OOM by catching c10::OutOfMemoryError.
// To throw that type without linking to PyTorch, its constructor and type are looked up by name.
#include "torch_oom.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <typeinfo>

#include "torch_symbols.hpp"

namespace alloclab {
namespace {

constexpr size_t kRoomForError = 1024;  // c10::Error takes under 200 bytes

std::type_info* oom_type() { return static_cast<std::type_info*>(in_c10("_ZTIN3c1016OutOfMemoryErrorE")); }

std::string size_text(int64_t bytes) {
  if (bytes <= 1024) return std::to_string(std::max<int64_t>(bytes, 0)) + " bytes";
  const int unit = bytes <= 1 << 20 ? 1 : bytes <= 1 << 30 ? 2 : 3;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %ciB", bytes / static_cast<double>(1 << 10 * unit), " KMG"[unit]);
  return text;
}

}  // namespace

bool is_torch_oom(const std::exception& error) { return oom_type() && typeid(error) == *oom_type(); }

std::string oom_text(const std::string& torchs_text, int64_t live_bytes, int64_t idle_in_pools_bytes,
                     int64_t reserved_bytes, const std::string& allocator) {
  const std::string opening = "Of the allocated memory ";
  std::string text = torchs_text.substr(0, std::min(torchs_text.find(opening), torchs_text.find('\n')));
  text += opening + size_text(live_bytes + idle_in_pools_bytes) + " is allocated by PyTorch, ";
  if (idle_in_pools_bytes)
    text += "with " + size_text(idle_in_pools_bytes) + " allocated in private pools (e.g., CUDA Graphs), ";
  text += "and " + size_text(reserved_bytes - live_bytes - idle_in_pools_bytes) +
          " is reserved by PyTorch but unallocated. ";
  return text + "The allocator is alloclab's " + allocator + ".";
}

void throw_torch_oom(const std::string& message) {
  const auto construct = reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(
      in_c10("_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
  void* old_constructor = in_c10("_ZN3c105ErrorC2ENS_14SourceLocationESs");
  std::type_info* const type = oom_type();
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
