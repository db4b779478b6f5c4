// Sits above any backend. It holds the lock, the cap, the statistics and the trace, honours record_stream, and lends
// segments to PyTorch's private pools.
#include "wrapper.hpp"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "problem.hpp"
#include "spin_lock.hpp"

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
  uint32_t pool_site = 0;
  std::unordered_map<int, std::deque<trace_event>> events;  // by card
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
    events[cuda::card()].push_back({reinterpret_cast<uintptr_t>(pointer), bytes, site, index, kind});
  }
};

Recording& recording = *new Recording;

// In a trace, the blocks of private pools are on streams of their own.
Stream stream_in_pool(Stream stream) { return reinterpret_cast<Stream>(~reinterpret_cast<uintptr_t>(stream)); }

struct Wrapper {
  allocate_fn allocate = nullptr;
  deallocate_fn deallocate = nullptr;
  measure_fn largest_free = nullptr;
  size_t cap_bytes = 0;
  int card = 0;
  void (*give_back)() = nullptr;
  void (*limit)(size_t) = nullptr;
  wrapper_stats stats{};
  size_t taken_bytes = 0;  // that count against the cap: the backend's blocks, and the foreign segments
  size_t backend_bytes = 0, foreign_bytes = 0, pool_bytes = 0, recent_peak_reserved_bytes = 0;
  int open_pools = 0;
  std::unordered_map<void*, size_t> lent{};
  std::unordered_map<void*, std::vector<Stream>> other_streams{};
  std::vector<Deferred> deferred{};
  std::vector<Deferred> freed_meanwhile{};  // in the middle of a backend's call, or of a capture

  void release(void* pointer, size_t bytes, Stream stream) {
    deallocate(pointer, bytes, card, stream);
    taken_bytes -= bytes;
    stats.live_bytes -= bytes;
    recording.add(TRACE_FREE, pointer, bytes, stream);
  }

  void count_live(size_t bytes) {
    ++stats.allocations;
    stats.peak_live_bytes = std::max(stats.peak_live_bytes, stats.live_bytes += bytes);
  }

  void count_reserved() {
    stats.reserved_bytes = backend_bytes + foreign_bytes;
    stats.peak_reserved_bytes = std::max(stats.peak_reserved_bytes, stats.reserved_bytes);
    recent_peak_reserved_bytes = std::max<size_t>(recent_peak_reserved_bytes, stats.reserved_bytes);
  }

  void limit_backend() const {
    if (limit) limit(cap_bytes - std::min(cap_bytes, foreign_bytes));
  }

  // Of a pool with an allocator of its own. A release is counted as a negative number of bytes.
  void count_foreign(int64_t bytes) {
    taken_bytes += bytes;
    stats.peak_foreign_bytes = std::max<uint64_t>(stats.peak_foreign_bytes, foreign_bytes += bytes);
    limit_backend();
    count_reserved();
  }

