// A reserved range of addresses, and the physical page behind each 2 MiB of it that has one.
// Each page is a handle of its own, because the driver cannot unmap part of one.
#pragma once

#include <map>
#include <vector>

#include "cuda.hpp"

namespace alloclab {

// Pages by their number in the range, from `first` up to but not including `last`.
struct PageSpan {
  size_t first, last;
};

inline PageSpan pages_touched(uint64_t offset, size_t bytes) {
  return {offset / kPageBytes, (offset + bytes + kPageBytes - 1) / kPageBytes};
}

inline PageSpan pages_within(uint64_t offset, size_t bytes) {
  return {(offset + kPageBytes - 1) / kPageBytes, (offset + bytes) / kPageBytes};
}

class PageTable {
 public:
  PageTable(char* base, size_t bytes) : base_(base), bytes_(bytes), mapped_(bytes / kPageBytes / 64 + 1) {}

  char* base() const { return base_; }
  size_t mapped_pages() const { return physical_.size(); }

  // The span must not be empty.
  bool all_mapped(PageSpan span) const {
    size_t word = span.first / 64;
    uint64_t missing = ~mapped_[word] >> span.first % 64 << span.first % 64;
    for (const size_t last_word = (span.last - 1) / 64; word < last_word; missing = ~mapped_[++word]) {
      if (missing) return false;
    }
    return !(missing << (63 - (span.last - 1) % 64));
  }

  std::vector<size_t> unmapped_in(PageSpan span) const {
    std::vector<size_t> pages;
    for (size_t page = span.first; page < span.last; ++page) {
      if (!(mapped_[page / 64] >> page % 64 & 1)) pages.push_back(page);
    }
    return pages;
  }

  // Adds the span's mapped pages to `pages`, from the top down, until it has `most`.
  void collect_mapped(PageSpan span, size_t most, std::vector<size_t>& pages) const {
    auto each = std::make_reverse_iterator(physical_.lower_bound(span.last));
    for (; pages.size() < most && each != physical_.rend() && each->first >= span.first; ++each) {
      pages.push_back(each->first);
    }
  }

  // Puts one physical page behind each of `pages`, which ascend. If the driver has no memory for its own tables,
  // this releases them all and returns false.
  bool map(const std::vector<size_t>& pages, const std::vector<PhysicalPage>& physical) {
    size_t done = 0;
    for (; done < pages.size() && cuda::try_map_page(address_of(pages[done]), physical[done]); ++done) {
      physical_.emplace(pages[done], physical[done]);
    }
    if (done < pages.size() || !grant_access(pages)) {
      for (size_t i = 0; i < pages.size(); ++i) cuda::release_page(i < done ? unmap(pages[i]) : physical[i]);
      return false;
    }
    for (const size_t page : pages) mapped_[page / 64] |= uint64_t{1} << page % 64;
    return true;
  }

  // No work may be pending on the page: the driver does not wait for it.
  PhysicalPage unmap(size_t page) {
    cuda::unmap_page(address_of(page));
    mapped_[page / 64] &= ~(uint64_t{1} << page % 64);
    return physical_.extract(page).mapped();
  }

  void release(const std::vector<size_t>& pages) {
    for (const size_t page : pages) cuda::release_page(unmap(page));
  }

  void close() {
    while (!physical_.empty()) cuda::release_page(unmap(physical_.begin()->first));
    cuda::free_addresses(base_, bytes_);
  }

 private:
  char* address_of(size_t page) const { return base_ + page * kPageBytes; }

  // This is the dearest of the driver's calls, so it is made once for each run of neighbouring pages.
  bool grant_access(const std::vector<size_t>& pages) const {
    for (size_t start = 0, end = 1; start < pages.size(); start = end++) {
      while (end < pages.size() && pages[end] == pages[end - 1] + 1) ++end;
      if (!cuda::try_grant_access(address_of(pages[start]), (end - start) * kPageBytes)) return false;
    }
    return true;
  }

  char* base_;
  size_t bytes_;
  std::vector<uint64_t> mapped_;  // a bit for each page that can be used, for the check that every request makes
  std::map<size_t, PhysicalPage> physical_;
};

}  // namespace alloclab
