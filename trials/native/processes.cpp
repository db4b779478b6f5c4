#include "processes.hpp"

#include <cstdlib>

#include "wrap.hpp"

namespace rehearsal {
namespace {

constexpr size_t kLongestCommand = 2000;

Path contents(const Path& file) {
  Path text;
  const Descriptor opened(file.c_str(), O_RDONLY);
  const long size = kernel(SYS_read, opened.number, text.data(), PATH_MAX - 1);
  return text.cut(size < 0 ? 0 : size);
}

// 0 if `text` does not begin with one.
long number_in(std::string_view text) {
  long number = 0;
  for (const char digit : before(text, text.find_first_not_of("0123456789"))) number = number * 10 + digit - '0';
  return number;
}

struct Process {
  explicit Process(long pid) {
    const Path file = contents(Path("/proc/").add_number(pid).add("/stat"));  // PID (NAME) STATE PARENT GROUP
    const std::string_view text = file.view();
    if (text.empty()) return;
    const size_t name_end = text.rfind(')');
    const std::string_view given = before(after(before(text, name_end), text.find('(') + 1), sizeof name - 1);
    std::memcpy(name, given.data(), given.size());
    const std::string_view numbers = after(text, name_end + sizeof ") S");
    parent = number_in(numbers);
    group = number_in(after(numbers, numbers.find(' ') + 1));
  }

  char name[16] = "";
  long parent = 0;
  long group = 0;
};

long first_process() { return number_in(contents(in_layer("/first-process", "")).view()); }

long process_behind(long descriptor) {
  const Path about = contents(Path("/proc/self/fdinfo/").add_number(descriptor));
  if (const size_t at = about.view().find("\nPid:\t"); at != std::string_view::npos) {
    return number_in(after(about.view(), at + std::strlen("\nPid:\t")));
  }
  Path folder;  // a descriptor of /proc/PID serves too
  read_link(descriptor_link(descriptor).c_str(), folder);
  return number_in(after(folder.view(), std::strlen("/proc/")));
}

Path marker_of(long signalled) { return Path("/signalled-").add_number(std::abs(signalled)); }

// The job is told that its signal was sent, and from then on that the process is gone. It may wait for that.
long hold_back_signal(long number, long target) {
  refuse("", Path("signal ").add_number(number).add(" to ").add(words_for(target).view()).view());
  mark(marker_of(target));
  return 0;
}

void note_end(int status, void* = nullptr) {
  Path entry("end ");
  entry.add_number(kernel(SYS_getpid)).add(" ").add_number(status & 0xff);
  add_to_list("/programs", {entry.c_str(), entry.size() + 1});
}

}  // namespace

void note_program(int count, char** arguments) {
  const Descriptor first(in_layer("/first-process", "").c_str(), O_WRONLY | O_CREAT | O_EXCL, 0600);
  const Path pid = Path().add_number(kernel(SYS_getpid));
  if (first.number >= 0) kernel(SYS_write, first.number, pid.c_str(), pid.size());

  Path entry("start ", pid.view());
  entry.add(" ").add_number(kernel(SYS_getppid)).add(" ");
  for (int index = 0; index < count && entry.size() < kLongestCommand; ++index) {
    entry.add(index ? "\x1f" : "").add(before(arguments[index], kLongestCommand));
  }
  add_to_list("/programs", {entry.view().data(), entry.size() + 1});
  on_exit(note_end, nullptr);
}

bool is_own_process(long pid) {
  const long first = first_process();
  // A parent may end during the walk, which then finds nothing. By the second, the orphan has been adopted.
  for (int walk = 0; walk < 2; ++walk) {
    for (long parent = Process(pid).parent; parent; parent = Process(parent).parent) {
      if (parent == first) return true;
    }
  }
  return pid == first || kernel(SYS_kill, pid, 0) == -ESRCH;
}

bool is_own_entry_of_proc(std::string_view path) {
  const long pid = number_in(after(path, std::strlen("/proc/")));
  return pid && is_own_process(pid);
}

bool may_affect(long target) {
  if (target == kEveryProcess) return false;
  if (target > 0) {
    const bool is_our_thread = kernel(SYS_tgkill, kernel(SYS_getpid), target, 0) == 0;
    return is_our_thread || (target != first_process() && is_own_process(target));
  }
  const Descriptor all("/proc", O_RDONLY | O_DIRECTORY);
  const auto is_anothers_member = [&](const dirent64& entry) -> long {
    const long pid = number_in(entry.d_name);
    return pid && Process(pid).group == -target && !may_affect(pid);
  };
  return for_each_stored(all.number, is_anothers_member) == 0;
}

Path words_for(long target) {
  if (target == kEveryProcess) return Path("every process");
  if (target < 0) return Path("process group ").add_number(-target);
  return Path("process ").add_number(target).add(" (").add(Process(target).name).add(")");
}

long send_signal(long number, const long* arguments) {
  const bool names_a_thread_too = number == SYS_tgkill || number == SYS_rt_tgsigqueueinfo;
  const int signal = static_cast<int>(arguments[names_a_thread_too ? 2 : 1]);
  long target = static_cast<int>(arguments[0]);
  if (number == kPidfdSendSignal) {
    if (!(target = process_behind(target))) return call_with(number, arguments);  // which fails
  } else if (target == 0) {
    target = -kernel(SYS_getpgid, 0);
  }
  if (signal == 0) return is_marked(marker_of(target)) ? -ESRCH : call_with(number, arguments);
  return may_affect(target) ? call_with(number, arguments) : hold_back_signal(signal, target);
}

}  // namespace rehearsal

// A shell may end this way, and so may Python. Neither runs its exit handlers then.
WRAP(void, _exit, (int status)) {
  if (rehearsal::is_active()) rehearsal::note_end(status);
  while (true) rehearsal::kernel(SYS_exit_group, status);
}
