// The job's own processes: the first one to load the layer, which adopts orphans, and those that descend from it.
#pragma once

#include "layer.hpp"

namespace rehearsal {

constexpr int kPidfdSendSignal = 424;  // newer than some systems' headers
constexpr long kEveryProcess = -1;

inline bool guards_processes() { return guards_files() || guards_network(); }

// Adds this program to the layer's list, and later how it ends.
void note_program(int count, char** arguments);

// True too for a process that is gone, which nothing can reach.
bool is_own_process(long pid);
bool is_own_entry_of_proc(std::string_view path);

// `target` is as for kill: a process or thread, minus a group, or kEveryProcess.
// The job may not affect its first process either, since that is alloclab's worker and must live to report.
bool may_affect(long target);
Path words_for(long target);

// kill or one of its relatives, if it reaches only the job's own processes.
long send_signal(long number, const long* arguments);

}  // namespace rehearsal
