#include "controls.hpp"

#include <sys/ptrace.h>
#include <sys/resource.h>

#include "processes.hpp"
#include "wrap.hpp"

namespace rehearsal {
namespace {

constexpr long kItself = 0;

long target_of_priority(int kind, int who) {
  if (kind == PRIO_PROCESS) return who;
  if (kind == PRIO_PGRP) return who ? -who : -kernel(SYS_getpgid, 0);
  return kEveryProcess;  // of a user
}

long target_of(long number, const long* arguments) {
  const int first = static_cast<int>(arguments[0]), second = static_cast<int>(arguments[1]);
  switch (number) {
    case SYS_setpriority: return target_of_priority(first, second);
    case SYS_ioprio_set: return target_of_priority(first - 1, second);  // the same kinds, counted from 1
    case SYS_ptrace: return first == PTRACE_ATTACH || first == PTRACE_SEIZE ? second : kItself;
    case SYS_prlimit64: return arguments[2] ? first : kItself;  // without a new limit it only reads
    default: return first;
  }
}

}  // namespace

long control_process(long number, const long* arguments) {
  const long target = target_of(number, arguments);
  if (target == kItself || may_affect(target)) return call_with(number, arguments);
  const char* what = number == SYS_ptrace ? "tracing " : "a change to the priority, cores or limits of ";
  return refuse("", Path(what, words_for(target).view()).view());
}

long make_untrapped_call(long number, const long* arguments) {
  if (!guards_processes()) return call_with(number, arguments);
  return number == SYS_tgkill ? send_signal(number, arguments) : control_process(number, arguments);
}

}  // namespace rehearsal

// Pointers pass through as numbers.
#define WRAP_CALL(name, number)                                                    \
  WRAP(int, name, (long a, long b, long c, long d)) {                              \
    const long arguments[5] = {a, b, c, d};                                        \
    return rehearsal::as_libc(rehearsal::make_untrapped_call(number, arguments));  \
  }
WRAP_CALL(tgkill, SYS_tgkill)
WRAP_CALL(sched_setaffinity, SYS_sched_setaffinity)
WRAP_CALL(sched_setscheduler, SYS_sched_setscheduler)
WRAP_CALL(sched_setparam, SYS_sched_setparam)
WRAP_CALL(prlimit, SYS_prlimit64)
WRAP_CALL(prlimit64, SYS_prlimit64)
