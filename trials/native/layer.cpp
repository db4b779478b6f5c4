// Resolves a path in the view, one name at a time, as the kernel would.
#include "layer.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>

#include <atomic>

namespace rehearsal {
namespace {

constexpr int kMostLinks = 40;  // the kernel's own limit
constexpr size_t kMostOwnFolders = 32;

// Plain data, since constructors of globals may run after the layer is loaded.
char upper_text[PATH_MAX];
std::string_view upper_folder;
std::string_view own_folders[kMostOwnFolders];
bool files_are_guarded, network_is_guarded;

// Hashes of paths known to be real folders. The job cannot change those, and it saves most of an import's look-ups.
std::atomic<uint64_t> real_folders[4096];
std::atomic<uint64_t> noted_reads[4096];

long real_type(const char* path, bool is_last) {
  const uint64_t hash = hash_of(path);
  auto& slot = real_folders[hash % std::size(real_folders)];
  if (!is_last && slot.load(std::memory_order_relaxed) == hash) return S_IFDIR;
  const long type = type_at(path);
  if (type == S_IFDIR) slot.store(hash, std::memory_order_relaxed);
  return type;
}

std::string_view own_folder_around(std::string_view path) {
  for (const std::string_view folder : own_folders) {
    if (folder.empty() || is_inside(path, folder)) return folder;
  }
  return {};
}

// Libraries' shared memory needs RAM, so it bypasses the layer. What another program made there does not.
bool is_own_shared_memory(std::string_view path) {
  const Path name = shared_memory_mark(path);
  return name.size() && (type_at(Path(path).c_str()) == -ENOENT || is_marked(name));
}

bool is_direct(std::string_view path) {
  if (is_inside(path, "/proc") || is_inside(path, "/sys") || !own_folder_around(path).empty()) return true;
  if (is_inside(path, "/dev/shm")) return is_own_shared_memory(path);
  return starts_with(path, "/dev/");
}

// A link in /proc to a pipe, to a deleted file, or to a file that is open for writing already.
bool only_kernel_can_follow(const char* link, std::string_view target) {
  if (!starts_with(link, "/proc/")) return false;
  if (!starts_with(target, "/")) return target.find(':') != target.npos;
  struct stat status {};
  kernel(SYS_newfstatat, AT_FDCWD, link, &status, AT_SYMLINK_NOFOLLOW);
  const bool is_writable_descriptor = std::strstr(link, "/fd/") && (status.st_mode & S_IWUSR);
  return is_writable_descriptor || target.find(" (deleted)") != target.npos;
}

long folder_path(int folder, Path& path) {
  if (folder != AT_FDCWD) {
    if (read_link(descriptor_link(folder).c_str(), path)) return -EBADF;
    return starts_with(path.view(), "/") ? 0 : -ENOTDIR;
  }
  const long size = kernel(SYS_getcwd, path.data(), PATH_MAX);
  if (size < 0) return size;
  return starts_with(path.cut(size - 1).view(), "/") ? 0 : -ENOENT;
}

}  // namespace

bool load_layer(const char* root) {
  const Descriptor list(Path(root, "/direct").c_str(), O_RDONLY);
  const long size = kernel(SYS_lseek, list.number, 0, SEEK_END);
  // Mapped, so that /proc shows which processes are the job's, whatever they do to their environment or their parents.
  const long text = size > 0 ? raw_call(SYS_mmap, 0, size, PROT_READ, MAP_PRIVATE, list.number, 0) : -1;
  if (text < 0) return false;
  size_t count = 0;
  for (long offset = 0; offset < size; offset += own_folders[count++].size() + 1) {
    if (count == kMostOwnFolders) return false;
    own_folders[count] = reinterpret_cast<const char*>(text + offset);
  }
  upper_folder = std::strcpy(upper_text, Path(root, "/upper").c_str());
  files_are_guarded = type_at(Path(root, "/guards-files").c_str()) > 0;
  network_is_guarded = type_at(Path(root, "/guards-network").c_str()) > 0;
  return true;
}

bool is_active() { return !upper_folder.empty(); }
bool guards_files() { return files_are_guarded; }
bool guards_network() { return network_is_guarded; }
std::string_view upper_root() { return upper_folder; }
std::string_view layer_root() { return parent_of(upper_folder); }

Path in_layer(std::string_view tree, std::string_view path) {
  Path stored(layer_root(), tree);
  stored.add(path);
  return stored;
}

void add_to_list(std::string_view list, std::string_view entry) {
  const Descriptor file(in_layer(list, "").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  kernel(SYS_write, file.number, entry.data(), entry.size());
}

void note_read(int folder, const char* path) {
  Path whole;
  if (!is_active() || !path || !*path || (*path != '/' && folder_path(folder, whole))) return;
  if (*path != '/') whole.add("/");
  const std::string_view seen = as_seen(whole.add(path).view());
  const uint64_t hash = hash_of(seen);
  if (whole.too_long() || is_direct(seen) || noted_reads[hash % std::size(noted_reads)].exchange(hash) == hash) return;
  add_to_list("/reads", {seen.data(), seen.size() + 1});
}

void mark(const Path& name) { const Descriptor file(in_layer("/marks", name.view()).c_str(), O_WRONLY | O_CREAT, 0600); }
bool is_marked(const Path& name) { return type_at(in_layer("/marks", name.view()).c_str()) == S_IFREG; }
bool take_mark(const Path& name) { return !kernel(SYS_unlinkat, AT_FDCWD, in_layer("/marks", name.view()).c_str()); }

// People keep data in /dev/shm too.
Path shared_memory_mark(std::string_view path) {
  if (parent_of(path) != "/dev/shm") return Path();
  const std::string_view name = after(path, sizeof "/dev/shm");
  for (const char* start : {"sem.", "torch_", "psm_", "pym-", "nccl-", "cuda.", "__KMP_"}) {
    if (starts_with(name, start)) return Path("/dev_shm-", name);
  }
  return Path();
}

long refuse(std::string_view port_name, std::string_view what) {
  char program[16] = "";
  kernel(SYS_prctl, PR_GET_NAME, program);
  add_to_list("/refused", Path(port_name, "\t").add(what).add(", by ").add(program).add("\n").view());
  return -ENONET;
}

std::string_view as_seen(std::string_view stored) {
  if (!is_active() || !is_inside(stored, upper_folder)) return stored;
  return stored == upper_folder ? "/" : after(stored, upper_folder.size());
}

long read_link(const char* link, Path& target) {
  const long size = kernel(SYS_readlinkat, AT_FDCWD, link, target.data(), PATH_MAX - 1);
  target.cut(size < 0 ? 0 : size);
  return size < 0 ? size : 0;
}

Path descriptor_link(int descriptor) {
  Path link("/proc/self/fd/");
  link.add_number(static_cast<unsigned>(descriptor));
  return link;
}

bool is_own_folder(std::string_view parent, std::string_view name) {
  for (const std::string_view folder : own_folders) {
    if (folder.empty()) break;
    if (parent_of(folder) == parent && after(folder, parent.size() + 1) == name) return true;
  }
  return false;
}

bool holds_own_folder(std::string_view parent) {
  for (const std::string_view folder : own_folders) {
    if (!folder.empty() && parent_of(folder) == parent) return true;
  }
  return false;
}

Node::Node(int folder, const char* path, bool follow) : upper_(upper_folder) {
  Path pending;
  if (!path || !*path) {
    error = path ? -ENOENT : -EFAULT;
    return;
  }
  if (*path != '/') {
    if ((error = folder_path(folder, pending))) return;
    pending.add("/");
  }
  pending.add(path);
  bool again = true;
  for (int links = 0; again && !error;) {
    again = false;
    error = pending.too_long() ? -ENAMETOOLONG : walk(pending, follow, again);
    if (again && type == S_IFLNK && ++links > kMostLinks) error = -ELOOP;
  }
}

const char* Node::stored() const {
  if (direct || place == Place::kReal) return real();
  return place == Place::kMoved ? moved_.c_str() + kMovedPrefix.size() : upper();
}

// Walks `pending` from the root. At a link or "..", it rewrites `pending` and asks to go again.
long Node::walk(Path& pending, bool follow, bool& again) {
  std::string_view rest = as_seen(pending.view());
  diverted |= rest.size() != pending.size();
  upper_.cut(upper_folder.size());
  place = Place::kReal;
  type = S_IFDIR;
  direct = false;
  in_upper = has_hidden_ = true;
  // Alloclab's folders can be reached even after the job deleted one above them.
  if (const std::string_view own = own_folder_around(rest); !own.empty()) {
    upper_.add(parent_of(own));
    rest = after(rest, parent_of(own).size());
  }
  while (true) {
    rest = after(rest, rest.find_first_not_of('/'));
    if (rest.empty()) return ends_in_slash && exists() && !is_folder() ? -ENOTDIR : 0;
    if (!is_folder()) return exists() ? -ENOTDIR : -ENOENT;
    const std::string_view name = before(rest, rest.find('/'));
    rest = after(rest, name.size());
    const bool is_last = rest.find_first_not_of('/') == rest.npos;
    ends_in_slash = is_last && !rest.empty();
    if (name == ".") continue;
    if (name == "..") {
      again = true;
      return restart(pending, parent_of(path()), rest);
    }
    if (upper_.add("/").add(name).too_long()) return -ENAMETOOLONG;
    if (path() == upper_folder) {
      again = diverted = true;
      return restart(pending, "", rest);
    }
    if (const long failure = step(is_last)) return failure;
    if (type != S_IFLNK || (rest.empty() && !follow)) continue;
    Path target;
    if (const long failure = read_link(stored(), target)) return failure;
    if (direct && only_kernel_can_follow(real(), target.view())) {
      upper_.add(rest);
      type = S_IFREG;
      return 0;
    }
    again = true;
    if (starts_with(target.view(), "/")) return restart(pending, target.view(), rest);
    return restart(pending, Path(parent_of(path()), "/").add(target.view()).view(), rest);
  }
}

long Node::restart(Path& pending, std::string_view start, std::string_view rest) {
  const Path whole(start, rest);
  pending.cut(0).add(whole.view());
  return whole.too_long() ? -ENAMETOOLONG : 0;
}

// Looks up the name that was just added, given the state of its folder.
long Node::step(bool is_last) {
  direct = is_direct(path());
  parent_is_real = place == Place::kReal;
  parent_in_upper = in_upper && !direct;
  const long upper_type = parent_in_upper ? type_at(upper()) : -ENOENT;
  if (upper_type < 0 && upper_type != -ENOENT) return upper_type;
  in_upper = upper_type > 0;

  // A folder with hidden entries always has its counterpart in upper/.
  const bool may_be_hidden = has_hidden_ && parent_in_upper && parent_is_real;
  const long marker = may_be_hidden ? type_at(in_layer("/hidden", path()).c_str()) : -ENOENT;
  has_hidden_ = marker == S_IFDIR;
  diverted |= marker == S_IFREG;

  const bool shows_real = direct || (parent_is_real && marker != S_IFREG && (!in_upper || upper_type == S_IFDIR));
  type = shows_real ? real_type(real(), is_last || direct) : -ENOENT;
  if (in_upper && type != S_IFDIR) {
    diverted = true;
    place = Place::kUpper;
    type = upper_type;
    if (type == S_IFLNK && !read_link(upper(), moved_) && starts_with(moved_.view(), kMovedPrefix)) {
      place = Place::kMoved;
      type = type_at(stored());
    }
    return type < 0 ? type : 0;
  }
  place = type > 0 ? Place::kReal : Place::kMissing;
  return type < 0 && type != -ENOENT ? type : 0;
}

}  // namespace rehearsal
