// PyTorch's own allocator as a backend pair, for replay. Its stable C shim needs no linking.
#include <dlfcn.h>

#include "api.h"

namespace {

template <class... Args>
auto in_torch(const char* name) {
  static void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<int (*)(Args...)>(dlsym(library, name));
}

// The shim allocates on the current stream, so a guard is held for as long as requests stay on another one.
void use_stream(void* stream) {
  static const auto create = in_torch<void*, int32_t, void**>("aoti_torch_create_cuda_stream_guard");
  static const auto destroy = in_torch<void*>("aoti_torch_delete_cuda_stream_guard");
  static void *current = nullptr, *guard = nullptr;
  if (stream == current) return;
  if (current) destroy(guard);
  if (stream) create(stream, 0, &guard);
  current = stream;
}

}  // namespace

void* torch_caching_allocate(size_t bytes, int, void* stream) {
  static const auto raw_alloc = in_torch<uint64_t, void**>("aoti_torch_cuda_caching_allocator_raw_alloc");
  use_stream(stream);
  void* pointer = nullptr;
  return raw_alloc(bytes, &pointer) == 0 ? pointer : nullptr;
}

void torch_caching_deallocate(void* pointer, size_t, int, void*) {
  static const auto raw_delete = in_torch<void*>("aoti_torch_cuda_caching_allocator_raw_delete");
  raw_delete(pointer);
}
