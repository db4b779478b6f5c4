// Has the kernel stop every system call that changes a file or reaches another program, and does it the
// rehearsal's way.
//
// Wrapping libc would not do: safetensors renames with its own `syscall` instruction, and libc calls itself directly.
// The filter outlives exec, so a program that does not load this library dies of SIGSYS at the first of them.
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <ucontext.h>

#include <cstddef>

#include "changes.hpp"
#include "controls.hpp"
#include "ipc.hpp"
#include "network.hpp"
#include "processes.hpp"
#include "wrap.hpp"

namespace rehearsal {
namespace {

// Newer than some systems' headers. Their numbers are the same on every architecture.
constexpr int kIoUringSetup = 425, kOpenat2 = 437, kFchmodat2 = 452, kSetxattrat = 463, kRemovexattrat = 466;
constexpr int kSpecAllow = 4;  // SECCOMP_FILTER_FLAG_SPEC_ALLOW: no slow speculation barriers for the job
constexpr int kOurTrap = 0xa11;
constexpr int kNone = -1;

// Which arguments of a call that changes attributes name the file.
struct AttributeCall {
  int number;
  int folder;
  int path;
  int flags;
  bool follows;
};

constexpr AttributeCall kAttributeCalls[] = {
    {SYS_fchmod, 0, kNone, kNone, true},      {SYS_fchmodat, 0, 1, kNone, true},
    {kFchmodat2, 0, 1, 3, true},              {SYS_fchown, 0, kNone, kNone, true},
    {SYS_fchownat, 0, 1, 4, true},            {SYS_utimensat, 0, 1, 3, true},
    {SYS_setxattr, kNone, 0, kNone, true},    {SYS_lsetxattr, kNone, 0, kNone, false},
    {SYS_fsetxattr, 0, kNone, kNone, true},   {SYS_removexattr, kNone, 0, kNone, true},
    {SYS_lremovexattr, kNone, 0, kNone, false}, {SYS_fremovexattr, 0, kNone, kNone, true},
#ifdef __x86_64__
    {SYS_chmod, kNone, 0, kNone, true},       {SYS_chown, kNone, 0, kNone, true},
    {SYS_lchown, kNone, 0, kNone, false},     {SYS_utime, kNone, 0, kNone, true},
    {SYS_utimes, kNone, 0, kNone, true},      {SYS_futimesat, 0, 1, kNone, true},
#endif
};

constexpr int kEntryCalls[] = {
    SYS_unlinkat, SYS_renameat, SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_mkdirat, SYS_mknodat, SYS_truncate,
#ifdef __x86_64__
    SYS_unlink,   SYS_rmdir,    SYS_rename,    SYS_link,   SYS_symlink,   SYS_mkdir,   SYS_mknod,   SYS_creat,
#endif
};

constexpr int kSignalCalls[] = {SYS_kill, SYS_tkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, kPidfdSendSignal};

// These could change files unseen. Their users all cope with a kernel that lacks them.
constexpr int kRefusedCalls[] = {kIoUringSetup, kOpenat2, kSetxattrat, kRemovexattrat};

volatile bool has_trapped = false;

const char* text(long argument) { return reinterpret_cast<const char*>(argument); }

long change_attributes_by_descriptor(long number, long* arguments) {
  const Path link = descriptor_link(arguments[0]);
  Path target;
  if (read_link(link.c_str(), target)) return -EBADF;
  const Node node(AT_FDCWD, link.c_str(), true);
  if (node.direct || is_inside(target.view(), upper_root())) return call_with(number, arguments);
  const char* stored = nullptr;
  if (const long error = prepare_attributes(node, stored); error || !stored) return error;
  const Descriptor copy(stored, O_RDONLY | O_NONBLOCK);
  arguments[0] = copy.number;
  return copy.number < 0 ? copy.number : call_with(number, arguments);
}

long change_attributes(const AttributeCall& call, long* arguments) {
  const char* path = call.path == kNone ? nullptr : text(arguments[call.path]);
  const long flags = call.flags == kNone ? 0 : arguments[call.flags];
  if (call.folder != kNone && (!path || (!*path && (flags & AT_EMPTY_PATH)))) {
    return change_attributes_by_descriptor(call.number, arguments);
  }
  const int folder = call.folder == kNone ? AT_FDCWD : arguments[call.folder];
  const Node node(folder, path, call.follows && !(flags & AT_SYMLINK_NOFOLLOW));
  const char* stored = nullptr;
  if (const long error = prepare_attributes(node, stored); error || !stored) return error;
  arguments[call.path] = reinterpret_cast<long>(stored);
  return call_with(call.number, arguments);
}

long make_entry(long number, int folder, long path, long mode, long device = 0) {
  const Node node(folder, text(path), false);
  if (const long error = prepare_new(node)) return error;
  return kernel(number, AT_FDCWD, node.stored(), mode, device);
}

long make_link(long target, int folder, long path) {
  const Node node(folder, text(path), false);
  if (const long error = prepare_new(node)) return error;
  return kernel(SYS_symlinkat, target, AT_FDCWD, node.stored());
}

// A program that cannot load this library would serve anyone, so it must not get this far.
long start_listening(int socket, int backlog) {
  const long result = kernel(SYS_listen, socket, backlog);
  if (!result) note_own_port(socket);
  return result;
}

long perform(long number, long* a) {
  switch (number) {
    case SYS_listen: return start_listening(a[0], a[1]);
    case SYS_connect: return connect_socket(a[0], reinterpret_cast<const sockaddr*>(a[1]), a[2]);
    case SYS_openat: return open_to_write(a[0], text(a[1]), a[2], a[3]);
    case SYS_unlinkat: return remove_entry(a[0], text(a[1]), a[2]);
    case SYS_renameat: return rename_entry(a[0], text(a[1]), a[2], text(a[3]), 0);
    case SYS_renameat2: return rename_entry(a[0], text(a[1]), a[2], text(a[3]), a[4]);
    case SYS_linkat: return link_entry(a[0], text(a[1]), a[2], text(a[3]), a[4]);
    case SYS_symlinkat: return make_link(a[0], a[1], a[2]);
    case SYS_mkdirat:
    case SYS_mknodat: return make_entry(number, a[0], a[1], a[2], a[3]);
    case SYS_truncate: return truncate_file(text(a[0]), a[1]);
#ifdef __x86_64__
    case SYS_open: return open_to_write(AT_FDCWD, text(a[0]), a[1], a[2]);
    case SYS_creat: return open_to_write(AT_FDCWD, text(a[0]), O_WRONLY | O_CREAT | O_TRUNC, a[1]);
    case SYS_unlink: return remove_entry(AT_FDCWD, text(a[0]), 0);
    case SYS_rmdir: return remove_entry(AT_FDCWD, text(a[0]), AT_REMOVEDIR);
    case SYS_rename: return rename_entry(AT_FDCWD, text(a[0]), AT_FDCWD, text(a[1]), 0);
    case SYS_link: return link_entry(AT_FDCWD, text(a[0]), AT_FDCWD, text(a[1]), 0);
    case SYS_symlink: return make_link(a[0], AT_FDCWD, a[1]);
    case SYS_mkdir: return make_entry(SYS_mkdirat, AT_FDCWD, a[0], a[1]);
    case SYS_mknod: return make_entry(SYS_mknodat, AT_FDCWD, a[0], a[1], a[2]);
#endif
  }
  for (const AttributeCall& call : kAttributeCalls) {
    if (call.number == number) return change_attributes(call, a);
  }
  for (const int call : kSignalCalls) {
    if (call == number) return send_signal(number, a);
  }
  for (const int call : kControlCalls) {
    if (call == number) return control_process(number, a);
  }
  for (const int call : kIpcCalls) {
    if (call == number) return use_ipc(number, a);
  }
  return -ENOSYS;
}

void on_trap(int, siginfo_t* info, void* context) {
  if (info->si_errno != kOurTrap) kernel(SYS_exit_group, 128 + SIGSYS);
  has_trapped = true;
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __x86_64__
  greg_t* registers = machine.gregs;
  long arguments[] = {registers[REG_RDI], registers[REG_RSI], registers[REG_RDX], registers[REG_R10],
                      registers[REG_R8]};
  registers[REG_RAX] = perform(info->si_syscall, arguments);
#else
  long arguments[5];
  std::memcpy(arguments, machine.regs, sizeof arguments);
  machine.regs[0] = perform(info->si_syscall, arguments);
#endif
}

class Filter {
 public:
  Filter() {
#ifdef __x86_64__
    constexpr uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#else
    constexpr uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif
    load(offsetof(seccomp_data, arch));
    add(BPF_JMP | BPF_JEQ, kArchitecture, 1, 0);
    add(BPF_RET, SECCOMP_RET_TRAP);
    load(offsetof(seccomp_data, nr));
    for (const int number : kRefusedCalls) {
      add(BPF_JMP | BPF_JEQ, number, 0, 1);
      add(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS);
    }
    for (const int number : kSignalCalls) trap_if(BPF_JEQ, number);
    for (const int number : kControlCalls) trap_if(BPF_JEQ, number);
    for (const int number : kIpcCalls) trap_if(BPF_JEQ, number);
    if (guards_network()) trap_if(BPF_JEQ, SYS_connect);
    if (guards_network()) trap_if(BPF_JEQ, SYS_listen);
    if (guards_files()) trap_changes();
    add(BPF_RET, SECCOMP_RET_ALLOW);
    trap_unless_ours();
  }

