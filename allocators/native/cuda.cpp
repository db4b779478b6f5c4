#include "cuda.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace alloclab::cuda {
namespace {

constexpr int kOutOfMemory = 2, kNotReady = 600;
constexpr unsigned kDisableTiming = 2;

template <class... Args>
class Call {
 public:
  explicit Call(const char* name) : name_(name), function_(reinterpret_cast<int (*)(Args...)>(dlsym(RTLD_DEFAULT, name))) {
    if (!function_) throw std::runtime_error(std::string(name) + " is not loaded: import a CUDA build of torch first");
  }

  // False for the one failure that the caller expects.
  bool operator()(Args... args, int expected = 0) const {
    const int status = function_(args...);
    if (status == 0) return true;
    static const auto clear_error = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "cudaGetLastError"));
    clear_error();  // or PyTorch would blame its next kernel
    if (status == expected) return false;
    throw std::runtime_error(std::string(name_) + " failed with CUDA error " + std::to_string(status));
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

}  // namespace

char* try_malloc(size_t bytes) {
  static const Call<char**, size_t> call("cudaMalloc");
  char* pointer = nullptr;
  return call(&pointer, bytes, kOutOfMemory) ? pointer : nullptr;
}

void free(void* pointer) {
  static const Call<void*> call("cudaFree");
  call(pointer);
}

Event create_event() {
  static const Call<Event*, unsigned> call("cudaEventCreateWithFlags");
  Event event = nullptr;
  call(&event, kDisableTiming);
  return event;
}

void destroy_event(Event event) {
  static const Call<Event> call("cudaEventDestroy");
  call(event);
}

void record(Event event, Stream stream) {
  static const Call<Event, Stream> call("cudaEventRecord");
  call(event, stream);
}

bool is_done(Event event) {
  static const Call<Event> call("cudaEventQuery");
  return call(event, kNotReady);
}

void wait(Stream stream, Event event) {
  static const Call<Stream, Event, unsigned> call("cudaStreamWaitEvent");
  call(stream, event, 0);
}

void synchronize_event(Event event) {
  static const Call<Event> call("cudaEventSynchronize");
  call(event);
}

void synchronize_device() {
  static const Call<> call("cudaDeviceSynchronize");
  call();
}

}  // namespace alloclab::cuda
