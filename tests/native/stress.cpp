// Drives each backend through the wrapper from several threads, for the sanitizers. Blocks are real memory here and
// are filled with their owner's mark, so an overlap shows as a wrong byte or as a data race.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <random>
#include <shared_mutex>
#include <thread>
#include <vector>

#include "wrapper.hpp"

extern "C" {  // from stub_driver.cpp
int cudaSetDevice(int device);
int cudaGetDevice(int* device);
extern bool stub_shares_pages;
extern long stub_pages_held, stub_views_made, stub_views_held;
void stub_set_capturing(void* stream);
}

namespace {

constexpr size_t kSlab = 1 << 20;
constexpr int kCard = 3;
std::atomic<long> served{0}, refused{0};

struct Load {
  size_t scale;  // of the sizes, the cap, and the distance between the bytes that are marked
  int steps;
};

// A capture begins between the other threads' calls. One that began in the middle of a call would spoil PyTorch's too.
std::shared_mutex capture_changes;

void set_capturing(void* stream) {
  std::unique_lock lock(capture_changes);
  stub_set_capturing(stream);
}

// As PyTorch does: a pool opens, a capture begins, and the pool takes a segment, which it keeps for a while.
void capture(int id, size_t bytes, std::vector<std::pair<char*, size_t>>& segments) {
  void* const stream = reinterpret_cast<void*>(16 * 7);
  alloclab::wrapper::pool_opens(stream);
  set_capturing(stream);
  if (auto* segment = static_cast<char*>(alloclab::wrapper::lend(bytes))) {
    segment[0] = segment[bytes - 1] = id;
    segments.emplace_back(segment, bytes);
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  set_capturing(nullptr);
  alloclab::wrapper::pool_closes(stream);
}

void give_back(int id, std::vector<std::pair<char*, size_t>>& segments, size_t kept) {
  for (; segments.size() > kept; segments.erase(segments.begin())) {
    const auto [segment, bytes] = segments.front();
    if (segment[0] != id || segment[bytes - 1] != id || !alloclab::wrapper::take_back(segment)) std::abort();
  }
}

// The thread's own card is never the pool's, as when a tensor dies on a loader's thread.
void churn(int id, Load load) {
  const size_t stride = load.scale == 1 ? 128 : 512 << 10;
  cudaSetDevice(id % kCard);
  struct Block {
    char* pointer;
    size_t bytes;
    void* stream;
  };
  std::mt19937 random(id);
  std::vector<Block> live;
  std::vector<std::pair<char*, size_t>> segments;
  const auto any_stream = [&] { return reinterpret_cast<void*>(uintptr_t{random() % 70} * 16); };
  for (int step = 0; step < load.steps || !live.empty(); ++step) {
    if (id == 1 && step % 100 == 50) capture(id, load.scale << 15, segments), give_back(id, segments, 2);
    std::shared_lock lock(capture_changes);
    if (step % 500 == 499) wrapper_empty_cache();
    if (step < load.steps && live.size() <= random() % 200) {
      Block block{nullptr, load.scale * 256 << random() % 9 >> random() % 2, any_stream()};
      if (random() % 4 == 0) block.bytes += block.bytes / 2;
      block.pointer = static_cast<char*>(wrapper_try_allocate(block.bytes, kCard, block.stream));
      ++(block.pointer ? served : refused);
      if (!block.pointer && live.empty()) continue;
      if (block.pointer) {
        for (size_t at = 0; at < block.bytes; at += stride) block.pointer[at] = id;
        block.pointer[block.bytes - 1] = id;
        if (random() % 8 == 0) wrapper_record_stream(block.pointer, any_stream());
        live.push_back(block);
        continue;
      }
    }
    std::swap(live[random() % live.size()], live.back());
    const Block block = live.back();
    live.pop_back();
    for (size_t at = 0; at < block.bytes; at += stride) {
      if (block.pointer[at] != id || block.pointer[block.bytes - 1] != id) std::abort();
    }
    wrapper_deallocate(block.pointer, block.bytes, kCard, block.stream);
  }
  give_back(id, segments, 0);
  if (int own = -1; cudaGetDevice(&own) || own != id % kCard) std::abort();
}

void run(const char* name, allocate_fn allocate, deallocate_fn deallocate, measure_fn largest, void (*close)(),
         void (*empty_cache)() = nullptr, Load load = {1, 8000}) {
  served = refused = 0;
  wrapper_open(allocate, deallocate, largest, kSlab * load.scale);
  wrapper_can_shrink(empty_cache, nullptr);
  wrapper_trace([] { return 1u; }, 4096, 0);
  std::vector<std::thread> threads;
  for (int id = 1; id <= 4; ++id) threads.emplace_back(churn, id, load);
  for (std::thread& thread : threads) thread.join();
  wrapper_stats stats;
  wrapper_read_stats(&stats);
  if (stats.peak_reserved_bytes > kSlab * load.scale) std::abort();
  wrapper_close();
  close();
  std::vector<trace_event> events(1 << 17);
  const auto recorded = static_cast<long>(wrapper_take_events(events.data(), events.size()));
  if (!served || !refused || recorded != 2 * served + refused) std::abort();
  std::printf("%s ok\n", name);
  std::fflush(stdout);
}

}  // namespace

int main() {
  cudaSetDevice(kCard);
  if (wrapper_use_current_card()) std::abort();

  // The proof fails on a driver whose mappings of one page differ. These few calls come before its first bad luck.
  stub_shares_pages = false;
  if (!remap_prove_aliases()) std::abort();
  stub_shares_pages = true;
  if (remap_prove_aliases()) std::abort();

  planned_open(kSlab, nullptr, nullptr, 0);
  run("arena", planned_allocate, planned_deallocate, planned_largest_free, planned_close);

  rmm_model_open(kSlab / 4, kSlab);
  run("rmm", rmm_model_allocate, rmm_model_deallocate, rmm_model_largest_free, rmm_model_close);

  std::mt19937 random(0);
  std::vector<uint64_t> sizes(20000), offsets(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    sizes[i] = size_t{256} << random() % 9;
    offsets[i] = random() % (i % 100 ? 3000 : 6000) * 256;  // overlapping, and some beyond the slab
  }
  planned_open(kSlab, sizes.data(), offsets.data(), sizes.size());
  run("planned", planned_allocate, planned_deallocate, planned_largest_free, planned_close);

  const Load large{256, 2000};
  if (remap_open(kSlab * large.scale)) std::abort();
  run("remap", remap_allocate, remap_deallocate, remap_largest_free, remap_close, remap_empty_cache, large);
  if (!remap_page_moves() || stub_views_made < 30 || stub_views_held || stub_pages_held) std::abort();
}
