// The job's own processes: the first one to load the layer, which adopts orphans, and those that descend from it.
#pragma once

#include "layer.hpp"

namespace rehearsal {

constexpr int kPidfdSendSignal = 424;  // newer than some systems' headers

// Adds this program to the layer's list, and later how it ends.
void note_program(int count, char** arguments);

// True too for a process that is gone, which nothing can reach.
bool is_own_process(long pid);

// kill, rt_sigqueueinfo or pidfd_send_signal, if it reaches only the job's own processes.
long send_signal(long number, const long* arguments);

}  // namespace rehearsal
