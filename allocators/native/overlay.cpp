// Puts the wrapper behind PyTorch's own allocator. That object gets a copy of its table of virtual methods, in which
// the ones below are ours. Ordinary tensors then come from the wrapper. Private pools stay PyTorch's, with all that
// graphs and MemPool need of them, but the segments that they would take from cudaMalloc come from the wrapper too.
//
// PyTorch calls us with its own lock held, so no lock of ours may be held when we call it.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

#include "books.hpp"
#include "problem.hpp"
#include "torch_oom.hpp"
#include "torch_symbols.hpp"
#include "wrapper.hpp"

using namespace alloclab;
using c10::Card;
using c10::DataPtr;
using c10::PoolId;

namespace {

constexpr int kOutOfMemory = 2, kUnknownError = 999;  // of the CUDA runtime
constexpr size_t kTableWords = 128, kHeaderWords = 2;

struct OpenPool {
  Card card;
  PoolId id;
  c10::StreamFilter takes;
  Stream current;
};

struct Overlay {
  void*** allocator = nullptr;  // PyTorch's object, which begins with its table
  void* table[kTableWords];
  std::string name;
  bool is_in_fork = false;  // such as a loader's worker, whose collector may free tensors, and which may not call CUDA
  std::atomic<void (*)(int, char*, size_t)> late_opener{nullptr};
  PerCard<std::atomic<bool>> has_opened{};

  c10::Stream (*current_stream)(Card);
  Stream (*handle_of)(const c10::Stream&);
  bool (*is_profiling)();
  void (*tell_profiler)(void*, int64_t, size_t, size_t, c10::Device);
  void (*torchs_deleter)(void*);
  int tracker_slot;
  bool can_empty_one_pool;  // before torch 2.8 emptyCache has no such argument
  size_t late_stats_offset = 0;  // 0 until it has been found
  std::vector<c10::TraceEntry> seen_in_proof;
  bool was_asked_in_proof = false;  // for a segment