  __attribute__((noinline, cold)) void release_deferred(bool wait) {
    if (open_pools && cuda::is_capturing(nullptr)) return;  // a block's own stream may be the one that is captured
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

  // An event that is recorded in a capture belongs to the graph, and nothing outside it may wait for that event.
  __attribute__((noinline, cold)) bool must_outlast_capture(void* pointer, Stream stream) const {
    return other_streams.count(pointer) ? cuda::is_capturing(stream) : cuda::captures_on(stream);
  }

  void give_up(void* pointer, size_t bytes, Stream stream) {
    if (open_pools && must_outlast_capture(pointer, stream)) return hold(pointer, bytes, stream);
    if (other_streams.empty() || !defer(pointer, bytes, stream)) release(pointer, bytes, stream);
  }

  __attribute__((noinline, cold)) void hold(void* pointer, size_t bytes, Stream stream) {
    freed_meanwhile.push_back({pointer, bytes, stream, {}});
  }

  __attribute__((noinline, cold)) void catch_up() {
    for (const Deferred& block : std::exchange(freed_meanwhile, {})) give_up(block.pointer, block.bytes, block.stream);
  }

  __attribute__((always_inline)) void* ask_backend(size_t bytes, Stream stream) {
    if (bytes > cap_bytes || taken_bytes > cap_bytes - bytes) return nullptr;
    try {
      return allocate(bytes, card, stream);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }

  __attribute__((always_inline)) void* obtain(size_t bytes, Stream stream) {
    if (!freed_meanwhile.empty()) catch_up();
    if (!deferred.empty()) release_deferred(false);
    void* pointer = ask_backend(bytes, stream);
    if (!pointer && !deferred.empty() && !cuda::is_capturing(stream)) {
      release_deferred(true);
      pointer = ask_backend(bytes, stream);
    }
    if (pointer) taken_bytes += bytes;
    return pointer;
  }

  __attribute__((noinline, cold)) static void refuse() {
    throw std::runtime_error("alloclab's allocator has not been started on cuda:" + std::to_string(cuda::card()));
  }

  __attribute__((always_inline)) void* take(size_t bytes, Stream stream, uint32_t site) {
    if (!allocate) refuse();
    void* const pointer = obtain(bytes, stream);
    if (!pointer) return nullptr;
    recording.add(TRACE_ALLOC, pointer, bytes, stream, site);
    count_live(bytes);
    return pointer;
  }
};

PerCard<std::atomic<void (*)()>> tell_reserved{}, tell_after_request{};
SpinLock mutex;

// A backend can come back here on the same thread: to say what it has reserved, or if it is written in Python, through
// a signal's handler or the cycle collector.
struct Lock : SpinLock::Guard {
  Lock() : Guard(mutex) {}
};

PerCard<Wrapper>& wrappers = *new PerCard<Wrapper>;  // never destroyed: tensors are freed during exit
Wrapper& self() { return wrappers[cuda::card()]; }

void report(const std::exception& error) { std::fprintf(stderr, "alloclab: %s\n", error.what()); }

__attribute__((always_inline)) inline void* serve(size_t bytes, int device, Stream stream, uint32_t site) {
  const cuda::Chosen chosen(device);
  void* pointer;
  {
    Lock lock;
    pointer = wrappers.at(device).take(bytes, stream, site);
  }
  if (const auto tell = tell_after_request[device].load()) tell();  // runs Python, so the lock must not be held
  return pointer;
}

Stream lending_stream() {
  static PerCard<Stream> streams{};
  Stream& stream = streams[cuda::card()];
  return stream ? stream : stream = cuda::create_stream();
}

}  // namespace

namespace alloclab::wrapper {

uint32_t site_of(size_t bytes) { return recording.site_of(bytes); }

void* take(size_t bytes, int device, Stream stream, uint32_t site) { return serve(bytes, device, stream, site); }

void note_oom(size_t bytes, Stream stream, uint32_t site, bool in_pool) {
  const uint64_t reserved_bytes = reserved().bytes;
  Lock lock;
  self().stats.oom_reserved_bytes = reserved_bytes;
  recording.add(TRACE_OOM, nullptr, bytes, in_pool ? stream_in_pool(stream) : stream, site);
  ++self().stats.ooms;
  self().stats.oom_requested_bytes = bytes;
  self().stats.oom_live_bytes = self().stats.live_bytes;
  self().stats.oom_largest_free_bytes = self().largest_free ? self().largest_free() : 0;
}

void note_refused_share() {
  Lock lock;
  ++self().stats.refused_shares;
}

void forget_requests() {
  Lock lock;
  self().stats.allocations = 0;
  recording.events.erase(cuda::card());
}

size_t largest_request() {
  Lock lock;
  const size_t within_cap = self().cap_bytes - std::min(self().cap_bytes, self().taken_bytes);
  return self().largest_free ? std::min(within_cap, self().largest_free()) : within_cap;
}

bool is_open() {
  Lock lock;
  return self().allocate != nullptr;
}

void pool_opens(Stream current) {
  Lock lock;
  lending_stream();  // so that it is not made during a capture
  cuda::watch(current);
  ++self().open_pools;
}

void pool_closes(Stream current) {
  Lock lock;
  cuda::unwatch(current);
  --self().open_pools;
  self().catch_up();
}

// Any stream may use a segment at once, and a graph may be replayed on any. So the backend orders the memory's last
// users before a stream of our own, which no capture touches, and the host waits for that.
void* lend(size_t bytes) {
  Lock lock;
  void* const segment = self().obtain(bytes, lending_stream());
  if (!segment) return nullptr;
  self().lent.emplace(segment, bytes);
  cuda::synchronize_stream(lending_stream());
  return segment;
}

bool take_back(void* segment) {
  Lock lock;
  const auto has_lent = [&](const Wrapper& each) { return each.lent.count(segment); };
  const auto lender = std::find_if(wrappers.begin(), wrappers.end(), has_lent);
  if (lender == wrappers.end()) return false;
  const cuda::Chosen chosen(lender->card);
  const auto found = lender->lent.find(segment);
  // As cudaFree does. PyTorch frees a segment during a capture only if the graph has not used it.
  if (!cuda::is_capturing(nullptr)) cuda::synchronize_device();
  self().deallocate(segment, found->second, self().card, lending_stream());
  self().taken_bytes -= found->second;
  self().lent.erase(found);
  return true;
}

// PyTorch tells of a segment after it has taken it, and before it frees it.
void note_in_pool(uint16_t kind, void* pointer, size_t bytes, Stream stream, uint32_t site) {
  Lock lock;
  if (!self().allocate) return;
  recording.add(kind, pointer, bytes, stream_in_pool(stream), kind == TRACE_RESERVE ? recording.pool_site : site);
  if (kind == TRACE_ALLOC) return self().count_live(bytes);
  if (kind == TRACE_FREE) {
    self().stats.live_bytes -= bytes;
    return;
  }
  const int64_t change = kind == TRACE_RESERVE ? bytes : -bytes;
  self().pool_bytes += change;
  if (!self().lent.count(pointer)) self().count_foreign(change);
}

bool is_past_cap() {
  Lock lock;
  return self().foreign_bytes && self().taken_bytes > self().cap_bytes;
}

Reserved reserved() {
  if (const auto tell = tell_reserved[cuda::card()].load()) tell();
  Lock lock;
  return {self().stats.reserved_bytes, self().recent_peak_reserved_bytes, self().pool_bytes};
}

void reset_reserved_peak() {
  Lock lock;
  self().recent_peak_reserved_bytes = self().stats.reserved_bytes;
}

}  // namespace alloclab::wrapper

const char* wrapper_use_current_card() {
  Lock lock;
  return problem_in(cuda::adopt_current_card);
}

int wrapper_choose_card(int card) { return cuda::choose(card); }

void wrapper_open(allocate_fn allocate, deallocate_fn deallocate, measure_fn largest_free, size_t cap_bytes) {
  Lock lock;
  self() = {allocate, deallocate, largest_free, cap_bytes, cuda::card()};
}

void wrapper_can_shrink(void (*give_back)(), void (*limit)(size_t)) {
  Lock lock;
  self().give_back = give_back;
  self().limit = limit;
}

const char* wrapper_call_backend(void (*call)()) {
  Lock lock;
  return problem_in(call);
}

void wrapper_close() {
  wrapper_ask_for_reserved(nullptr, false);
  Lock lock;
  self().catch_up();
  self().release_deferred(true);
  self() = {};
}

void* wrapper_try_allocate(size_t bytes, int device, void* stream) try {
  if (!bytes) return nullptr;
  const cuda::Chosen chosen(device);
  const uint32_t site = recording.site_of(bytes);
  void* const pointer = serve(bytes, device, stream, site);
  if (!pointer) wrapper::note_oom(bytes, stream, site, false);
  return pointer;
} catch (const std::exception& error) {
  report(error);
  return nullptr;
}

// Called from destructors, where a throw would end the process and hide the error that is unwinding.
void wrapper_deallocate(void* pointer, size_t bytes, int device, void* stream) try {
  const cuda::Chosen chosen(device);
  Lock lock;
  Wrapper& own = wrappers.at(device);
  if (!pointer || !own.deallocate) return;
  lock.is_nested() ? own.hold(pointer, bytes, stream) : own.give_up(pointer, bytes, stream);
} catch (const std::exception& error) {
  report(error);
}

void wrapper_record_stream(void* pointer, void* stream) {
  if (!pointer) return;
  Lock lock;
  std::vector<Stream>& users = self().other_streams[pointer];
  if (std::find(users.begin(), users.end(), stream) == users.end()) users.push_back(stream);
}

void wrapper_empty_cache() try {
  Lock lock;
  if (!self().give_back || cuda::is_capturing(nullptr)) return;
  self().catch_up();
  self().release_deferred(true);
  self().give_back();
} catch (const std::exception& error) {
  report(error);
}

void wrapper_limit(size_t cap_bytes) try {
  Lock lock;
  self().cap_bytes = cap_bytes;
  self().limit_backend();
} catch (const std::exception& error) {
  report(error);
}

void wrapper_note_reserved(size_t bytes) {
  Lock lock;
  self().backend_bytes = bytes;
  self().count_reserved();
}

void wrapper_ask_for_reserved(void (*tell)(), int also_after_each_request) {
  tell_reserved[cuda::card()] = tell;
  tell_after_request[cuda::card()] = also_after_each_request ? tell : nullptr;
}

void wrapper_read_stats(wrapper_stats* out) {
  Lock lock;
  *out = self().stats;
}

void wrapper_reset_peak() {
  Lock lock;
  self().stats.peak_live_bytes = self().stats.live_bytes;
  self().stats.peak_reserved_bytes = self().stats.reserved_bytes;
}

void wrapper_trace(uint32_t (*find_site)(), size_t site_bytes, uint32_t pool_site) {
  Lock lock;
  recording.site_bytes = site_bytes;
  recording.pool_site = pool_site;
  recording.find_site = find_site;
}

size_t wrapper_take_events(trace_event* out, size_t room) {
  Lock lock;
  std::deque<trace_event>& events = recording.events[cuda::card()];
  const size_t count = std::min(room, events.size());
  std::copy_n(events.begin(), count, out);
  events.erase(events.begin(), events.begin() + count);
  return count;
}