  void install() {
    const sock_fprog program{size_, steps_};
    raw_call(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0, 0);
    if (kernel(SYS_seccomp, SECCOMP_SET_MODE_FILTER, kSpecAllow, &program) == -EINVAL) {
      kernel(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program);
    }
  }

 private:
  static constexpr uint8_t kToTrap = 255;  // a jump that is filled in at the end

  static uint32_t argument(int index) { return offsetof(seccomp_data, args) + index * sizeof(uint64_t); }
  void add(uint16_t code, uint32_t value, uint8_t yes = 0, uint8_t no = 0) { steps_[size_++] = {code, yes, no, value}; }
  void load(uint32_t offset) { add(BPF_LD | BPF_W | BPF_ABS, offset); }
  void trap_if(uint16_t test, uint32_t value) { add(BPF_JMP | test, value, kToTrap, 0); }

  void trap_changes() {
    for (const int number : kEntryCalls) trap_if(BPF_JEQ, number);
    for (const AttributeCall& call : kAttributeCalls) trap_if(BPF_JEQ, call.number);
    trap_if_writing(SYS_openat, 2);
#ifdef __x86_64__
    trap_if_writing(SYS_open, 1);
#endif
  }

  void trap_if_writing(int number, int flags) {
    add(BPF_JMP | BPF_JEQ, number, 0, 3);
    load(argument(flags));
    trap_if(BPF_JSET, kWritingFlags);
    add(BPF_RET, SECCOMP_RET_ALLOW);
  }

