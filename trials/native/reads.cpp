// libc's calls that read a file, its attributes or its name.
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "changes.hpp"
#include "controls.hpp"
#include "wrap.hpp"

using namespace rehearsal;

namespace {

bool follows(long flags) { return !(flags & AT_SYMLINK_NOFOLLOW); }

// An open that writes goes to libc as it is, and is trapped.
template <class Open>
int open_in_view(int folder, const char* path, int flags, Open open) {
  if (flags & kWritingFlags) {
    if ((flags & O_ACCMODE) != O_WRONLY && !(flags & O_TRUNC)) note_read(folder, path);
    return open(path);
  }
  return Redirect(folder, path, !(flags & O_NOFOLLOW)).then(-1, open);
}

template <class Open>
FILE* open_stream(const char* path, const char* mode, Open open) {
  if (*mode == 'r') note_read(AT_FDCWD, path);
  if (*mode != 'r' || std::strchr(mode, '+')) return open(path);
  return Redirect(AT_FDCWD, path).then<FILE*>(nullptr, open);
}

int stat_in_view(int folder, const char* path, struct stat* status, int flags) {
  const Redirect redirect(folder, path, follows(flags));
  if (redirect.error) return as_libc(redirect.error);
  if (const long error = kernel(SYS_newfstatat, folder, redirect.path, status, flags)) return as_libc(error);
  // Python looks for a new module only in a folder whose time has changed.
  const Node& node = redirect.node;
  struct stat upper {};
  if (node.place == Place::kReal && node.in_upper && !kernel(SYS_newfstatat, AT_FDCWD, node.upper(), &upper, 0)) {
    status->st_mtim = upper.st_mtim;
  }
  return 0;
}

ssize_t read_link_in_view(int folder, const char* path, char* buffer, size_t size) {
  const Redirect redirect(folder, path, false);
  if (redirect.error) return as_libc(redirect.error);
  char stored[PATH_MAX];
  const long length = kernel(SYS_readlinkat, folder, redirect.path, stored, sizeof stored);
  if (length < 0) return as_libc(length);
  const std::string_view target = before(as_seen({stored, static_cast<size_t>(length)}), size);
  std::memcpy(buffer, target.data(), target.size());
  return target.size();
}

// Into `buffer`, or into new memory if that is null.
char* hand_over(std::string_view path, char* buffer, size_t size) {
  if (size <= path.size()) {
    errno = ERANGE;
    return nullptr;
  }
  if (!buffer && !(buffer = static_cast<char*>(std::malloc(size)))) return nullptr;
  std::memcpy(buffer, path.data(), path.size());
  buffer[path.size()] = '\0';
  return buffer;
}

// Not inlined, so that futex calls do not pay for its stack.
__attribute__((noinline)) long call_in_view(long number, long* arguments, int path, bool follow) {
  const Redirect redirect(path ? arguments[0] : AT_FDCWD, reinterpret_cast<const char*>(arguments[path]), follow);
  if (redirect.error) return as_libc(redirect.error);
  arguments[path] = reinterpret_cast<long>(redirect.path);
  return as_libc(raw_call(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], 0));
}

}  // namespace

