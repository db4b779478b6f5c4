#pragma once

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <thread>

namespace alloclab {

// A call holds the lock for nanoseconds, less than std::mutex takes to lock and unlock. A waiter gives up its core,
// for the rare call that waits for a stream.
//
// Even one atomic exchange is half the time of a request. So the first thread needs none until a second one comes,
// which ends that for good.
class SpinLock {
 public:
  // A thread may come back while it holds the lock.
  class Guard {
   public:
    explicit Guard(SpinLock& lock) : held_(lock.enter()) {}
    ~Guard() {
      if (held_) held_->store(nullptr, std::memory_order_release);
    }
    Guard(const Guard&) = delete;

    bool is_nested() const { return !held_; }

   private:
    std::atomic<void*>* const held_;
  };

 private:
  static void* me() { return __builtin_thread_pointer(); }
  static bool membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

  // Returns what to clear when leaving, or null if this thread is inside already.
  std::atomic<void*>* enter() {
    if (alone_inside_.load(std::memory_order_relaxed) == me()) return nullptr;
    if (sole_user_.load(std::memory_order_relaxed) == me()) {
      alone_inside_.store(me(), std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);  // the second thread's membarrier makes it a real fence
      if (sole_user_.load(std::memory_order_relaxed) == me()) return &alone_inside_;
      alone_inside_.store(nullptr, std::memory_order_release);
    }
    return enter_among_threads();
  }

  __attribute__((noinline)) std::atomic<void*>* enter_among_threads() {
    if (holder_.load(std::memory_order_relaxed) == me()) return nullptr;
    for (void* nobody = nullptr; !holder_.compare_exchange_strong(nobody, me(), std::memory_order_acquire);
         nobody = nullptr) {
      std::this_thread::yield();
    }
    if (is_new_) {
      is_new_ = false;
      if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) sole_user_ = me();
    } else if (sole_user_.load(std::memory_order_relaxed)) {
      sole_user_ = nullptr;
      membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
      while (alone_inside_.load(std::memory_order_acquire)) std::this_thread::yield();
    }
    return &holder_;
  }

  std::atomic<void*> sole_user_{}, alone_inside_{}, holder_{};
  bool is_new_ = true;
};

}  // namespace alloclab
