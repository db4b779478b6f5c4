// Starting programs and loading libraries: they may be the job's own work, and every child needs this library.
#include <alloca.h>
#include <spawn.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "changes.hpp"
#include "wrap.hpp"

using namespace rehearsal;

namespace {

constexpr std::string_view kPreload = "LD_PRELOAD=", kPythonPath = "PYTHONPATH=";
constexpr std::string_view kStartupFolder = "ALLOCLAB_STARTUP_FOLDER=";
const char* library = "";

using Strings = char* const*;

// Calls `start` with the environment, and the probe's folder first on its PYTHONPATH: a job's shell may replace that.
template <class Start>
auto with_probe(Strings given, Start start) {
  const char* folder = find_variable(given, kStartupFolder);
  const char* paths = find_variable(given, kPythonPath);
  if (!folder || (paths && starts_with(paths, folder))) return start(given);
  size_t count = 0;
  while (given[count]) ++count;
  auto** environment = static_cast<char**>(alloca((count + 2) * sizeof(char*)));
  char** end = environment;
  for (size_t index = 0; index < count; ++index) {
    if (!starts_with(given[index], kPythonPath)) *end++ = given[index];
  }
  char* entry = static_cast<char*>(alloca(kPythonPath.size() + std::strlen(folder) + (paths ? std::strlen(paths) : 0) + 2));
  char* rest = stpcpy(stpcpy(entry, kPythonPath.data()), folder);
  if (paths && *paths) stpcpy(stpcpy(rest, ":"), paths);
  *end++ = entry;
  *end = nullptr;
  return start(environment);
}

// Calls `start` with the environment, plus what makes a child join the rehearsal. No heap: this runs after vfork.
template <class Start>
auto with_rehearsal(Strings given, Start start) {
  const char* preload = find_variable(given, kPreload);
  const bool has_library = preload && std::strstr(preload, library);
  const bool has_layer = find_variable(given, kLayerVariable);
  if (!is_active() || (has_library && has_layer)) return with_probe(given, start);
  size_t count = 0;
  while (given && given[count]) ++count;
  auto** environment = static_cast<char**>(alloca((count + 3) * sizeof(char*)));
  char** end = environment;
  for (size_t index = 0; index < count; ++index) {
    if (has_library || !starts_with(given[index], kPreload)) *end++ = given[index];
  }
  Path preload_entry(kPreload, library);
  if (preload) preload_entry.add(":").add(preload);
  Path layer_entry(kLayerVariable, layer_root());
  if (!has_library) *end++ = preload_entry.data();
  if (!has_layer) *end++ = layer_entry.data();
  *end = nullptr;
  return with_probe(environment, start);
}

// Searches PATH in the view. A name that is not found is left for libc to report.
Path find_program(const char* name) {
  const char* variable = std::getenv("PATH");
  if (!guards_files() || !variable || std::strchr(name, '/')) return Path(name);
  for (std::string_view rest = variable; !rest.empty();) {
    const std::string_view folder = before(rest, rest.find(':'));
    rest = after(rest, folder.size() + 1);
    Path candidate(folder.empty() ? "." : folder, "/");
    const Node node(AT_FDCWD, candidate.add(name).c_str(), true);
    if (!node.error && node.type == S_IFREG && !kernel(SYS_faccessat, AT_FDCWD, node.stored(), X_OK)) return candidate;
  }
  return Path(name);
}

template <class Start>
int start_program(const char* path, Strings environment, Start start) {
  const bool is_bare_name = !std::strchr(path, '/');
  const Redirect program(AT_FDCWD, path);
  if (program.error && !is_bare_name) return as_libc(program.error);
  return with_rehearsal(environment, [&](Strings whole) { return start(program.error ? path : program.path, whole); });
}

// Calls `start` with execl's arguments as an array, and with `more` just past them.
template <class Start>
int with_arguments(const char* first, va_list more, Start start) {
  size_t count = 1;
  va_list counting;
  va_copy(counting, more);
  while (va_arg(counting, char*)) ++count;
  va_end(counting);
  auto** arguments = static_cast<char**>(alloca((count + 1) * sizeof(char*)));
  arguments[0] = const_cast<char*>(first);
  for (size_t index = 1; index <= count; ++index) arguments[index] = va_arg(more, char*);
  return start(arguments, more);
}

// system and popen read `environ` themselves.
void restore_environment() {
  with_rehearsal(environ, [](Strings whole) {
    if (whole == environ || !is_active()) return;
    setenv("LD_PRELOAD", find_variable(whole, kPreload), 1);
    setenv("ALLOCLAB_REHEARSAL", find_variable(whole, kLayerVariable), 1);
  });
}

// Files that were opened for a posix_spawn, to be closed with its actions.
struct OpenedFile {
  std::atomic<void*> actions;
  int descriptor;
};
OpenedFile opened_files[64];

__attribute__((noinline)) const char* library_in_view(const char* path) {
  static thread_local char stored[PATH_MAX];
  if (!path || !std::strchr(path, '/') || std::strchr(path, '$')) return path;
  const Redirect redirect(AT_FDCWD, path);
  if (!redirect.node.diverted || redirect.node.error) return path;
  return std::strcpy(stored, redirect.node.stored());
}

}  // namespace