#define WRAP_OPEN(name, at_name, checked_name, checked_at_name)                                                   \
  WRAP(int, name, (const char* path, int flags, ...)) {                                                           \
    va_list more;                                                                                                 \
    va_start(more, flags);                                                                                        \
    const int mode = va_arg(more, int);                                                                           \
    va_end(more);                                                                                                 \
    return open_in_view(AT_FDCWD, path, flags, [&](const char* at) { return NEXT(name)(at, flags, mode); });      \
  }                                                                                                               \
  WRAP(int, at_name, (int folder, const char* path, int flags, ...)) {                                            \
    va_list more;                                                                                                 \
    va_start(more, flags);                                                                                        \
    const int mode = va_arg(more, int);                                                                           \
    va_end(more);                                                                                                 \
    return open_in_view(folder, path, flags, [&](const char* at) { return NEXT(at_name)(folder, at, flags, mode); }); \
  }                                                                                                               \
  WRAP(int, checked_name, (const char* path, int flags)) { return wrapped_##name(path, flags, 0); }               \
  WRAP(int, checked_at_name, (int folder, const char* path, int flags)) {                                         \
    return wrapped_##at_name(folder, path, flags, 0);                                                             \
  }
WRAP_OPEN(open, openat, __open_2, __openat_2)
WRAP_OPEN(open64, openat64, __open64_2, __openat64_2)

#define WRAP_STREAMS(name, again_name)                                                           \
  WRAP(FILE*, name, (const char* path, const char* mode)) {                                      \
    return open_stream(path, mode, [&](const char* at) { return NEXT(name)(at, mode); });        \
  }                                                                                              \
  WRAP(FILE*, again_name, (const char* path, const char* mode, FILE* stream)) {                  \
    return open_stream(path, mode, [&](const char* at) { return NEXT(again_name)(at, mode, stream); }); \
  }
WRAP_STREAMS(fopen, freopen)
WRAP_STREAMS(fopen64, freopen64)

// Programs built for glibc before 2.33 call the second name, with a version first.
#define WRAP_STAT(name, old_name, flags)                                                                    \
  WRAP(int, name, (const char* path, struct stat* status)) { return stat_in_view(AT_FDCWD, path, status, flags); } \
  WRAP(int, old_name, (int, const char* path, struct stat* status)) { return wrapped_##name(path, status); }
WRAP_STAT(stat, __xstat, 0)
WRAP_STAT(stat64, __xstat64, 0)
WRAP_STAT(lstat, __lxstat, AT_SYMLINK_NOFOLLOW)
WRAP_STAT(lstat64, __lxstat64, AT_SYMLINK_NOFOLLOW)

#define WRAP_STAT_AT(name, old_name)                                                       \
  WRAP(int, name, (int folder, const char* path, struct stat* status, int flags)) {        \
    return stat_in_view(folder, path, status, flags);                                      \
  }                                                                                        \
  WRAP(int, old_name, (int, int folder, const char* path, struct stat* status, int flags)) { \
    return stat_in_view(folder, path, status, flags);                                      \
  }
WRAP_STAT_AT(fstatat, __fxstatat)
WRAP_STAT_AT(fstatat64, __fxstatat64)

// `parameters` include `path`, and `arguments` pass on `at` in its place.
#define WRAP_READ(result, name, parameters, folder, follow, arguments)                                      \
  WRAP(result, name, parameters) {                                                                          \
    return Redirect(folder, path, follow).then<result>(-1, [&](const char* at) { return NEXT(name) arguments; }); \
  }
WRAP_READ(int, statx, (int folder, const char* path, int flags, unsigned mask, void* status), folder, follows(flags),
          (folder, at, flags, mask, status))
WRAP_READ(int, faccessat, (int folder, const char* path, int mode, int flags), folder, follows(flags),
          (folder, at, mode, flags))
WRAP_READ(int, access, (const char* path, int mode), AT_FDCWD, true, (at, mode))
WRAP_READ(int, eaccess, (const char* path, int mode), AT_FDCWD, true, (at, mode))
WRAP_READ(int, euidaccess, (const char* path, int mode), AT_FDCWD, true, (at, mode))
WRAP_READ(int, chdir, (const char* path), AT_FDCWD, true, (at))
WRAP_READ(int, statfs, (const char* path, void* status), AT_FDCWD, true, (at, status))
WRAP_READ(int, statfs64, (const char* path, void* status), AT_FDCWD, true, (at, status))
WRAP_READ(int, statvfs, (const char* path, void* status), AT_FDCWD, true, (at, status))
WRAP_READ(int, statvfs64, (const char* path, void* status), AT_FDCWD, true, (at, status))
WRAP_READ(long, pathconf, (const char* path, int name), AT_FDCWD, true, (at, name))
WRAP_READ(int, inotify_add_watch, (int watcher, const char* path, uint32_t mask), AT_FDCWD, true, (watcher, at, mask))
WRAP_READ(ssize_t, getxattr, (const char* path, const char* name, void* value, size_t size), AT_FDCWD, true,
          (at, name, value, size))
WRAP_READ(ssize_t, lgetxattr, (const char* path, const char* name, void* value, size_t size), AT_FDCWD, false,
          (at, name, value, size))
WRAP_READ(ssize_t, listxattr, (const char* path, char* names, size_t size), AT_FDCWD, true, (at, names, size))
WRAP_READ(ssize_t, llistxattr, (const char* path, char* names, size_t size), AT_FDCWD, false, (at, names, size))

WRAP(ssize_t, readlink, (const char* path, char* buffer, size_t size)) {
  return read_link_in_view(AT_FDCWD, path, buffer, size);
}
WRAP(ssize_t, __readlink_chk, (const char* path, char* buffer, size_t size, size_t)) {
  return read_link_in_view(AT_FDCWD, path, buffer, size);
}
WRAP(ssize_t, readlinkat, (int folder, const char* path, char* buffer, size_t size)) {
  return read_link_in_view(folder, path, buffer, size);
}
WRAP(ssize_t, __readlinkat_chk, (int folder, const char* path, char* buffer, size_t size, size_t)) {
  return read_link_in_view(folder, path, buffer, size);
}

WRAP(char*, realpath, (const char* path, char* buffer)) {
  const Redirect redirect(AT_FDCWD, path);
  char resolved[PATH_MAX];
  return redirect.then<char*>(nullptr, [&](const char*) -> char* {
    const char* found = redirect.node.diverted ? redirect.node.real() : NEXT(realpath)(path, resolved);
    return found ? hand_over(found, buffer, std::strlen(found) + 1) : nullptr;
  });
}
WRAP(char*, __realpath_chk, (const char* path, char* buffer, size_t)) { return wrapped_realpath(path, buffer); }
WRAP(char*, canonicalize_file_name, (const char* path)) { return wrapped_realpath(path, nullptr); }

WRAP(char*, getcwd, (char* buffer, size_t size)) {
  char stored[PATH_MAX];
  if (!NEXT(getcwd)(stored, sizeof stored)) return NEXT(getcwd)(buffer, size);
  const std::string_view path = as_seen(stored);
  return hand_over(path, buffer, buffer || size ? size : path.size() + 1);
}
WRAP(char*, __getcwd_chk, (char* buffer, size_t size, size_t)) { return wrapped_getcwd(buffer, size); }
WRAP(char*, get_current_dir_name, ()) { return wrapped_getcwd(nullptr, 0); }

// Rust and libuv reach the newer calls this way, and chrt the scheduler.
WRAP(long, syscall, (long number, ...)) {
  long a[6];
  va_list more;
  va_start(more, number);
  for (long& argument : a) argument = va_arg(more, long);
  va_end(more);
  constexpr long kStatxFlags = 2, kFaccessat2 = 439;
  switch (number) {
    case SYS_tgkill:
    case SYS_sched_setaffinity:
    case SYS_sched_setscheduler:
    case SYS_sched_setparam:
    case SYS_prlimit64: return as_libc(make_untrapped_call(number, a));
    case SYS_statx: return call_in_view(number, a, 1, follows(a[kStatxFlags]));
    case SYS_newfstatat:
    case kFaccessat2: return call_in_view(number, a, 1, follows(a[3]));
    case SYS_faccessat: return call_in_view(number, a, 1, true);
    case SYS_readlinkat: return call_in_view(number, a, 1, false);
    case SYS_openat:
      if (!(a[2] & kWritingFlags)) return call_in_view(number, a, 1, !(a[2] & O_NOFOLLOW));
      break;
#ifdef __x86_64__
    case SYS_stat:
    case SYS_access: return call_in_view(number, a, 0, true);
    case SYS_lstat:
    case SYS_readlink: return call_in_view(number, a, 0, false);
    case SYS_open:
      if (!(a[1] & kWritingFlags)) return call_in_view(number, a, 0, !(a[1] & O_NOFOLLOW));
      break;
#endif
  }
  // Not through NEXT: an allocator that calls this would be re-entered by dlsym.
  const long result = raw_call(number, a[0], a[1], a[2], a[3], a[4], a[5]);
  constexpr long kLastErrno = 4095;
  return result >= -kLastErrno ? as_libc(result) : result;
}
