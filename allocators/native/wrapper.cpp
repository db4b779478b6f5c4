// Sits between PyTorch and any backend. It holds the lock, the cap, the statistics and the trace, honours
// record_stream, and turns every way of being full into one OOM.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "api.h"
#include "cuda.hpp"
#include "spin_lock.hpp"
#include "torch_oom.hpp"

using namespace alloclab;

namespace {

// Freed by the program, but still in use on streams named by record_stream.
struct Deferred {
  void* pointer;
  size_t bytes;
  Stream stream;
  std::vector<Event> events;
};

struct Recording {
  std::atomic<uint32_t (*)()> find_site{nullptr};
  size_t site_bytes = 0;
  std::deque<trace_event> events;
  std::unordered_map<Stream, uint16_t> streams{{nullptr, 0}};

  // Runs Python, so the lock must not be held.
  uint32_t site_of(size_t bytes) const {
    const auto find = find_site.load(std::memory_order_acquire);
    return find && bytes >= site_bytes ? find() : 0;
  }

  void add(uint16_t kind, void* pointer, size_t bytes, Stream stream, uint32_t site = 0) {
    if (find_site.load(std::memory_order_relaxed)) append(kind, pointer, bytes, stream, site);
  }

  __attribute__((noinline, cold)) void append(uint16_t kind, void* pointer, size_t bytes, Stream stream, uint32_t site) {
    const uint16_t index = streams.try_emplace(stream, static_cast<uint16_t>(streams.size())).first->second;
    events.push_back({reinterpret_cast<uintptr_t>(pointer), bytes, site, index, kind});
  }
};

Recording& recording = *new Recording;

struct Wrapper {
  allocate_fn allocate = nullptr;
  deallocate_fn deallocate = nullptr;
  measure_fn largest_free = nullptr;
  size_t cap_bytes = 0;
  int card = 0;
  void (*give_back)() = nullptr;
  wrapper_stats stats{};
  std::unordered_map<void*, std::vector<Stream>> other_streams{};
  std::vector<Deferred> deferred{};
  std::vector<Deferred> freed_meanwhile{};  // while the backend was in the middle of a call

  void release(void* pointer, size_t bytes, Stream stream) {
    deallocate(pointer, bytes, card, stream);
    stats.live_bytes -= bytes;
    recording.add(TRACE_FREE, pointer, bytes, stream);
  }

  __attribute__((noinline, cold)) void release_deferred(bool wait) {
    const auto released = [&](const Deferred& block) {
      if (wait) std::for_each(block.events.begin(), block.events.end(), cuda::synchronize_event);
      if (!std::all_of(block.events.begin(), block.events.end(), cuda::is_done)) return false;
      std::for_each(block.events.begin(), block.events.end(), cuda::destroy_event);
      release(block.pointer, block.bytes, block.stream);
      return true;
    };
    deferred.erase(std::remove_if(deferred.begin(), deferred.end(), released), deferred.end());
  }

  __attribute__((noinline, cold)) bool defer(void* pointer, size_t bytes, Stream stream) {
    auto users = other_streams.extract(pointer);
    if (!users) return false;
    Deferred block{pointer, bytes, stream, {}};
    for (Stream user : users.mapped()) {
      if (user != stream) cuda::record(block.events.emplace_back(cuda::create_event()), user);
    }
    if (block.events.empty()) return false;
    deferred.push_back(std::move(block));
    return true;
  }

  void give_up(void* pointer, size_t bytes, Stream stream) {
    if (other_streams.empty() || !defer(pointer, bytes, stream)) release(pointer, bytes, stream);
  }

  __attribute__((noinline, cold)) void catch_up() {
    while (!freed_meanwhile.empty()) {
      const Deferred block = freed_meanwhile.back();
      freed_meanwhile.pop_back();
      give_up(block.pointer, block.bytes, block.stream);
    }
  }

  void* ask_backend(size_t bytes, Stream stream) {
    if (bytes > cap_bytes - stats.live_bytes) return nullptr;
    try {
      return allocate(bytes, card, stream);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }

  [[noreturn]] __attribute__((noinline, cold)) void refuse_card(int device) {
    ++stats.refused_cards;
    throw std::runtime_error("alloclab's allocators serve one card a process. This one's first tensor was on cuda:" +
                             std::to_string(card) + ", and another is wanted on cuda:" + std::to_string(device));
  }

  __attribute__((always_inline)) void* take(size_t bytes, int device, Stream stream, uint32_t site) {
    if (!allocate) throw std::runtime_error("alloclab's allocator is installed but has not been started");
    if (device != card) refuse_card(device);
    if (!freed_meanwhile.empty()) catch_up();
    if (!deferred.empty()) release_deferred(false);
    void* pointer = ask_backend(bytes, stream);
    if (!pointer && !deferred.empty() && !cuda::is_capturing(stream)) {
      release_deferred(true);
      pointer = ask_backend(bytes, stream);
    }
    recording.add(pointer ? TRACE_ALLOC : TRACE_OOM, pointer, bytes, stream, site);
    if (!pointer) {
      ++stats.ooms;
      stats.oom_requested_bytes = bytes;
      stats.oom_live_bytes = stats.live_bytes;
      stats.oom_largest_free_bytes = largest_free ? largest_free() : 0;
      return nullptr;
    }
    ++stats.allocations;
    stats.peak_live_bytes = std::max(stats.peak_live_bytes, stats.live_bytes += bytes);
    return pointer;
  }
};

std::atomic<void (*)(size_t)> oom_observer{nullptr};
std::atomic<void (*)()> allocation_observer{nullptr};
std::atomic<void (*)(int, char*, size_t)> late_opener{nullptr};
SpinLock mutex;

// A backend written in Python can come back here on the same thread, through a signal's handler or the cycle collector.
struct Lock {
  explicit Lock(SpinLock& mutex) : mutex(mutex), is_nested(mutex.is_mine()) {
    if (!is_nested) mutex.lock();
  }
  ~Lock() {
    if (!is_nested) mutex.unlock();
  }
  Lock(const Lock&) = delete;

