#include "changes.hpp"

#include <linux/fs.h>
#include <sys/file.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <ctime>

#include "processes.hpp"

namespace rehearsal {
namespace {

constexpr long kWorthCopyingBytes = 64 << 20;  // for a change of attributes or a hard link

long unless_there(long result) { return result == -EEXIST ? 0 : result; }

long make_parents(std::string_view stored) {
  Path folder;
  for (size_t end = stored.find('/', layer_root().size() + 1); end != stored.npos; end = stored.find('/', end + 1)) {
    folder.cut(0).add(before(stored, end));
    if (const long error = unless_there(kernel(SYS_mkdirat, AT_FDCWD, folder.c_str(), 0777))) return error;
  }
  return 0;
}

long make_upper_parents(const Node& node) { return node.parent_in_upper ? 0 : make_parents(node.upper()); }

// Writing there, or deleting, would reach the machine's settings or another program.
bool is_the_machines(const Node& node) {
  if (is_inside(node.path(), "/proc")) return !is_own_entry_of_proc(node.path());
  return is_inside(node.path(), "/sys") || is_inside(node.path(), "/dev/mqueue");
}

// For a change that bypasses the layer.
long prepare_direct(const Node& node) {
  if (is_the_machines(node)) return refuse("", Path("a change to ", node.path()).view());
  if (const Path name = shared_memory_mark(node.path()); name.size()) mark(name);
  return 0;
}

// The job may change a folder in the view only if it could change the real one.
long prepare_parent(const Node& node) {
  if (node.direct) return prepare_direct(node);
  if (node.parent_is_real) {
    const Path parent(parent_of(node.path()), "/");
    if (const long error = kernel(SYS_faccessat, AT_FDCWD, parent.c_str(), W_OK)) return error;
  }
  return make_upper_parents(node);
}

Path scratch_path() {
  timespec now{};
  kernel(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
  Path path = in_layer("/scratch", "/");
  path.add_number(kernel(SYS_gettid)).add("-").add_number(now.tv_sec).add("-").add_number(now.tv_nsec);
  return path;
}

long hide_real(const Node& node) {
  if (node.direct || !node.parent_is_real || type_at(node.real()) < 0) return 0;
  const Path marker = in_layer("/hidden", node.path());
  if (type_at(marker.c_str()) == S_IFDIR) {
    kernel(SYS_renameat, AT_FDCWD, marker.c_str(), AT_FDCWD, scratch_path().c_str());
  }
  if (const long error = make_parents(marker.view())) return error;
  const Descriptor file(marker.c_str(), O_WRONLY | O_CREAT, 0600);
  return file.number < 0 ? file.number : 0;
}

long size_of(const Node& node) {
  struct stat status {};
  kernel(SYS_newfstatat, AT_FDCWD, node.stored(), &status, 0);
  return status.st_size;
}

// Filling the disk with a copy of a data set would harm the user's other jobs.
bool has_room(long copy, const char* original, long bytes) {
  struct statfs disk {};
  if (bytes <= kWorthCopyingBytes || kernel(SYS_fstatfs, copy, &disk)) return true;
  if (static_cast<unsigned long>(bytes) <= disk.f_bavail * disk.f_bsize / 2) return true;
  Path message("alloclab: no room to copy ", original);
  message.add(", which the script opened for writing. Open it read-only, or pass workload.files=direct\n");
  kernel(SYS_write, STDERR_FILENO, message.c_str(), message.size());
  return false;
}

long copy_file(const char* from, const char* to, bool with_contents) {
  struct stat status {};
  if (const long error = kernel(SYS_newfstatat, AT_FDCWD, from, &status, 0)) return error;
  const Descriptor copy(to, O_WRONLY | O_CREAT | O_EXCL, 0600);
  if (copy.number < 0) return copy.number;
  if (with_contents) {
    const Descriptor original(from, O_RDONLY);
    if (original.number < 0) return original.number;
    if (kernel(SYS_ioctl, copy.number, FICLONE, original.number) < 0) {
      if (!has_room(copy.number, from, status.st_size)) return -ENOSPC;
      while (const long sent = kernel(SYS_sendfile, copy.number, original.number, 0, 1 << 30)) {
        if (sent < 0 && sent != -EINTR) return sent;
      }
    }
  }
  const timespec times[] = {status.st_atim, status.st_mtim};
  kernel(SYS_utimensat, copy.number, 0, times);
  kernel(SYS_fchmod, copy.number, status.st_mode & 0777);
  return 0;
}

// Gives the layer its own copy of a regular file. The lock makes processes that do so at once share one copy.
long copy_up(const Node& node, bool with_contents) {
  if (const long error = make_upper_parents(node)) return error;
  const Descriptor lock(in_layer("/scratch", "").c_str(), O_RDONLY);
  while (kernel(SYS_flock, lock.number, LOCK_EX) == -EINTR) continue;
  long error = 0;
  if (type_at(node.upper()) != S_IFREG) {
    const Path partial = scratch_path();
    error = copy_file(node.stored(), partial.c_str(), with_contents);
    if (!error) error = kernel(SYS_renameat, AT_FDCWD, partial.c_str(), AT_FDCWD, node.upper());
    if (error) kernel(SYS_unlinkat, AT_FDCWD, partial.c_str());
  }
  kernel(SYS_flock, lock.number, LOCK_UN);
  return error;
}

long stand_in_for_file(const Node& node) {
  Path target(kMovedPrefix, node.path());
  if (node.type == S_IFLNK) read_link(node.real(), target);
  return unless_there(kernel(SYS_symlinkat, target.c_str(), AT_FDCWD, node.upper()));
}

// Gives everything at and below `node` an entry in upper/, without copying any contents.
long stand_in(const Node& node) {
  if (node.error || node.direct || node.place != Place::kReal) return node.error;
  if (const long error = make_upper_parents(node)) return error;
  if (!node.is_folder()) return stand_in_for_file(node);
  if (const long error = unless_there(kernel(SYS_mkdirat, AT_FDCWD, node.upper(), 0777))) return error;
  return for_each_entry(node, [&](const dirent64& entry) -> long {
    if (is_dots(entry.d_name)) return 0;
    return stand_in(Node(AT_FDCWD, Path(node.path(), "/").add(entry.d_name).c_str(), false));
  });
}

long check_empty(const Node& folder) {
  return for_each_entry(folder, [](const dirent64& entry) -> long { return is_dots(entry.d_name) ? 0 : -ENOTEMPTY; });
}

long check_replaceable(const Node& from, const Node& to) {
  if (from.is_folder() != to.is_folder()) return to.is_folder() ? -EISDIR : -ENOTDIR;
  return to.is_folder() ? check_empty(to) : 0;
}

bool ends_in_dots(std::string_view path) {
  path = before(path, path.find_last_not_of('/') + 1);
  return is_dots(after(path, path.rfind('/') + 1));
}

long open_unnamed(const Node& folder, int flags, int mode) {
  if (!folder.is_folder()) return folder.exists() ? -ENOTDIR : -ENOENT;
  if (const long error = make_parents(Path(folder.upper(), "/").view())) return error;
  return kernel(SYS_openat, AT_FDCWD, folder.upper(), flags, mode);
}

}  // namespace

long prepare_new(const Node& node) {
  if (node.error) return node.error;
  return node.exists() ? -EEXIST : prepare_parent(node);
}

long prepare_attributes(const Node& node, const char*& stored) {
  if (node.error || !node.exists()) return node.error ? node.error : -ENOENT;
  stored = node.is_users() ? nullptr : node.stored();
  if (stored || node.type != S_IFREG || size_of(node) > kWorthCopyingBytes) return 0;
  stored = node.upper();
  return copy_up(node, true);
}

long open_to_write(int folder, const char* path, int flags, int mode) {
  const bool must_be_new = (flags & O_CREAT) && (flags & O_EXCL);
  const Node node(folder, path, !must_be_new && !(flags & O_NOFOLLOW));
  if (node.error) return node.error;
  if (const long error = node.direct && (node.exists() || (flags & O_CREAT)) ? prepare_direct(node) : 0) return error;
  if (node.direct || (flags & O_PATH)) return kernel(SYS_openat, AT_FDCWD, node.stored(), flags, mode);
  if ((flags & O_TMPFILE) == O_TMPFILE) return open_unnamed(node, flags, mode);
  if (!node.exists()) {
    if (!(flags & O_CREAT)) return -ENOENT;
    if (node.ends_in_slash) return -EISDIR;
    if (const long error = prepare_parent(node)) return error;
  } else if (must_be_new) {
    return -EEXIST;
  } else if (node.is_users() && node.type == S_IFIFO && guards_network()) {
    return refuse("", Path("a write to the pipe ", node.path()).view());
  } else if (node.is_users() && node.type == S_IFREG && (flags & (O_ACCMODE | O_TRUNC))) {
    if (const long error = kernel(SYS_faccessat, AT_FDCWD, node.stored(), W_OK)) return error;
    if (const long error = copy_up(node, !(flags & O_TRUNC))) return error;
    return kernel(SYS_openat, AT_FDCWD, node.upper(), flags, mode);
  }
  return kernel(SYS_openat, AT_FDCWD, node.stored(), flags, mode);
}

long truncate_file(const char* path, long size) {
  const long file = open_to_write(AT_FDCWD, path, O_WRONLY | O_CLOEXEC | O_NONBLOCK | (size ? 0 : O_TRUNC), 0);
  if (file < 0) return file;
  const long result = kernel(SYS_ftruncate, file, size);
  kernel(SYS_close, file);
  return result;
}

long remove_entry(int folder, const char* path, int flags) {
  const Node node(folder, path, false);
  if (node.error || !node.exists()) return node.error ? node.error : -ENOENT;
  const bool wants_folder = flags & AT_REMOVEDIR;
  if (wants_folder != node.is_folder()) return wants_folder ? -ENOTDIR : -EISDIR;
  if (ends_in_dots(path)) return -EINVAL;
  if (node.direct) {
    if (const long error = prepare_direct(node)) return error;
    const long result = kernel(SYS_unlinkat, AT_FDCWD, node.real(), flags);
    take_mark(shared_memory_mark(node.path()));  // another program may use the name next
    return result;
  }
  if (const long error = wants_folder ? check_empty(node) : 0) return error;
  if (const long error = prepare_parent(node)) return error;
  if (const long error = hide_real(node)) return error;
  return node.in_upper ? kernel(SYS_unlinkat, AT_FDCWD, node.upper(), flags) : 0;
}

long rename_entry(int from_folder, const char* from_path, int to_folder, const char* to_path, int flags) {
  const Node from(from_folder, from_path, false);
  const Node to(to_folder, to_path, false);
  const bool exchange = flags & RENAME_EXCHANGE;
  if (from.error || to.error) return from.error ? from.error : to.error;
  if (!from.exists() || (exchange && !to.exists())) return -ENOENT;
  if (ends_in_dots(from_path) || ends_in_dots(to_path)) return -EBUSY;
  if ((flags & RENAME_NOREPLACE) && to.exists()) return -EEXIST;
  if (to.ends_in_slash && !from.is_folder()) return -ENOTDIR;
  if (from.path() == to.path()) return 0;
  if (is_inside(to.path(), from.path())) return -EINVAL;
  if (is_inside(from.path(), to.path())) return exchange ? -EINVAL : -ENOTEMPTY;
  // Stand-ins mean nothing outside the layer. Callers answer this error by copying.
  if (from.direct != to.direct && (exchange || from.is_users() || from.is_folder())) return -EXDEV;
  if (const long error = to.exists() && !exchange ? check_replaceable(from, to) : 0) return error;
  if (const long error = prepare_parent(from)) return error;
  if (const long error = prepare_parent(to)) return error;
  if (const long error = stand_in(from)) return error;
  if (const long error = hide_real(from)) return error;
  if (exchange || to.is_folder()) {
    if (const long error = stand_in(to)) return error;
    if (const long error = hide_real(to)) return error;
  }
  const char* source = from.direct ? from.real() : from.upper();
  const char* target = to.direct ? to.real() : to.upper();
  return kernel(flags ? SYS_renameat2 : SYS_renameat, AT_FDCWD, source, AT_FDCWD, target, flags);
}

long link_entry(int from_folder, const char* from_path, int to_folder, const char* to_path, int flags) {
  if ((flags & AT_EMPTY_PATH) && from_path && !*from_path) {
    return link_entry(AT_FDCWD, descriptor_link(from_folder).c_str(), to_folder, to_path, AT_SYMLINK_FOLLOW);
  }
  const Node from(from_folder, from_path, flags & AT_SYMLINK_FOLLOW);
  const Node to(to_folder, to_path, false);
  if (from.error || !from.exists()) return from.error ? from.error : -ENOENT;
  if (const long error = prepare_new(to)) return error;
  if (from.is_folder()) return -EPERM;
  if (!from.is_users()) return kernel(SYS_linkat, AT_FDCWD, from.stored(), AT_FDCWD, to.stored(), flags);
  if (to.direct) return -EXDEV;
  // A link to the real file would let the job write to it.
  const bool copies = from.type == S_IFREG && size_of(from) <= kWorthCopyingBytes;
  if (const long error = copies ? copy_up(from, true) : stand_in(from)) return error;
  return kernel(SYS_linkat, AT_FDCWD, from.upper(), AT_FDCWD, to.upper(), 0);
}

}  // namespace rehearsal
