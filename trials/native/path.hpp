// A path on the stack: the trap's handler may not allocate.
#pragma once

#include <climits>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace rehearsal {

class Path {
 public:
  Path() { cut(0); }
  explicit Path(std::string_view first, std::string_view second = "") {
    cut(0);
    add(first).add(second);
  }

  Path& add(std::string_view more) {
    if (size_ + more.size() >= PATH_MAX) {
      too_long_ = true;
      return *this;
    }
    std::memmove(text_ + size_, more.data(), more.size());
    return cut(size_ + more.size());
  }

  Path& add_number(unsigned long number) {
    if (number >= 10) add_number(number / 10);
    const char digit = static_cast<char>('0' + number % 10);
    return add({&digit, 1});
  }

  Path& cut(size_t size) {
    size_ = size;
    text_[size] = '\0';
    return *this;
  }

  // A path that was cut short names another file, so an overlong one reads as "", which names none.
  const char* c_str() const { return too_long_ ? "" : text_; }
  std::string_view view() const { return {text_, size_}; }
  char* data() { return text_; }
  size_t size() const { return size_; }
  bool too_long() const { return too_long_; }

 private:
  size_t size_;
  bool too_long_ = false;
  char text_[PATH_MAX];
};

inline std::string_view before(std::string_view text, size_t end) {
  return {text.data(), end < text.size() ? end : text.size()};
}

inline std::string_view after(std::string_view text, size_t start) {
  text.remove_prefix(start < text.size() ? start : text.size());
  return text;
}

inline bool starts_with(std::string_view text, std::string_view start) { return before(text, start.size()) == start; }

// True for the folder itself too.
inline bool is_inside(std::string_view path, std::string_view folder) {
  return starts_with(path, folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

// FNV-1a, with its weak low bits mixed.
inline uint64_t hash_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  return hash ^ hash >> 32;
}

inline std::string_view parent_of(std::string_view path) { return before(path, path.rfind('/')); }

}  // namespace rehearsal
