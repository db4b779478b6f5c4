// Drives each backend through the wrapper from several threads, for the sanitizers. Blocks are real memory here and
// are filled with their owner's mark, so an overlap shows as a wrong byte or as a data race.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "api.h"

extern "C" {
int cudaMalloc(void** pointer, size_t bytes) { return (*pointer = std::malloc(bytes)) ? 0 : 2; }
int cudaFree(void* pointer) { return std::free(pointer), 0; }
int cudaEventCreateWithFlags(void** event, unsigned) { return *event = new int(0), 0; }
int cudaEventDestroy(void* event) { return delete static_cast<int*>(event), 0; }
int cudaEventRecord(void* event, void*) { return *static_cast<int*>(event) = 3, 0; }
int cudaEventQuery(void* event) { return --*static_cast<int*>(event) > 0 ? 600 : 0; }  // done at the third look
int cudaEventSynchronize(void* event) { return *static_cast<int*>(event) = 0; }
int cudaStreamWaitEvent(void*, void* event, unsigned) { return *static_cast<int*>(event) > 3; }
int cudaDeviceSynchronize() { return 0; }
int cudaGetLastError() { return 0; }
}

namespace {

constexpr size_t kSlab = 1 << 20;
std::atomic<long> served{0}, refused{0};

void churn(int id) {
  struct Block {
    char* pointer;
    size_t bytes;
    void* stream;
  };
  std::mt19937 random(id);
  std::vector<Block> live;
  const auto any_stream = [&] { return reinterpret_cast<void*>(uintptr_t{random() % 70} * 16); };
  for (int step = 0; step < 8000 || !live.empty(); ++step) {
    if (step < 8000 && live.size() <= random() % 200) {
      Block block{nullptr, size_t{256} << random() % 9 >> random() % 2, any_stream()};
      block.pointer = static_cast<char*>(wrapper_try_allocate(block.bytes, 0, block.stream));
      ++(block.pointer ? served : refused);
      if (!block.pointer && live.empty()) continue;
      if (block.pointer) {
        std::memset(block.pointer, id, block.bytes);
        if (random() % 8 == 0) wrapper_record_stream(block.pointer, any_stream());
        live.push_back(block);
        continue;
      }
    }
    std::swap(live[random() % live.size()], live.back());
    const Block block = live.back();
    live.pop_back();
    for (size_t at = 0; at < block.bytes; at += 128) {
      if (block.pointer[at] != id) std::abort();
    }
    wrapper_deallocate(block.pointer, block.bytes, 0, block.stream);
  }
}

void run(const char* name, allocate_fn allocate, deallocate_fn deallocate, measure_fn largest, void (*close)()) {
  served = refused = 0;
  wrapper_open(allocate, deallocate, largest, kSlab);
  wrapper_trace([] { return 1u; }, 4096);
  std::vector<std::thread> threads;
  for (int id = 1; id <= 4; ++id) threads.emplace_back(churn, id);
  for (std::thread& thread : threads) thread.join();
  wrapper_close();
  close();
  std::vector<trace_event> events(1 << 17);
  const auto recorded = static_cast<long>(wrapper_take_events(events.data(), events.size()));
  if (!served || !refused || recorded != 2 * served + refused) std::abort();
  std::printf("%s ok\n", name);
}

}  // namespace

int main() {
  arena_open(kSlab);
  run("arena", arena_allocate, arena_deallocate, arena_largest_free, arena_close);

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
}