  void trap_unless_ours() {
    for (int index = 0; index < size_; ++index) {
      if (steps_[index].jt == kToTrap) steps_[index].jt = size_ - index - 1;
    }
    load(argument(5) + sizeof(uint32_t));
    add(BPF_JMP | BPF_JEQ, kPass, 0, 5);
    load(argument(1));
    add(BPF_MISC | BPF_TAX, 0);
    load(argument(5));
    add(BPF_JMP | BPF_JEQ | BPF_X, 0, 0, 1);
    add(BPF_RET, SECCOMP_RET_ALLOW);
    add(BPF_RET, SECCOMP_RET_TRAP | kOurTrap);
  }

  sock_filter steps_[128];
  unsigned short size_ = 0;
};

bool traps() {
  has_trapped = false;
  raw_call(SYS_shmctl, -1, 0, 0, 0, 0, 0);
  return has_trapped;
}

[[noreturn]] void give_up(std::string_view reason) {
  Path message("alloclab: the script cannot be rehearsed: ", reason);
  message.add("\n");
  kernel(SYS_write, 2, message.c_str(), message.size());
  while (true) kernel(SYS_exit_group, 126);
}

// This runs before libc's own constructors, so `environ` is not set yet.
__attribute__((constructor)) void start(int count, char** arguments, char** environment) {
  const char* root = find_variable(environment, kLayerVariable);
  if (!root) return;
  struct sigaction action {};
  action.sa_sigaction = on_trap;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;
  sigaction(SIGSYS, &action, nullptr);
  const uint64_t trap_signal = uint64_t{1} << (SIGSYS - 1);
  kernel(SYS_rt_sigprocmask, SIG_UNBLOCK, &trap_signal, 0, sizeof trap_signal);
  if (!load_layer(root)) give_up("its rehearsal has ended");
  remember_library();
  note_program(count, arguments);
  if (!guards_processes()) return;
  if (!traps()) Filter().install();
  if (!traps()) give_up("this system has no seccomp filters. workload.files=direct workload.network=direct needs none");
}

}  // namespace
}  // namespace rehearsal

extern "C" __attribute__((visibility("default"))) int alloclab_rehearsal_is_active() {
  return rehearsal::is_active() && rehearsal::traps();
}
