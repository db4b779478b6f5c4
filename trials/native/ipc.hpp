// Keeps a job to its own System V memory, queues and semaphores, and its own POSIX queues.
#pragma once

#include "layer.hpp"

namespace rehearsal {

constexpr int kIpcCalls[] = {SYS_shmget, SYS_shmat,  SYS_shmctl, SYS_msgget,     SYS_msgsnd, SYS_msgrcv,  SYS_msgctl,
                             SYS_semget, SYS_semop,  SYS_semctl, SYS_semtimedop, SYS_mq_open, SYS_mq_unlink};

// One of those.
long use_ipc(long number, long* arguments);

}  // namespace rehearsal
