#include "books.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "cuda.hpp"

using namespace alloclab;

namespace {

constexpr size_t kMostSmallBytes = size_t{1} << 20;  // as in PyTorch's own statistics

struct Books {
  std::mutex mutex;
  std::unordered_map<void*, books_entry> blocks;
  PerCard<books::Counts> on_card{};
  std::atomic<uint32_t (*)()> find_site{nullptr};
  size_t most_events = 0;
  std::deque<books_entry> history;

  static void change(c10::Stat& stat, int64_t amount, bool is_free) {
    (is_free ? stat.freed : stat.allocated) += amount;
    stat.peak = std::max(stat.peak, stat.current += is_free ? -amount : amount);
  }

  books::Counts& counts() { return on_card[cuda::card()]; }

  static void count(books::Counts& counts, size_t bytes, bool is_free) {
    for (const c10::SizeClass size : {c10::kAll, bytes <= kMostSmallBytes ? c10::kSmall : c10::kLarge}) {
      change(counts.blocks[size], 1, is_free);
      change(counts.bytes[size], bytes, is_free);
    }
  }

  void record(books_entry event) {
    count(on_card[event.card], event.bytes, event.is_free);
    if (!most_events) return;
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    event.time_us = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    history.push_back(event);
    while (history.size() > most_events) history.pop_front();
  }

  template <class Visit>
  void each_stat(const Visit& visit) {
    std::for_each(counts().blocks.begin(), counts().blocks.end(), visit);
    std::for_each(counts().bytes.begin(), counts().bytes.end(), visit);
  }
};

Books& self = *new Books;  // never destroyed: tensors are freed during exit

}  // namespace

namespace alloclab::books {

uint32_t site() {
  const auto find = self.find_site.load(std::memory_order_acquire);
  return find ? find() : 0;
}

void add(void* pointer, size_t bytes, void* stream, uint32_t site) {
  const auto card = static_cast<uint16_t>(cuda::card());
  const books_entry block{
      reinterpret_cast<uintptr_t>(pointer), bytes, reinterpret_cast<uintptr_t>(stream), 0, site, card, false};
  std::lock_guard lock(self.mutex);
  self.blocks.emplace(pointer, block);
  self.record(block);
}

std::optional<books_entry> remove(void* pointer) {
  std::lock_guard lock(self.mutex);
  const auto found = self.blocks.extract(pointer);
  if (!found) return {};
  found.mapped().is_free = true;
  self.record(found.mapped());
  return found.mapped();
}

bool has(void* pointer) {
  std::lock_guard lock(self.mutex);
  return self.blocks.count(pointer);
}

void count_in_pool(size_t bytes, bool is_free) {
  std::lock_guard lock(self.mutex);
  self.count(self.counts(), bytes, is_free);
  self.counts().in_pools_bytes += is_free ? -bytes : bytes;
}

Counts counts() {
  std::lock_guard lock(self.mutex);
  return self.counts();
}

void reset_peaks() {
  std::lock_guard lock(self.mutex);
  self.each_stat([](c10::Stat& stat) { stat.peak = stat.current; });
}

void reset_totals() {
  std::lock_guard lock(self.mutex);
  self.each_stat([](c10::Stat& stat) { stat.allocated = stat.freed = 0; });
}

void forget() {
  std::lock_guard lock(self.mutex);
  self.counts() = {};
  const auto is_here = [](const books_entry& event) { return event.card == cuda::card(); };
  self.history.erase(std::remove_if(self.history.begin(), self.history.end(), is_here), self.history.end());
}

}  // namespace alloclab::books

void books_record(uint32_t (*find_site)(), size_t most_events, int clear) {
  std::lock_guard lock(self.mutex);
  self.find_site = find_site;
  self.most_events = most_events;
  if (clear) self.history.clear();
}

const books_entry* books_read(size_t* blocks, size_t* events) {
  thread_local std::vector<books_entry> copy;
  std::lock_guard lock(self.mutex);
  copy.clear();
  for (const auto& [pointer, block] : self.blocks) copy.push_back(block);
  copy.insert(copy.end(), self.history.begin(), self.history.end());
  *blocks = self.blocks.size();
  *events = self.history.size();
  return copy.data();
}
