// How long a kernel takes: its arithmetic or its memory traffic, whichever is longer.
//
// A launch alone says little of its work. So Python marks where each operator begins and ends, and then tells its
// tensors and its arithmetic. The launches between the marks are timed as one.
#include <algorithm>
#include <cmath>
#include <list>
#include <unordered_map>

#include "state.hpp"

namespace vgpu {
namespace {

constexpr double kStartSeconds = 2.2e-6;         // of the card, between one kernel and the next
constexpr double kProductStartSeconds = 1.1e-6;  // more than that, for a matrix product
constexpr double kLaunchSeconds = 3e-6;          // of the host, for each launch of an operator after its first
constexpr double kCacheBytesPerCycle = 12, kLeastCacheSpeedUp = 1.5;

struct Span {
  uint64_t address, bytes;
};

// L2, which holds the tensors that were used last.
class Cache {
 public:
  // Returns whether it held this one already.
  bool use(Span span) {
    bool held = false;
    if (const auto found = places_.find(span.address); found != places_.end()) {
      held = found->second->bytes >= span.bytes;
      drop(found->second);
    }
    places_[span.address] = order_.insert(order_.end(), span);
    bytes_ += span.bytes;
    while (bytes_ > card.l2_bytes) drop(order_.begin());
    return held;
  }

 private:
  void drop(std::list<Span>::iterator place) {
    bytes_ -= place->bytes;
    places_.erase(place->address);
    order_.erase(place);
  }

  std::list<Span> order_;
  std::unordered_map<uint64_t, std::list<Span>::iterator> places_;
  uint64_t bytes_ = 0;
};

Cache& cache = *new Cache;

struct Operator {
  int depth, issued, kernels, products;
  cudaStream_t stream;
  double product_seconds;  // of their arithmetic
  double guessed_seconds;  // of the other kernels, by what their launches show
};

thread_local Operator current;

// The two overlap well but not perfectly: where they are equal, the kernel takes a fifth longer than either.
double overlapped(double arithmetic_seconds, double memory_seconds) {
  return std::sqrt(std::hypot(arithmetic_seconds * arithmetic_seconds, memory_seconds * memory_seconds));
}

double memory_seconds(const Span* spans, int count) {
  const double cache_rate = std::max(kCacheBytesPerCycle * rates.sm_cycles, kLeastCacheSpeedUp * rates.memory_bytes);
  double seconds = 0;
  for (int index = 0; index < count; ++index) {
    seconds += spans[index].bytes / (cache.use(spans[index]) ? cache_rate : rates.memory_bytes);
  }
  return seconds;
}

}  // namespace

void empty_cache() { cache = {}; }

void time_issue() {
  const bool is_first = !current.depth || !current.issued++;
  time_host(is_first ? rates.operator_seconds : std::min(kLaunchSeconds, rates.operator_seconds));
}

void time_kernel(cudaStream_t stream, double bytes) {
  if (!timing) return;
  Lock lock(mutex);
  time_issue();
  if (!current.depth) return run_on_sms(stream, kStartSeconds + bytes / rates.memory_bytes);
  ++current.kernels;
  current.stream = stream;
  current.guessed_seconds += bytes / rates.memory_bytes;
}

void time_product(cudaStream_t stream, double arithmetic_seconds, double bytes) {
  Lock lock(mutex);
  time_issue();
  if (!current.depth) {
    const double seconds = overlapped(arithmetic_seconds, bytes / rates.memory_bytes);
    return run_on_sms(stream, kStartSeconds + kProductStartSeconds + seconds);
  }
  ++current.kernels;
  ++current.products;
  current.stream = stream;
  current.product_seconds += arithmetic_seconds;
}

}  // namespace vgpu

using namespace vgpu;

extern "C" {

void vgpu_begin_operator() { ++current.depth; }

// `more_seconds` is for kernels that it runs before or after its main one. With no spans, its launches speak for it.
void vgpu_end_operator(double arithmetic_seconds, double more_seconds, const Span* spans, int count) {
  if (--current.depth) return;
  const Operator ended = current;
  current = {};
  if (!ended.kernels) return;
  Lock lock(mutex);
  double seconds = overlapped(arithmetic_seconds + ended.product_seconds, memory_seconds(spans, count)) + more_seconds;
  if (ended.products || !count) seconds += ended.guessed_seconds;
  run_on_sms(ended.stream, ended.kernels * kStartSeconds + ended.products * kProductStartSeconds + seconds);
}

// A Triton kernel, which has no binary here. `host_share` is its launch's cost over that of an eager operator.
void vgpu_launch(cudaStream_t stream, double host_share, int is_product, double arithmetic_seconds, const Span* spans,
                 int count) {
  launched();
  if (!timing) return;
  Lock lock(mutex);
  time_host(host_share * rates.operator_seconds);
  const double start_seconds = kStartSeconds + (is_product ? kProductStartSeconds : 0);
  run_on_sms(stream, start_seconds + overlapped(arithmetic_seconds, memory_seconds(spans, count)));
}

}  // extern "C"
