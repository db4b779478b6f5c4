// Calls that trace a process, or change its priority, cores or limits. They may name only the job's own.
#pragma once

#include "layer.hpp"

namespace rehearsal {

constexpr int kControlCalls[] = {SYS_setpriority, SYS_ioprio_set, SYS_sched_setattr, SYS_ptrace};

long control_process(long number, const long* arguments);

// libc makes tgkill, the sched_set calls and prlimit for its own threads and children while it blocks the trap's
// signal. So these are not trapped, and are checked where a program asks libc for them.
long make_untrapped_call(long number, const long* arguments);

}  // namespace rehearsal
