#include "cuda.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace alloclab::cuda {
namespace {

// The runtime and the driver number their errors alike.
constexpr int kOutOfMemory = 2, kNotReady = 600, kNotSupported = 801, kCaptureImplicit = 906;
constexpr unsigned kDisableTiming = 2, kNonBlocking = 1;

// cuda.h's CUmemLocation, CUmemAllocationProp and CUmemAccessDesc, which are the same in CUDA 12 and 13.
struct Location {
  int type = 1;  // a device
  int id = card();
};

struct PageProperties {
  int type = 1;  // pinned
  int shareable_handle_types = 0;
  Location location;
  void* windows_attributes = nullptr;
  uint64_t flags = 0;
};

struct Access {
  Location location;
  int flags = 3;  // read and write
};

enum class Library { kRuntime, kDriver };

// The runtime opens the driver privately, so its names are not global. Unlike the runtime's calls for finding them,
// the driver's soname and these exported names are the same in every release.
void* find(Library library, const char* name) {
  if (library == Library::kRuntime) return dlsym(RTLD_DEFAULT, name);
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver ? dlsym(driver, name) : nullptr;
}

thread_local int chosen = kNoChoice;
PerCard<std::atomic<void*>> contexts{};  // of the adopted cards

std::vector<Stream>& watched() {
  static auto& streams = *new PerCard<std::vector<Stream>>;  // never destroyed: tensors are freed during exit
  return streams[card()];
}

// A tensor can die on a thread that has another card current, or none. This switches contexts and not devices,
// because going back with cudaSetDevice(0) would give every rank a context on the first card.
class OnCard {
 public:
  OnCard() {
    static const auto get = reinterpret_cast<int (*)(void**)>(find(Library::kDriver, "cuCtxGetCurrent"));
    if (context_) get(&before_);
    if (before_ != context_) make_current(context_);
  }
  ~OnCard() {
    if (before_ != context_) make_current(before_);
  }

 private:
  // If it fails, so does the call that follows, and that one says why.
  static void make_current(void* context) {
    static const auto set = reinterpret_cast<int (*)(void*)>(find(Library::kDriver, "cuCtxSetCurrent"));
    set(context);
  }

  void* const context_ = contexts[card()];
  void* before_ = nullptr;
};

// A capture forbids calls that wait or query, unless the thread says that they have nothing to do with it.
class BesideCaptures {
 public:
  BesideCaptures() { exchange_mode(); }
  ~BesideCaptures() { exchange_mode(); }

 private:
  void exchange_mode() {
    if (watched().empty()) return;
    static const auto exchange =
        reinterpret_cast<int (*)(int*)>(find(Library::kRuntime, "cudaThreadExchangeStreamCaptureMode"));
    exchange(&mode_);
  }

  int mode_ = 2;  // relaxed
};

template <Library library, class... Args>
class Call {
 public:
  explicit Call(const char* name) : name_(name), function_(reinterpret_cast<int (*)(Args...)>(find(library, name))) {
    if (!function_) throw std::runtime_error(std::string(name) + " is not loaded: import a CUDA build of torch first");
  }

