// Finds room in several gaps for a block that fits no single one. It only reads the layout, and calls no driver.
//
// The gaps are in order and end at or below the end of the row. The last is the one at the top, which may be empty.
#pragma once

#include <algorithm>
#include <vector>

#include "handles.hpp"

namespace alloclab {

// Pieces of the row that follow each other in a mapping.
using Pieces = std::vector<Span>;

// The first stretch of a view that is free and holds the block. Returns its pieces, or none, and sets its position.
inline Pieces room_in(const Pieces& view, const std::vector<Span>& gaps, size_t bytes, uint64_t& position) {
  Pieces found;
  uint64_t shown_before = 0, found_bytes = 0;
  for (const Span& shown : view) {
    auto gap =
        std::partition_point(gaps.begin(), gaps.end(), [&](const Span& each) { return each.end <= shown.start; });
    for (; gap != gaps.end() && gap->start < shown.end; ++gap) {
      const uint64_t start = std::max(gap->start, shown.start), end = std::min(gap->end, shown.end);
      if (const uint64_t at = shown_before + start - shown.start; found.empty() || at != position + found_bytes) {
        found.clear();
        found_bytes = 0;
        position = at;
      }
      found.push_back({start, std::min(end, start + bytes - found_bytes)});
      found_bytes += found.back().bytes();
      if (found_bytes == bytes) return found;
    }
    shown_before += shown.bytes();
  }
  return {};
}

// Pieces for a new view. The driver maps only whole handles, so they are the end of one handle, then whole handles,
// then the start of one. What the gaps cannot supply lies past the end of the row.
inline Pieces gather(const std::vector<Span>& gaps, const Handles& handles, size_t bytes) {
  Span head{0, 0};
  std::vector<Span> unused;  // each starts at the edge of a handle
  for (const Span& gap : gaps) {
    const Span before_edge{gap.start, handles.edge_above(gap.start)};
    if (before_edge.end > gap.end) continue;
    if (head.bytes() < before_edge.bytes() && before_edge.bytes() < bytes) head = before_edge;
    unused.push_back({before_edge.end, gap.end});
  }
  // The top goes first, and then the largest gaps. They have the largest handles, and are the likeliest to be free
  // again.
  std::rotate(unused.begin(), unused.end() - 1, unused.end());
  std::stable_sort(unused.begin() + 1, unused.end(), [](Span a, Span b) { return a.bytes() > b.bytes(); });

  Pieces pieces;
  const auto add = [&](Span piece) {
    if (!piece.bytes()) return;
    bytes -= piece.bytes();
    if (!pieces.empty() && pieces.back().end == piece.start) {
      pieces.back().end = piece.end;
    } else {
      pieces.push_back(piece);
    }
  };
  add(head);
  for (Span& gap : unused) {
    if (gap.bytes() < kPageBytes || bytes < kPageBytes) continue;
    const Span whole{gap.start, handles.edge_below(std::min(gap.end, gap.start + bytes))};
    add(whole);
    gap.start = whole.end;
  }
  const Span* tail = &unused.front();
  for (const Span& gap : unused) {
    // A view must not show a handle twice, or a later block in it could overlap itself.
    if (head.bytes() && gap.start == handles.edge_below(head.start)) continue;
    if (gap.bytes() >= bytes && (tail == &unused.front() || gap.bytes() < tail->bytes())) tail = &gap;
  }
  add({tail->start, tail->start + bytes});
  return pieces;
}

}  // namespace alloclab
