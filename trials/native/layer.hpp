// The job's view of the file system: the real one, under a layer that all of the job's processes share.
//
//   upper/PATH     what the job made at PATH. A link to kMovedPrefix + REAL is an earlier file under a new name.
//   hidden/PATH    an empty file: the real PATH, and all below it, is deleted in the view
//   scratch/       copies that are not whole yet
//   direct         the folders that bypass the layer, each followed by a zero byte
//   guards-files, guards-network   empty files; without one, the job does that for real
//   reads          the paths that the job looked at, each followed by a zero byte. A listing is FOLDER/*
//   refused        a line for each refusal: the name that its port would have in marks/, a tab, and words
//   marks/         an empty file for each port, socket, queue or shared memory that is the job's own
//   first-process  the id of the process that the job descends from
//   programs       "start PID PARENT WORDS" and "end PID STATUS", each followed by a zero byte. 0x1f parts the words
#pragma once

#include <dirent.h>

#include <bitset>
#include <cerrno>

#include "kernel.hpp"
#include "path.hpp"

namespace rehearsal {

constexpr std::string_view kLayerVariable = "ALLOCLAB_REHEARSAL=";
constexpr std::string_view kMovedPrefix = "/././.";

bool load_layer(const char* root);
bool is_active();
bool guards_files();
bool guards_network();
std::string_view layer_root();
std::string_view upper_root();
Path in_layer(std::string_view tree, std::string_view path);

// Adds to one of the layer's lists. `entry` ends in the list's separator.
void add_to_list(std::string_view list, std::string_view entry);
void note_read(int folder, const char* path);

// `name` begins with a slash. `take_mark` removes the mark, and says whether it was there.
void mark(const Path& name);
bool is_marked(const Path& name);
bool take_mark(const Path& name);
// The name of its mark, if the path is of the kind that libraries give their shared memory. Otherwise empty.
Path shared_memory_mark(std::string_view path);

// Adds to the layer's list, and returns the error that the job gets.
long refuse(std::string_view port_name, std::string_view what);

// The job's name for a path that the kernel reported.
std::string_view as_seen(std::string_view stored);
long read_link(const char* link, Path& target);
Path descriptor_link(int descriptor);

// Alloclab's own folders are left out of listings, so that clearing `outputs/` does not clear the trial.
bool is_own_folder(std::string_view parent, std::string_view name);
bool holds_own_folder(std::string_view parent);

enum class Place {
  kMissing,  // but its folder exists
  kReal,     // a real folder stays kReal when it has entries in the layer too
  kUpper,
  kMoved,
};

// What a path means in the view.
class Node {
 public:
  Node(int folder, const char* path, bool follow);

  std::string_view path() const { return after(upper_.view(), upper_root().size()); }  // "" for the root
  const char* real() const { return path().empty() ? "/" : path().data(); }
  const char* upper() const { return upper_.c_str(); }
  const char* stored() const;
  bool exists() const { return place != Place::kMissing; }
  bool is_folder() const { return type == S_IFDIR; }
  bool is_users() const { return !direct && (place == Place::kReal || place == Place::kMoved); }

  long error = 0;
  Place place = Place::kMissing;
  long type = 0;
  bool direct = false;    // it bypasses the layer
  bool diverted = false;  // the kernel would read the job's path differently
  bool in_upper = false;
  bool parent_is_real = false;
  bool parent_in_upper = false;
  bool ends_in_slash = false;

 private:
  long walk(Path& pending, bool follow, bool& again);
  long step(bool is_last);
  long restart(Path& pending, std::string_view start, std::string_view rest);

  Path upper_;
  Path moved_;
  bool has_hidden_ = false;
};

template <class Visit>
long for_each_stored(long folder, Visit visit) {
  alignas(dirent64) char buffer[2048];
  while (true) {
    const long size = kernel(SYS_getdents64, folder, buffer, sizeof buffer);
    if (size <= 0) return size;
    for (long offset = 0; offset < size;) {
      auto& entry = *reinterpret_cast<dirent64*>(buffer + offset);
      offset += entry.d_reclen;
      if (const long error = visit(entry)) return error;
    }
  }
}

inline bool is_dots(std::string_view name) { return name == "." || name == ".."; }

// Visits a folder's entries in the view, with "." and "..", until `visit` returns an error.
template <class Visit>
long for_each_entry(const Node& folder, Visit visit) {
  // Hashes of the names that the layer has here, which spare a large real folder two look-ups an entry.
  std::bitset<8192> changed;
  const auto note = [&](const dirent64& entry) -> long {
    changed[hash_of(entry.d_name) % changed.size()] = true;
    return 0;
  };
  const Descriptor upper(folder.upper(), O_RDONLY | O_DIRECTORY);
  if (folder.in_upper) {
    if (upper.number < 0) return upper.number;
    const long error = for_each_stored(upper.number, [&](dirent64& entry) -> long {
      if (entry.d_type == DT_LNK) entry.d_type = DT_UNKNOWN;  // it may stand for a moved file
      note(entry);
      return visit(entry);
    });
    if (error || folder.place != Place::kReal) return error;
  }
  const Descriptor real(folder.real(), O_RDONLY | O_DIRECTORY);
  const Descriptor hidden(in_layer("/hidden", folder.path()).c_str(), O_RDONLY | O_DIRECTORY);
  if (real.number < 0) return real.number;
  if (hidden.number >= 0) for_each_stored(hidden.number, note);
  return for_each_stored(real.number, [&](dirent64& entry) -> long {
    if (changed[hash_of(entry.d_name) % changed.size()]) {
      if (folder.in_upper && type_at(entry.d_name, upper.number) > 0) return 0;
      if (hidden.number >= 0 && type_at(entry.d_name, hidden.number) == S_IFREG) return 0;
    }
    return is_own_folder(folder.path(), entry.d_name) ? 0 : visit(entry);
  });
}

}  // namespace rehearsal