  std::mutex pools_mutex;
  std::vector<OpenPool> pools;
  std::atomic<bool> has_pools{false};
};

Overlay& self = *new Overlay;  // never destroyed: tensors are freed during exit

template <auto ours>
decltype(ours) torchs;  // the method that it replaced

// Of a request that this thread has handed to PyTorch.
thread_local struct {
  uint32_t site = 0;
  bool may_borrow = true;
} handed_over;

// Segments.

int lend_segment(void** segment, size_t bytes) try {
  static const auto cuda_malloc = reinterpret_cast<int (*)(void**, size_t)>(dlsym(RTLD_DEFAULT, "cudaMalloc"));
  const cuda::Chosen chosen(self.current_stream(-1).device.card);
  if (!wrapper::is_open()) return self.was_asked_in_proof = true, cuda_malloc(segment, bytes);
  *segment = handed_over.may_borrow ? wrapper::lend(bytes) : nullptr;
  return *segment ? 0 : kOutOfMemory;
} catch (const std::exception& error) {
  std::fprintf(stderr, "alloclab: %s\n", error.what());
  return kUnknownError;
}

int take_segment_back(void* segment) try {
  static const auto cuda_free = reinterpret_cast<int (*)(void*)>(dlsym(RTLD_DEFAULT, "cudaFree"));
  return wrapper::take_back(segment) ? 0 : cuda_free(segment);
} catch (const std::exception& error) {
  std::fprintf(stderr, "alloclab: %s\n", error.what());
  return kUnknownError;
}

// PyTorch tells of all that happens in its pools, also where graph trees restore an earlier state.
void follow_pools(const c10::TraceEntry& entry) {
  if (!self.late_stats_offset) return self.seen_in_proof.push_back(entry);
  const cuda::Chosen chosen(entry.card);
  const auto note = [&](uint16_t kind, uint32_t site) {
    wrapper::note_in_pool(kind, entry.address, entry.bytes, entry.stream, site);
  };
  switch (entry.action) {
    case entry.kAlloc: return books::count_in_pool(entry.bytes, false), note(TRACE_ALLOC, handed_over.site);
    case entry.kFreeRequested: return books::count_in_pool(entry.bytes, true);
    case entry.kFreeCompleted: return note(TRACE_FREE, 0);
    case entry.kSegmentAlloc:
    case entry.kSegmentMap: return note(TRACE_RESERVE, 0);
    case entry.kSegmentFree:
    case entry.kSegmentUnmap: return note(TRACE_RELEASE, 0);
  }
}

// Requests.

void open_late(Card card) {
  const auto open = self.late_opener.load(std::memory_order_acquire);
  if (!open || self.has_opened[card]) return;
  char problem[1024];
  problem[0] = 0;
  open(card, problem, sizeof problem);
  if (problem[0]) throw std::runtime_error(problem);
}

bool goes_to_a_pool(Card card, Stream stream) {
  if (!self.has_pools.load(std::memory_order_acquire)) return false;
  std::lock_guard lock(self.pools_mutex);
  const auto takes = [&](const OpenPool& pool) { return pool.card == card && pool.takes(stream); };
  return std::any_of(self.pools.begin(), self.pools.end(), takes);
}

void tell_profiler(void* pointer, int64_t bytes) {
  if (!self.is_profiling()) return;
  wrapper_stats stats;
  wrapper_read_stats(&stats);
  self.tell_profiler(pointer, bytes, stats.live_bytes, stats.reserved_bytes, {1, static_cast<Card>(cuda::card())});
}

void release(void* pointer) {
  if (self.is_in_fork) return;
  const std::optional<books_entry> block = books::remove(pointer);
  if (!block) return self.torchs_deleter(pointer);
  const cuda::Chosen chosen(block->card);
  wrapper_deallocate(pointer, block->bytes, block->card, reinterpret_cast<Stream>(block->stream));
  tell_profiler(pointer, -block->bytes);
}

void empty_cache(void* allocator, PoolId pool) {
  torchs<empty_cache>(allocator, pool);
  if (self.can_empty_one_pool && pool != PoolId{}) return;
  for (int card = 0; card < kMostCards; ++card) {
    const cuda::Chosen chosen(card);
    wrapper_empty_cache();
  }
}

[[noreturn]] void throw_with_our_figures(const std::string& torchs_text) {
  const books::Counts counts = books::counts();
  const wrapper::Reserved reserved = wrapper::reserved();
  const int64_t idle_in_pools = reserved.of_pools_bytes - counts.in_pools_bytes;
  throw_torch_oom(oom_text(torchs_text, counts.bytes[c10::kAll].current, idle_in_pools, reserved.bytes, self.name));
}

void* raw_alloc_with_stream(void* allocator, size_t bytes, Stream stream);

// A pool's request, or one that the wrapper has failed. PyTorch then fails it too, unless a pool lends its blocks for
// that case, and so counts it, records it and calls the observers.
void* hand_over(void* allocator, size_t bytes, Stream stream, uint32_t site, bool in_pool) {
  struct Handing {
    ~Handing() { handed_over = {}; }
  };
  const auto ask_torch = [&] {
    const Handing until_it_returns;
    handed_over = {site, in_pool};
    return torchs<raw_alloc_with_stream>(allocator, bytes, stream);
  };
  try {
    void* const pointer = ask_torch();
    if (!wrapper::is_past_cap()) return pointer;
    self.torchs_deleter(pointer);
  } catch (const std::exception& error) {
    if (!is_torch_oom(error)) throw;
    wrapper::note_oom(bytes, stream, site, in_pool);
    throw_with_our_figures(error.what());
  }
  wrapper::note_oom(bytes, stream, site, in_pool);
  throw_with_our_figures("CUDA out of memory. A pool with an allocator of its own has passed the cap. ");
}

void* serve(void* allocator, size_t bytes, Card card, Stream stream) {
  if (!bytes) return nullptr;
  open_late(card);
  const cuda::Chosen chosen(card);
  const uint32_t site = wrapper::site_of(bytes);
  if (goes_to_a_pool(card, stream)) return hand_over(allocator, bytes, stream, site, true);
  const uint32_t site_in_history = books::site();
  void* pointer = wrapper::take(bytes, card, stream, site);
  if (!pointer && !self.has_pools && wrapper::reserved().of_pools_bytes) {
    torchs<empty_cache>(allocator, {});  // the pools of graphs that are gone keep their segments until now
    pointer = wrapper::take(bytes, card, stream, site);
  }
  if (!pointer) return hand_over(allocator, bytes, stream, site, false);
  books::add(pointer, bytes, stream, site_in_history);
  tell_profiler(pointer, bytes);
  return pointer;
}

DataPtr allocate(void* allocator, size_t bytes) {
  const c10::Stream stream = self.current_stream(-1);
  void* const pointer = serve(allocator, bytes, stream.device.card, self.handle_of(stream));
  return {pointer, release, pointer, stream.device};
}

void* raw_alloc_with_stream(void* allocator, size_t bytes, Stream stream) {
  return serve(allocator, bytes, self.current_stream(-1).device.card, stream);
}

void* raw_alloc(void* allocator, size_t bytes) { return allocate(allocator, bytes).data; }
void raw_delete(void*, void* pointer) { release(pointer); }
decltype(&release) raw_deleter(void*) { return release; }

// Every tensor has our deleter, since graph trees expect one. PyTorch knows its own blocks by its own.
void record_stream(void* allocator, const DataPtr& used, c10::Stream stream) {
  if (used.deleter != release) return torchs<record_stream>(allocator, used, stream);
  const cuda::Chosen chosen(used.device.card);
  if (books::has(used.data)) return wrapper_record_stream(used.data, self.handle_of(stream));
  torchs<record_stream>(allocator, {used.data, self.torchs_deleter, used.context, used.device}, stream);
}

// Pools.

void begin_pool(void* allocator, Card card, PoolId id, c10::StreamFilter takes) {
  open_late(card);
  const cuda::Chosen chosen(card);
  const Stream current = self.handle_of(self.current_stream(card));
  torchs<begin_pool>(allocator, card, id, takes);
  wrapper::pool_opens(current);
  std::lock_guard lock(self.pools_mutex);
  self.pools.push_back({card, id, std::move(takes), current});
  self.has_pools = true;
}

void end_pool(void* allocator, Card card, PoolId id) {
  torchs<end_pool>(allocator, card, id);
  std::unique_lock lock(self.pools_mutex);
  const auto is_it = [&](const OpenPool& each) { return each.card == card && each.id == id; };
  const auto pool = std::find_if(self.pools.begin(), self.pools.end(), is_it);
  if (pool == self.pools.end()) return;
  const Stream current = pool->current;
  self.pools.erase(pool);
  self.has_pools = !self.pools.empty();
  lock.unlock();
  const cuda::Chosen chosen(card);
  wrapper::pool_closes(current);
}

c10::CheckpointDelta restore_pool(void* allocator, Card card, std::shared_ptr<void> state) {
  c10::CheckpointDelta delta = torchs<restore_pool>(allocator, card, std::move(state));
  for (DataPtr& each : delta.allocated) each.deleter = release;
  return delta;
}

// Statistics.

// It is built in the caller's own place, which may be smaller than this. So nothing may copy or clear one.
struct DeviceStats {
  DeviceStats(void* allocator, Card card);
  DeviceStats(const DeviceStats&) = delete;
  ~DeviceStats() {}

