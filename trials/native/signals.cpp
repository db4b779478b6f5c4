// Keeps SIGSYS ours and unblocked: the kernel kills a process whose trap it cannot deliver.
#include <signal.h>

#include "wrap.hpp"

using namespace rehearsal;

namespace {

const sigset_t* without_trap(const sigset_t* given, sigset_t& copy) {
  if (!given || !is_active()) return given;
  copy = *given;
  sigdelset(&copy, SIGSYS);
  return &copy;
}

}  // namespace

#define WRAP_MASK(name)                                              \
  WRAP(int, name, (int how, const sigset_t* mask, sigset_t* earlier)) { \
    sigset_t copy;                                                   \
    return NEXT(name)(how, without_trap(mask, copy), earlier);       \
  }
WRAP_MASK(sigprocmask)
WRAP_MASK(pthread_sigmask)

WRAP(int, sigsuspend, (const sigset_t* mask)) {
  sigset_t copy;
  return NEXT(sigsuspend)(without_trap(mask, copy));
}

WRAP(int, sigaction, (int number, const struct sigaction* action, struct sigaction* earlier)) {
  if (!is_active()) return NEXT(sigaction)(number, action, earlier);
  if (number == SIGSYS) {
    if (earlier) *earlier = {};
    return 0;
  }
  if (!action) return NEXT(sigaction)(number, action, earlier);
  struct sigaction copy = *action;
  sigdelset(&copy.sa_mask, SIGSYS);
  return NEXT(sigaction)(number, &copy, earlier);
}

#define WRAP_SIGNAL(name)                                                  \
  WRAP(sighandler_t, name, (int number, sighandler_t handler)) {           \
    return is_active() && number == SIGSYS ? SIG_DFL : NEXT(name)(number, handler); \
  }
WRAP_SIGNAL(signal)
WRAP_SIGNAL(__sysv_signal)