  SpinLock& mutex;
  const bool is_nested;
};

Wrapper& wrapper = *new Wrapper;  // never destroyed: tensors are freed during exit

void report(const std::exception& error) { std::fprintf(stderr, "alloclab: %s\n", error.what()); }

// Runs Python, so the lock must not be held.
__attribute__((noinline, cold)) void open_late(void (*open)(int, char*, size_t), int device) {
  char problem[1024] = "";
  open(device, problem, sizeof problem);
  if (problem[0]) throw std::runtime_error(problem);
}

__attribute__((always_inline)) inline void* serve(size_t bytes, int device, Stream stream) {
  if (const auto open = late_opener.load(std::memory_order_acquire)) open_late(open, device);
  const uint32_t site = recording.site_of(bytes);
  void* pointer;
  {
    Lock lock(mutex);
    pointer = wrapper.take(bytes, device, stream, site);
  }
  if (const auto observer = allocation_observer.load()) observer();  // runs Python, so the lock must not be held
  return pointer;
}

}  // namespace

const char* wrapper_use_current_card() try {
  Lock lock(mutex);
  cuda::adopt_current_card();
  return nullptr;
} catch (const std::runtime_error& error) {
  static std::string problem;
  problem = error.what();
  return problem.c_str();
}

void wrapper_open_at_first_request(void (*open)(int, char*, size_t)) { late_opener = open; }

void wrapper_open(allocate_fn allocate, deallocate_fn deallocate, measure_fn largest_free, size_t cap_bytes) {
  Lock lock(mutex);
  wrapper = {allocate, deallocate, largest_free, cap_bytes, cuda::card()};
}

void wrapper_close() {
  allocation_observer = nullptr;
  Lock lock(mutex);
  wrapper.catch_up();
  wrapper.release_deferred(true);
  wrapper = {};
}

void* wrapper_allocate(size_t bytes, int device, void* stream) {
  if (bytes == 0) return nullptr;
  if (void* pointer = serve(bytes, device, stream)) return pointer;
  char message[200];
  {
    Lock lock(mutex);
    constexpr double kMiB = 1 << 20;
    std::snprintf(message, sizeof message,
                  "CUDA out of memory. Tried to allocate %.2f MiB. alloclab's allocator has a cap of %.2f MiB, "
                  "of which %.2f MiB is live.",
                  bytes / kMiB, wrapper.cap_bytes / kMiB, wrapper.stats.live_bytes / kMiB);
  }
  if (const auto observer = oom_observer.load()) observer(bytes);  // runs Python, so the lock must not be held
  throw_torch_oom(message);
}

void* wrapper_try_allocate(size_t bytes, int device, void* stream) try {
  return bytes ? serve(bytes, device, stream) : nullptr;
} catch (const std::exception& error) {
  report(error);
  return nullptr;
}

// Called from destructors, where a throw would end the process and hide the error that is unwinding.
void wrapper_deallocate(void* pointer, size_t bytes, int, void* stream) try {
  Lock lock(mutex);
  if (!pointer || !wrapper.deallocate) return;
  if (lock.is_nested) return wrapper.freed_meanwhile.push_back({pointer, bytes, stream, {}});
  wrapper.give_up(pointer, bytes, stream);
} catch (const std::exception& error) {
  report(error);
}

void wrapper_record_stream(void* pointer, void* stream) {
  if (!pointer) return;
  Lock lock(mutex);
  std::vector<Stream>& users = wrapper.other_streams[pointer];
  if (std::find(users.begin(), users.end(), stream) == users.end()) users.push_back(stream);
}

void wrapper_on_empty_cache(void (*give_back)()) {
  Lock lock(mutex);
  wrapper.give_back = give_back;
}

void wrapper_empty_cache() try {
  Lock lock(mutex);
  if (!wrapper.give_back || cuda::is_capturing(nullptr)) return;
  wrapper.release_deferred(true);
  wrapper.give_back();
} catch (const std::exception& error) {
  report(error);
}

void wrapper_capture_begins() { cuda::capture_begins(); }
void wrapper_capture_ends() { cuda::capture_ends(); }

void wrapper_read_stats(wrapper_stats* out) {
  Lock lock(mutex);
  *out = wrapper.stats;
}

void wrapper_reset_peak() {
  Lock lock(mutex);
  wrapper.stats.peak_live_bytes = wrapper.stats.live_bytes;
}

void wrapper_observe_ooms(void (*observer)(size_t)) { oom_observer = observer; }

void wrapper_observe_allocations(void (*observer)()) { allocation_observer = observer; }

void wrapper_trace(uint32_t (*find_site)(), size_t site_bytes) {
  Lock lock(mutex);
  recording.site_bytes = site_bytes;
  recording.find_site = find_site;
}

size_t wrapper_take_events(trace_event* out, size_t room) {
  Lock lock(mutex);
  const size_t count = std::min(room, recording.events.size());
  std::copy_n(recording.events.begin(), count, out);
  recording.events.erase(recording.events.begin(), recording.events.begin() + count);
  return count;
}