  c10::EarlyStats early;
  int64_t rest[128];
};

DeviceStats device_stats(void* allocator, Card card) { return DeviceStats(allocator, card); }

DeviceStats::DeviceStats(void* allocator, Card card) {
  new (this) DeviceStats(torchs<device_stats>(allocator, card));
  if (!self.late_stats_offset) return;
  const cuda::Chosen chosen(card);
  auto& late = *reinterpret_cast<c10::LateStats*>(reinterpret_cast<char*>(this) + self.late_stats_offset);
  const books::Counts counts = books::counts();
  early.allocation = early.active = counts.blocks;
  early.allocated_bytes = late.active_bytes = late.requested_bytes = counts.bytes;
  const wrapper::Reserved reserved = wrapper::reserved();
  const auto bytes = static_cast<int64_t>(reserved.bytes), peak_bytes = static_cast<int64_t>(reserved.peak_bytes);
  early.reserved_bytes = {};
  early.reserved_bytes[c10::kAll] = early.reserved_bytes[c10::kLarge] = {bytes, peak_bytes, bytes, 0};
}

void reset_peaks(void* allocator, Card card) {
  torchs<reset_peaks>(allocator, card);
  const cuda::Chosen chosen(card);
  books::reset_peaks();
  wrapper::reset_reserved_peak();
}

void reset_totals(void* allocator, Card card) {
  torchs<reset_totals>(allocator, card);
  const cuda::Chosen chosen(card);
  books::reset_totals();
}

// cuDNN's autotuner asks this, to size its workspace.
void largest_block(void*, Card card, size_t* bytes) {
  open_late(card);
  const cuda::Chosen chosen(card);
  *bytes = wrapper::largest_request();
}

[[noreturn]] void refuse_to_share() {
  wrapper::note_refused_share();
  throw std::runtime_error("sharing a CUDA tensor with another process (CUDA IPC) is not supported under " + self.name +
                           ". Send a copy on the CPU, or use caching or expandable");
}

// Switching on.

template <class Function>
void require(Function& function, const char* symbol) {
  function = reinterpret_cast<Function>(in_c10(symbol));
  if (!function) throw std::runtime_error(std::string("it lacks ") + symbol);
}

int require_slot(std::initializer_list<const char*> signatures) {
  const int slot = slot_of(signatures);
  if (slot < 0) throw std::runtime_error(std::string("its allocator lacks the method ") + *signatures.begin());
  return slot;
}

template <auto method>
void replace(std::initializer_list<const char*> signatures) {
  void*& entry = self.table[kHeaderWords + require_slot(signatures)];
  torchs<method> = reinterpret_cast<decltype(method)>(std::exchange(entry, reinterpret_cast<void*>(method)));
}

void*** current_allocator() {
  void**** current;
  require(current, "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  return *current;
}

void switch_on() {
  void*** const allocator = current_allocator();
  require(self.current_stream, "_ZN3c104cuda20getCurrentCUDAStreamEa");
  require(self.handle_of, "_ZNK3c104cuda10CUDAStream6streamEv");
  require(self.is_profiling, "_ZN3c1022memoryProfilingEnabledEv");
  require(self.tell_profiler, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
  self.tracker_slot =
      require_slot({"27attachAllocatorTraceTrackerESt8functionIFvRKN3c1022CachingDeviceAllocator10TraceEntryEEE",
                    "27attachAllocatorTraceTrackerESt8functionIFvRKN3c104cuda20CUDACachingAllocator10TraceEntryEEE"});
  std::memcpy(self.table, *allocator - kHeaderWords, sizeof self.table);
  replace<allocate>({"8allocateEm"});
  replace<raw_alloc>({"9raw_allocEm"});
  replace<raw_alloc_with_stream>({"21raw_alloc_with_streamEmP11CUstream_st"});
  replace<raw_delete>({"10raw_deleteEPv"});
  replace<raw_deleter>({"11raw_deleterEv"});
  replace<record_stream>({"12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE"});
  replace<begin_pool>({"19beginAllocateToPoolEaSt4pairIyyESt8functionIFbP11CUstream_stEE"});
  replace<end_pool>({"17endAllocateToPoolEaSt4pairIyyE"});
  replace<restore_pool>(
      {"22setCheckpointPoolStateEaSt10shared_ptrIN3c104cuda20CUDACachingAllocator14AllocatorStateEE"});
  replace<device_stats>({"14getDeviceStatsEa"});
  replace<reset_peaks>({"14resetPeakStatsEa"});
  replace<reset_totals>({"21resetAccumulatedStatsEa"});
  replace<largest_block>({"9cacheInfoEaPm"});
  replace<refuse_to_share>({"14shareIpcHandleEPv"});
  replace<empty_cache>({"10emptyCacheESt4pairIyyE", "10emptyCacheEv"});
  self.can_empty_one_pool = slot_of({"10emptyCacheEv"}) < 0;
  if (!redirect_in_c10("cudaMalloc", reinterpret_cast<void*>(lend_segment)) ||
      !redirect_in_c10("cudaFree", reinterpret_cast<void*>(take_segment_back))) {
    throw std::runtime_error("its calls to cudaMalloc and cudaFree were not found");
  }
  self.torchs_deleter = torchs<raw_deleter>(allocator);
  self.allocator = allocator;
  *allocator = self.table + kHeaderWords;
}

// Has PyTorch's own code serve one request of an odd size, and looks for it in each structure.
void prove() {
  constexpr int64_t kOddBytes = 12345, kRoundedBytes = 12800;
  const auto check = [](bool holds, const std::string& what) {
    if (!holds) throw std::runtime_error(what + " is not as expected");
  };
  using Attach = void (*)(void*, std::function<void(const c10::TraceEntry&)>);
  const auto attach = reinterpret_cast<Attach>(self.table[kHeaderWords + self.tracker_slot]);
  static bool is_attached = false;  // a proof that failed on a full card may be tried again
  if (!std::exchange(is_attached, true)) attach(self.allocator, follow_pools);
  self.seen_in_proof.clear();
  const c10::Stream stream = self.current_stream(-1);
  const DataPtr block = torchs<allocate>(self.allocator, kOddBytes);
  const DeviceStats stats = torchs<device_stats>(self.allocator, stream.device.card);
  check(block.deleter == self.torchs_deleter && block.context == block.data, "the layout of a tensor's pointer");
  self.torchs_deleter(block.data);
  torchs<empty_cache>(self.allocator, {});
  torchs<reset_peaks>(self.allocator, stream.device.card);
  torchs<reset_totals>(self.allocator, stream.device.card);

  check(stream.device.card == cuda::card() && block.device.card == cuda::card(), "the layout of a device");
  check(self.was_asked_in_proof, "the way that a segment is taken");
  using Entry = c10::TraceEntry;
  const auto is_told = [&](const Entry& entry, Entry::Action action) {
    const bool is_segment = action >= Entry::kSegmentAlloc;
    return entry.action == action && entry.address == block.data && entry.stream == self.handle_of(stream) &&
           entry.bytes == (is_segment ? kPageBytes : kOddBytes);
  };
  const auto actions = {Entry::kSegmentAlloc, Entry::kAlloc, Entry::kFreeRequested, Entry::kFreeCompleted,
                        Entry::kSegmentFree};
  const std::vector<Entry>& seen = self.seen_in_proof;
  check(std::equal(seen.begin(), seen.end(), actions.begin(), actions.end(), is_told), "the layout of a trace's entry");

  const int64_t* const requested = std::find(std::begin(stats.rest), std::end(stats.rest), kOddBytes);
  const int64_t* const active = requested - offsetof(c10::LateStats, requested_bytes) / sizeof(int64_t);
  check(requested != std::end(stats.rest) && active >= stats.rest && *active == kRoundedBytes &&
            stats.early.allocated_bytes[c10::kSmall].current == kRoundedBytes &&
            stats.early.reserved_bytes[c10::kAll].current == kPageBytes && stats.early.active[c10::kAll].current == 1,
        "the layout of the statistics");
  self.late_stats_offset = reinterpret_cast<const char*>(active) - reinterpret_cast<const char*>(&stats);
  pthread_atfork(nullptr, nullptr, [] { self.is_in_fork = true; });
}

}  // namespace

const char* overlay_switch_on(const char* name) {
  self.name = name;
  return self.allocator ? nullptr : problem_in(switch_on);
}

const char* overlay_prove() { return self.late_stats_offset ? nullptr : problem_in(prove); }
int overlay_is_on() { return self.allocator && self.allocator == current_allocator(); }
void overlay_forget_requests() { books::forget(), wrapper::forget_requests(); }
void overlay_open_at_first_request(void (*open)(int, char*, size_t)) { self.late_opener = open; }
void overlay_has_opened() { self.has_opened[cuda::card()] = true; }
