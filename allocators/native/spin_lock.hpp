#pragma once

#include <atomic>
#include <thread>

namespace alloclab {

// A call holds the lock for nanoseconds, less than std::mutex takes to lock and unlock. A waiter gives up its core,
// for the rare call that waits for a stream.
class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace alloclab
