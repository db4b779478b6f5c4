// Tensors that nobody computed are saved as zeros. Those become holes in their files, and take no disk.
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "wrap.hpp"

using namespace rehearsal;

namespace {

constexpr size_t kLeastHoleBytes = 1 << 20;

bool is_worth_a_hole(const iovec& part) {
  const auto* data = static_cast<const char*>(part.iov_base);
  return guards_files() && part.iov_len >= kLeastHoleBytes && !data[0] && !std::memcmp(data, data + 1, part.iov_len - 1);
}

// Moves the file's position over a new hole. False where it cannot have one, as in a pipe.
bool skip_over_hole(int file, size_t bytes) {
  const long position = kernel(SYS_lseek, file, 0, SEEK_CUR);
  if (position < 0 || (kernel(SYS_fcntl, file, F_GETFL) & O_APPEND)) return false;
  if (kernel(SYS_fallocate, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, position, bytes)) return false;
  return kernel(SYS_lseek, file, bytes, SEEK_CUR) >= 0;
}

}  // namespace

WRAP(ssize_t, write, (int file, const void* data, size_t bytes)) {
  if (!is_worth_a_hole({const_cast<void*>(data), bytes}) || !skip_over_hole(file, bytes - 1)) {
    return NEXT(write)(file, data, bytes);
  }
  return NEXT(write)(file, data, 1) == 1 ? bytes : -1;  // the last byte gives the file its length
}

WRAP(ssize_t, writev, (int file, const iovec* parts, int count)) {
  if (std::none_of(parts, parts + std::max(count, 0), is_worth_a_hole)) return NEXT(writev)(file, parts, count);
  ssize_t total = 0;
  for (const iovec* part = parts; part < parts + count; ++part) {
    const ssize_t written = wrapped_write(file, part->iov_base, part->iov_len);
    if (written < 0) return total ? total : -1;
    total += written;
    if (static_cast<size_t>(written) < part->iov_len) break;
  }
  return total;
}
