// The memory of `remap`: a row of the driver's handles, which is mapped once from end to end, and again wherever a view
// shows a part of it. A handle keeps its place in the row when its memory is given back to the card.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda.hpp"

namespace alloclab {

// Offsets in the row, from `start` up to but not including `end`.
struct Span {
  uint64_t start, end;

  uint64_t bytes() const { return end - start; }
};

class Handles {
 public:
  explicit Handles(char* base) : base_(base) {}

  char* base() const { return base_; }
  uint64_t end() const { return row_.empty() ? 0 : row_.back().span.end; }
  uint64_t held_bytes() const { return held_bytes_; }
  uint64_t mapped_up_to() const { return mapped_up_to_; }  // every byte below this offset can be used at `base`
  uint64_t releases() const { return releases_; }          // a mapping is whole for as long as this stays the same

  // The nearest edge of a handle. The offset must not be past the end.
  uint64_t edge_below(uint64_t offset) const { return offset == end() ? offset : row_[index_of(offset)].span.start; }
  uint64_t edge_above(uint64_t offset) const { return offset ? row_[index_of(offset - 1)].span.end : 0; }

  // Adds handles, as yet without memory, until the row reaches this offset.
  void extend(uint64_t offset, size_t handle_bytes) {
    const uint64_t last = align_up(offset, kPageBytes);
    while (end() < last) row_.push_back({{end(), std::min(end() + handle_bytes, last)}});
  }

  // Undoes `extend`. No work may have used these handles.
  void truncate(uint64_t offset) {
    for (; end() > offset; row_.pop_back()) release(row_.back());
  }

  // Makes the span usable at this address. False if that would pass the cap, or if the card has no more.
  bool map(char* address, Span span, size_t cap_bytes) {
    const size_t first = index_of(span.start), last = index_of(span.end - 1) + 1;
    return (span.end <= mapped_up_to_ || back(first, last, cap_bytes)) && map_from(address - span.start, first, last);
  }

  // Undoes `map` at an address of a view. Here and below no work may be pending: the driver does not wait for it.
  void unmap(char* address, Span span) {
    for (size_t i = index_of(span.start); i < row_.size() && row_[i].span.start < span.end; ++i) {
      if (row_[i].is_mapped_from(address - span.start)) unmap_from(address - span.start, row_[i]);
    }
  }

  // After another card was adopted, whose kernels may read this one's memory.
  bool grant_access_again() const {
    for (const Handle& handle : row_) {
      for (char* origin : handle.origins) {
        if (!cuda::try_grant_access(origin + handle.span.start, handle.span.bytes())) return false;
      }
    }
    return true;
  }

  // Of the handles that lie wholly within the span.
  uint64_t held_within(Span span) const {
    uint64_t bytes = 0;
    for (size_t i = index_of(edge_above(span.start)); i < row_.size() && row_[i].span.end <= span.end; ++i) {
      bytes += row_[i].id ? row_[i].span.bytes() : 0;
    }
    return bytes;
  }

  void release_within(Span span) {
    for (size_t i = index_of(edge_above(span.start)); i < row_.size() && row_[i].span.end <= span.end; ++i) {
      release(row_[i]);
    }
  }

 private:
  // A mapping is known by its origin: the address that offset 0 would have in it.
  struct Handle {
    Span span;
    std::optional<PhysicalMemory> id{};
    std::vector<char*> origins{};

    bool is_mapped_from(char* origin) const {
      return std::find(origins.begin(), origins.end(), origin) != origins.end();
    }
  };

  size_t index_of(uint64_t offset) const {
    const auto is_below = [&](const Handle& handle) { return handle.span.end <= offset; };
    return std::partition_point(row_.begin(), row_.end(), is_below) - row_.begin();
  }

  // Gives each of these handles memory, and maps it in the row itself.
  bool back(size_t first, size_t last, size_t cap_bytes) {
    uint64_t missing_bytes = 0;
    for (size_t i = first; i < last; ++i) missing_bytes += row_[i].id ? 0 : row_[i].span.bytes();
    if (missing_bytes && held_bytes_ + missing_bytes > cap_bytes) return false;
    for (size_t i = first; i < last; ++i) {
      if (!row_[i].id && !create(row_[i])) return false;
    }
    if (!map_from(base_, first, last)) return false;
    for (size_t i = index_of(mapped_up_to_); i < row_.size() && row_[i].is_mapped_from(base_); ++i) {
      mapped_up_to_ = row_[i].span.end;
    }
    return true;
  }

  bool create(Handle& handle) {
    handle.id = cuda::try_create(handle.span.bytes());
    if (handle.id) held_bytes_ += handle.span.bytes();
    return handle.id.has_value();
  }

  void release(Handle& handle) {
    if (!handle.id) return;
    while (!handle.origins.empty()) unmap_from(handle.origins.back(), handle);
    cuda::release(*handle.id);
    handle.id.reset();
    held_bytes_ -= handle.span.bytes();
    mapped_up_to_ = std::min(mapped_up_to_, handle.span.start);
    ++releases_;
  }

  bool map_from(char* origin, size_t first, size_t last) {
    for (size_t start = first, end; start < last; start = end + 1) {
      for (end = start; end < last && !row_[end].is_mapped_from(origin);) ++end;
      if (end > start && !map_run(origin, start, end)) return false;
    }
    return true;
  }

  // All of them or none, since the driver needs memory for its own tables. Access is granted in one call.
  bool map_run(char* origin, size_t first, size_t last) {
    size_t done = first;
    for (; done < last; ++done) {
      Handle& handle = row_[done];
      if (!cuda::try_map(origin + handle.span.start, handle.span.bytes(), *handle.id)) break;
      handle.origins.push_back(origin);
    }
    const Span run{row_[first].span.start, row_[last - 1].span.end};
    if (done == last && cuda::try_grant_access(origin + run.start, run.bytes())) return true;
    while (done > first) unmap_from(origin, row_[--done]);
    return false;
  }

  static void unmap_from(char* origin, Handle& handle) {
    cuda::unmap(origin + handle.span.start, handle.span.bytes());
    handle.origins.erase(std::find(handle.origins.begin(), handle.origins.end(), origin));
  }

  char* base_;
  uint64_t mapped_up_to_ = 0, held_bytes_ = 0, releases_ = 0;
  std::vector<Handle> row_;
};

}  // namespace alloclab