void rehearsal::remember_library() {
  Dl_info info;
  if (dladdr(&library, &info)) library = info.dli_fname;
}

WRAP(int, execve, (const char* path, Strings arguments, Strings environment)) {
  return start_program(path, environment, [&](const char* at, Strings whole) -> int {
    return as_libc(kernel(SYS_execve, at, arguments, whole));
  });
}
WRAP(int, execvpe, (const char* name, Strings arguments, Strings environment)) {
  return start_program(find_program(name).c_str(), environment,
                       [&](const char* at, Strings whole) { return NEXT(execvpe)(at, arguments, whole); });
}
WRAP(int, fexecve, (int file, Strings arguments, Strings environment)) {
  return with_rehearsal(environment, [&](Strings whole) { return NEXT(fexecve)(file, arguments, whole); });
}
WRAP(int, execv, (const char* path, Strings arguments)) { return wrapped_execve(path, arguments, environ); }
WRAP(int, execvp, (const char* name, Strings arguments)) { return wrapped_execvpe(name, arguments, environ); }

#define WRAP_LISTED(name, call)                                                                          \
  WRAP(int, name, (const char* path, const char* first, ...)) {                                          \
    va_list all;                                                                                         \
    va_start(all, first);                                                                                \
    const int result = with_arguments(first, all, [&](Strings arguments, [[maybe_unused]] va_list more) { \
      return call;                                                                                       \
    });                                                                                                  \
    va_end(all);                                                                                         \
    return result;                                                                                       \
  }
WRAP_LISTED(execl, wrapped_execv(path, arguments))
WRAP_LISTED(execlp, wrapped_execvp(path, arguments))
WRAP_LISTED(execle, wrapped_execve(path, arguments, va_arg(more, Strings)))

#define WRAP_SPAWN(name, program)                                                                                \
  WRAP(int, name, (pid_t* child, const char* path, void* actions, void* options, Strings arguments, Strings given)) { \
    const int result = start_program(program, given, [&](const char* at, Strings whole) {                        \
      return NEXT(name)(child, at, actions, options, arguments, whole);                                          \
    });                                                                                                          \
    return result < 0 ? errno : result;                                                                          \
  }
WRAP_SPAWN(posix_spawn, path)
WRAP_SPAWN(posix_spawnp, find_program(path).c_str())

// libc carries out these actions with all signals blocked, where a trap would kill. So a file to write is opened now.
WRAP(int, posix_spawn_file_actions_addopen,
     (posix_spawn_file_actions_t* actions, int descriptor, const char* path, int flags, mode_t mode)) {
  if (!guards_files() || !(flags & kWritingFlags)) {
    return NEXT(posix_spawn_file_actions_addopen)(actions, descriptor, Redirect(AT_FDCWD, path).path, flags, mode);
  }
  const long opened = open_to_write(AT_FDCWD, path, flags | O_CLOEXEC, mode);
  if (opened < 0) return -opened;
  constexpr int kAboveOtherActions = 256;
  const long file = kernel(SYS_fcntl, opened, F_DUPFD_CLOEXEC, kAboveOtherActions);
  kernel(SYS_close, opened);
  if (file < 0) return -file;
  for (OpenedFile& slot : opened_files) {
    void* unused = nullptr;
    if (!slot.actions.compare_exchange_strong(unused, actions)) continue;
    slot.descriptor = file;
    break;
  }
  return posix_spawn_file_actions_adddup2(actions, file, descriptor);
}

WRAP(int, posix_spawn_file_actions_destroy, (posix_spawn_file_actions_t* actions)) {
  for (OpenedFile& slot : opened_files) {
    if (slot.actions != actions) continue;
    kernel(SYS_close, slot.descriptor);
    slot.actions = nullptr;
  }
  return NEXT(posix_spawn_file_actions_destroy)(actions);
}

WRAP(int, posix_spawn_file_actions_addchdir_np, (void* actions, const char* path)) {
  return NEXT(posix_spawn_file_actions_addchdir_np)(actions, Redirect(AT_FDCWD, path).path);
}

WRAP(int, system, (const char* command)) {
  restore_environment();
  return NEXT(system)(command);
}

WRAP(FILE*, popen, (const char* command, const char* mode)) {
  restore_environment();
  return NEXT(popen)(command, mode);
}

// This must stay a tail call: dlopen searches the run path of the library that its return address is in.
WRAP(void*, dlopen, (const char* path, int flags)) { return NEXT(dlopen)(library_in_view(path), flags); }
