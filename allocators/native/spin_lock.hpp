#pragma once

#include <pthread.h>

#include <atomic>
#include <thread>

namespace alloclab {

// A call holds the lock for nanoseconds, less than std::mutex takes to lock and unlock. A waiter gives up its core,
// for the rare call that waits for a stream.
class SpinLock {
 public:
  void lock() {
    if (!try_lock()) wait();
  }
  void unlock() { holder_.store({}, std::memory_order_release); }
  bool is_mine() const { return holder_.load(std::memory_order_relaxed) == pthread_self(); }

 private:
  bool try_lock() {
    pthread_t nobody{};
    return holder_.compare_exchange_strong(nobody, pthread_self(), std::memory_order_acquire);
  }

  __attribute__((noinline, cold)) void wait() {
    while (!try_lock()) std::this_thread::yield();
  }

  std::atomic<pthread_t> holder_{};
};

}  // namespace alloclab
