// What the job makes gets a key or a name of this rehearsal's own, so that no other program finds it either.
#include "ipc.hpp"

#include <sys/ipc.h>

namespace rehearsal {
namespace {

struct Kind {
  const char* marker;  // followed by the id
  const char* words;
};
constexpr Kind kMemory{"/shm-", "shared memory"}, kQueue{"/msg-", "message queue"}, kSemaphores{"/sem-", "semaphores"};

uint32_t salt() { return static_cast<uint32_t>(hash_of(layer_root())); }

long refuse_object(const Kind& kind, const char* known_by, long number) {
  Path what("use of another program's System V ", kind.words);
  return refuse("", what.add(known_by).add_number(static_cast<uint32_t>(number)).view());
}

long get_by_key(const Kind& kind, long number, long* arguments) {
  if (const key_t key = static_cast<key_t>(arguments[0]); key != IPC_PRIVATE) {
    if (kernel(number, key, 0, 0) != -ENOENT) return refuse_object(kind, ", key ", key);
    arguments[0] = static_cast<key_t>(key ^ salt());
  }
  const long id = call_with(number, arguments);
  if (id >= 0) mark(Path(kind.marker).add_number(id));
  return id;
}

long use_by_id(const Kind& kind, long number, const long* arguments) {
  const int id = static_cast<int>(arguments[0]);
  if (id < 0 || is_marked(Path(kind.marker).add_number(id))) return call_with(number, arguments);
  return refuse_object(kind, ", id ", id);
}

long use_by_name(long number, long* arguments) {
  const char* name = reinterpret_cast<const char*>(arguments[0]);
  const long theirs = kernel(SYS_mq_open, name, O_RDONLY | O_CLOEXEC);
  if (theirs >= 0) kernel(SYS_close, theirs);
  if (theirs >= 0) return refuse("", Path("use of another program's message queue /", name).view());
  if (theirs != -ENOENT) return theirs;
  const Path own = Path(name, ".").add_number(salt());
  mark(Path("/mq-", own.view()));
  arguments[0] = reinterpret_cast<long>(own.c_str());
  return call_with(number, arguments);
}

}  // namespace

long use_ipc(long number, long* arguments) {
  switch (number) {
    case SYS_shmget: return get_by_key(kMemory, number, arguments);
    case SYS_msgget: return get_by_key(kQueue, number, arguments);
    case SYS_semget: return get_by_key(kSemaphores, number, arguments);
    case SYS_shmat:
    case SYS_shmctl: return use_by_id(kMemory, number, arguments);
    case SYS_msgsnd:
    case SYS_msgrcv:
    case SYS_msgctl: return use_by_id(kQueue, number, arguments);
    case SYS_semop:
    case SYS_semtimedop:
    case SYS_semctl: return use_by_id(kSemaphores, number, arguments);
    default: return use_by_name(number, arguments);
  }
}

}  // namespace rehearsal