  // False for the one failure that the caller expects.
  bool operator()(Args... args, int expected = 0) const {
    const OnCard on_card;
    const BesideCaptures beside_captures;
    const int status = function_(args...);
    if (status == 0) return true;
    if constexpr (library == Library::kRuntime) {
      static const auto clear_error = reinterpret_cast<int (*)()>(find(library, "cudaGetLastError"));
      clear_error();  // or PyTorch would blame its next kernel
    }
    if (status == expected) return false;
    throw std::runtime_error(std::string(name_) + " failed with CUDA error " + std::to_string(status));
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

template <class... Args>
using RuntimeCall = Call<Library::kRuntime, Args...>;
template <class... Args>
using DriverCall = Call<Library::kDriver, Args...>;

bool can_reach(int from_card) {
  static const RuntimeCall<int*, int, int> call("cudaDeviceCanAccessPeer");
  int can = 0;
  call(&can, from_card, card());
  return can;
}

}  // namespace

void adopt_current_card() {
  static const RuntimeCall<int*> get_device("cudaGetDevice");
  static const RuntimeCall<int> set_device("cudaSetDevice");
  static const DriverCall<void**> get_context("cuCtxGetCurrent");
  int current = 0;
  void* context = nullptr;
  const Chosen without_a_context(kMostCards - 1);  // so that these calls go to the current card
  get_device(&current);
  set_device(current);  // makes the card's context if there is none, and binds it to this thread
  get_context(&context);
  contexts[current] = context;
  static bool is_first = true;
  if (std::exchange(is_first, false)) first_card = current;
}

int choose(int card) {
  threads_choosing += (card != kNoChoice) - (chosen != kNoChoice);
  return std::exchange(chosen, card);
}

int card() { return threads_choosing && chosen != kNoChoice ? chosen : first_card.load(); }

char* try_malloc(size_t bytes) {
  static const RuntimeCall<char**, size_t> call("cudaMalloc");
  char* pointer = nullptr;
  return call(&pointer, bytes, kOutOfMemory) ? pointer : nullptr;
}

void free(void* pointer) {
  static const RuntimeCall<void*> call("cudaFree");
  call(pointer);
}

Event create_event() {
  static const RuntimeCall<Event*, unsigned> call("cudaEventCreateWithFlags");
  Event event = nullptr;
  call(&event, kDisableTiming);
  return event;
}

void destroy_event(Event event) {
  static const RuntimeCall<Event> call("cudaEventDestroy");
  call(event);
}

void record(Event event, Stream stream) {
  static const RuntimeCall<Event, Stream> call("cudaEventRecord");
  call(event, stream);
}

bool is_done(Event event) {
  static const RuntimeCall<Event> call("cudaEventQuery");
  return call(event, kNotReady);
}

void wait(Stream stream, Event event) {
  static const RuntimeCall<Stream, Event, unsigned> call("cudaStreamWaitEvent");
  call(stream, event, 0);
}

void synchronize_event(Event event) {
  static const RuntimeCall<Event> call("cudaEventSynchronize");
  call(event);
}

void synchronize_device() {
  static const RuntimeCall<> call("cudaDeviceSynchronize");
  call();
}

void synchronize_stream(Stream stream) {
  static const RuntimeCall<Stream> call("cudaStreamSynchronize");
  call(stream);
}

Stream create_stream() {
  static const RuntimeCall<Stream*, unsigned, int> call("cudaStreamCreateWithPriority");
  Stream stream = nullptr;
  call(&stream, kNonBlocking, 0);
  return stream;
}

void write_word(char* address, uint64_t word) {
  static const DriverCall<char*, const void*, size_t> call("cuMemcpyHtoD_v2");
  call(address, &word, sizeof word);
}

uint64_t read_word(char* address) {
  static const DriverCall<void*, char*, size_t> call("cuMemcpyDtoH_v2");
  uint64_t word = 0;
  call(&word, address, sizeof word);
  return word;
}

void watch(Stream stream) { watched().push_back(stream); }
void unwatch(Stream stream) { watched().erase(std::find(watched().begin(), watched().end(), stream)); }

bool captures_on(Stream stream) {
  static const RuntimeCall<Stream, int*> call("cudaStreamIsCapturing");
  int status = 0;
  return !call(stream, &status, kCaptureImplicit) || status != 0;
}

bool is_capturing(Stream stream) {
  return captures_on(stream) || (stream && captures_on(nullptr)) ||
         std::any_of(watched().begin(), watched().end(), captures_on);
}

bool can_map_pages() {
  static const DriverCall<size_t*, const PageProperties*, int> call("cuMemGetAllocationGranularity");
  constexpr int kMinimum = 0;
  const PageProperties properties;
  size_t granule_bytes = 0;
  return call(&granule_bytes, &properties, kMinimum, kNotSupported) && granule_bytes && kPageBytes % granule_bytes == 0;
}

// Drivers do not agree on the error for a range that is too large.
char* try_reserve_addresses(size_t bytes) try {
  static const DriverCall<char**, size_t, size_t, char*, unsigned long long> call("cuMemAddressReserve");
  char* start = nullptr;
  call(&start, bytes, kPageBytes, nullptr, 0);
  return start;
} catch (const std::runtime_error&) {
  return nullptr;
}

void free_addresses(char* start, size_t bytes) {
  static const DriverCall<char*, size_t> call("cuMemAddressFree");
  call(start, bytes);
}

std::optional<PhysicalMemory> try_create(size_t bytes) {
  static const DriverCall<PhysicalMemory*, size_t, const PageProperties*, unsigned long long> call("cuMemCreate");
  const PageProperties properties;
  PhysicalMemory memory = 0;
  if (!call(&memory, bytes, &properties, 0, kOutOfMemory)) return {};
  return memory;
}

void release(PhysicalMemory memory) {
  static const DriverCall<PhysicalMemory> call("cuMemRelease");
  call(memory);
}

bool try_map(char* address, size_t bytes, PhysicalMemory memory) {
  static const DriverCall<char*, size_t, size_t, PhysicalMemory, unsigned long long> call("cuMemMap");
  return call(address, bytes, 0, memory, 0, kOutOfMemory);
}

void unmap(char* address, size_t bytes) {
  static const DriverCall<char*, size_t> call("cuMemUnmap");
  call(address, bytes);
}

bool try_grant_access(char* start, size_t bytes) {
  static const DriverCall<char*, size_t, const Access*, size_t> call("cuMemSetAccess");
  std::vector<Access> grants(1);
  for (int peer = 0; peer < kMostCards; ++peer) {
    if (peer != card() && contexts[peer] && can_reach(peer)) grants.emplace_back().location.id = peer;
  }
  return call(start, bytes, grants.data(), grants.size(), kOutOfMemory);
}

}  // namespace alloclab::cuda
