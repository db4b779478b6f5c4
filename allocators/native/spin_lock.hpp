#pragma once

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
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }

  __attribute__((noinline, cold)) void wait() {
    while (!try_lock()) std::this_thread::yield();
  }

  std::atomic<bool> held_{false};
};

}  // namespace alloclab
