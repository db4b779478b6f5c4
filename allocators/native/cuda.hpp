// The CUDA calls that the allocators make, looked up in whichever runtime and driver the process has loaded:
// PyTorch's own and NVIDIA's, or the virtual GPU.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace alloclab {

using Stream = void*;
using Event = void*;
using PhysicalMemory = unsigned long long;  // a handle of the driver's

constexpr size_t kPageBytes = size_t{2} << 20;
constexpr int kMostCards = 128;  // PyTorch keeps a card's index in a signed byte

template <class T>
using PerCard = std::array<T, kMostCards>;

inline size_t align_up(size_t bytes, size_t alignment) { return (bytes + alignment - 1) & ~(alignment - 1); }

// Each function throws std::runtime_error if its call fails.
namespace cuda {

// The calls below go to the card that their thread has chosen, and otherwise to the one that was adopted first.
// Which card is current makes no difference.
constexpr int kNoChoice = -1;
void adopt_current_card();
int choose(int card);  // returns the choice before
int card();

inline std::atomic<int> first_card{0}, threads_choosing{0};

// A thread's own variable would add a third to the time of a request, so a program on one card goes without.
class Chosen {
 public:
  explicit Chosen(int card) : is_needed_(card != first_card || threads_choosing) {
    if (is_needed_) before_ = choose(card);
  }
  ~Chosen() {
    if (is_needed_) choose(before_);
  }

 private:
  const bool is_needed_;
  int before_ = kNoChoice;
};

char* try_malloc(size_t bytes);  // nullptr when the card is full
void free(void* pointer);
Event create_event();
void destroy_event(Event event);
void record(Event event, Stream stream);
bool is_done(Event event);
void wait(Stream stream, Event event);
void synchronize_event(Event event);
void synchronize_stream(Stream stream);
void synchronize_device();
Stream create_stream();  // one that the default stream does not wait for
void write_word(char* address, uint64_t word);
uint64_t read_word(char* address);  // after what was written before

// PyTorch opens a private pool before it begins a capture. `watch` names the stream that is current then.
void watch(Stream stream);
void unwatch(Stream stream);
bool captures_on(Stream stream);
// Whether a graph is being captured: on this stream, on a blocking one, or on one that is watched.
bool is_capturing(Stream stream);

// Virtual memory. The `try_` calls fail, without throwing, for want of memory or of addresses.
bool can_map_pages();
char* try_reserve_addresses(size_t bytes);
void free_addresses(char* start, size_t bytes);
std::optional<PhysicalMemory> try_create(size_t bytes);
void release(PhysicalMemory memory);
bool try_map(char* address, size_t bytes, PhysicalMemory memory);
void unmap(char* address, size_t bytes);
bool try_grant_access(char* start, size_t bytes);  // to the card, and to each adopted one that can reach it

}  // namespace cuda
}  // namespace alloclab
