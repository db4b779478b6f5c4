// Listings of folders that the layer has changed. Others are left to libc.
#include <glob.h>

#include <cstddef>
#include <cstdlib>

#include "wrap.hpp"

using namespace rehearsal;

namespace {

// dirent64 records, end to end.
struct Listing {
  char* records;
  size_t size;
  size_t capacity;
  size_t position;
};

// By descriptor, so it needs no lock, which a fork could leave held. Unused pages cost nothing.
Listing* listings[1 << 20];

Listing*& listing_of(DIR* stream) { return listings[dirfd(stream) % std::size(listings)]; }

void forget(DIR* stream) {
  if (Listing*& listing = listing_of(stream)) {
    std::free(listing->records);
    std::free(listing);
    listing = nullptr;
  }
}

long append(Listing& listing, const dirent64& entry) {
  // Callers may copy a whole dirent64 from the last record.
  if (listing.size + entry.d_reclen + sizeof entry > listing.capacity) {
    listing.capacity = 2 * listing.capacity + 4096;
    void* larger = std::realloc(listing.records, listing.capacity);
    if (!larger) return -ENOMEM;
    listing.records = static_cast<char*>(larger);
  }
  std::memcpy(listing.records + listing.size, &entry, entry.d_reclen);
  listing.size += entry.d_reclen;
  return 0;
}

// A job that searches its project for checkpoints must not find those of another trial.
bool is_another_trials(const Node& folder) {
  const std::string_view parent = parent_of(folder.path()), name = after(folder.path(), parent.size() + 1);
  return (name == "held-back" || name == "rehearsal-layer") && type_at(Path(parent, "/spec.json").c_str()) == S_IFREG;
}

DIR* with_listing(DIR* stream) {
  if (!stream) return stream;
  note_read(dirfd(stream), "*");
  if (!guards_files()) return stream;
  forget(stream);
  const Node folder(dirfd(stream), ".", true);
  if (folder.error || !folder.is_folder()) return stream;
  const bool is_empty = !folder.direct && is_another_trials(folder);
  if (!(is_empty || folder.in_upper || holds_own_folder(folder.path()))) return stream;
  if (auto* listing = static_cast<Listing*>(std::calloc(1, sizeof(Listing)))) {
    if (!is_empty) for_each_entry(folder, [&](const dirent64& entry) { return append(*listing, entry); });
    listing_of(stream) = listing;
  }
  return stream;
}

dirent64* next_entry(Listing& listing) {
  if (listing.position >= listing.size) return nullptr;
  auto* entry = reinterpret_cast<dirent64*>(listing.records + listing.position);
  listing.position += entry->d_reclen;
  return entry;
}

}  // namespace

WRAP(DIR*, opendir, (const char* path)) {
  return with_listing(Redirect(AT_FDCWD, path).then<DIR*>(nullptr, NEXT(opendir)));
}
WRAP(DIR*, fdopendir, (int folder)) { return with_listing(NEXT(fdopendir)(folder)); }

WRAP(int, closedir, (DIR* stream)) {
  if (stream) forget(stream);
  return NEXT(closedir)(stream);
}

WRAP(void, rewinddir, (DIR* stream)) {
  NEXT(rewinddir)(stream);
  with_listing(stream);
}

WRAP(long, telldir, (DIR* stream)) { return listing_of(stream) ? listing_of(stream)->position : NEXT(telldir)(stream); }

WRAP(void, seekdir, (DIR* stream, long position)) {
  if (!listing_of(stream)) return NEXT(seekdir)(stream, position);
  listing_of(stream)->position = position;
}

// On 64-bit systems, dirent is dirent64.
WRAP(dirent64*, readdir64, (DIR* stream)) {
  return listing_of(stream) ? next_entry(*listing_of(stream)) : NEXT(readdir64)(stream);
}
WRAP(dirent64*, readdir, (DIR* stream)) { return wrapped_readdir64(stream); }

WRAP(int, readdir64_r, (DIR* stream, dirent64* copy, dirent64** result)) {
  if (!listing_of(stream)) return NEXT(readdir64_r)(stream, copy, result);
  const dirent64* entry = next_entry(*listing_of(stream));
  if (entry) std::memcpy(copy, entry, offsetof(dirent64, d_name) + std::strlen(entry->d_name) + 1);
  *result = entry ? copy : nullptr;
  return 0;
}
WRAP(int, readdir_r, (DIR* stream, dirent64* copy, dirent64** result)) {
  return wrapped_readdir64_r(stream, copy, result);
}

using Keep = int (*)(const dirent64*);
using Compare = int (*)(const void*, const void*);

WRAP(int, scandir64, (const char* path, dirent64*** found, Keep keep, Compare compare)) {
  DIR* stream = wrapped_opendir(path);
  if (!stream) return -1;
  size_t most = 0;
  while (wrapped_readdir64(stream)) ++most;
  wrapped_seekdir(stream, 0);
  auto** entries = static_cast<dirent64**>(std::calloc(most + 1, sizeof(dirent64*)));
  size_t count = 0;
  for (const dirent64* entry; entries && count < most && (entry = wrapped_readdir64(stream));) {
    if (keep && !keep(entry)) continue;
    void* copy = std::malloc(entry->d_reclen);
    if (!copy) break;
    entries[count++] = static_cast<dirent64*>(std::memcpy(copy, entry, entry->d_reclen));
  }
  wrapped_closedir(stream);
  if (!entries) return as_libc(-ENOMEM);
  if (compare) std::qsort(entries, count, sizeof(dirent64*), compare);
  *found = entries;
  return count;
}
WRAP(int, scandir, (const char* path, dirent64*** found, Keep keep, Compare compare)) {
  return wrapped_scandir64(path, found, keep, compare);
}

WRAP(int, glob64, (const char* pattern, int flags, void* on_error, glob64_t* found)) {
  if (!(flags & GLOB_ALTDIRFUNC)) {
    found->gl_opendir = [](const char* path) -> void* { return wrapped_opendir(path); };
    found->gl_readdir = [](void* stream) { return wrapped_readdir64(static_cast<DIR*>(stream)); };
    found->gl_closedir = [](void* stream) { wrapped_closedir(static_cast<DIR*>(stream)); };
    found->gl_stat = stat64;
    found->gl_lstat = lstat64;
  }
  return NEXT(glob64)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}
WRAP(int, glob, (const char* pattern, int flags, void* on_error, glob64_t* found)) {
  return wrapped_glob64(pattern, flags, on_error, found);
}
