// The stream check: who last wrote and read each byte range, and whether that work is ordered before the next.
#include <algorithm>
#include <map>
#include <sstream>
#include <string>

#include "memory.hpp"

namespace vgpu {
namespace {

constexpr size_t kMostReported = 100;
constexpr int kHandleBits = 37;  // of an offset within one

struct Access {
  uint32_t lane = 0;
  uint64_t tick = 0;
  std::string operation;
};

struct Range {
  uintptr_t end;
  Access write;
  std::vector<Access> reads;  // the latest of each lane since the write
};

struct Record {
  std::map<uintptr_t, Range> ranges;  // disjoint, by start
  Access current;
  std::string report;
  size_t races = 0;
};

Record& record = *new Record;  // never destroyed: programs make calls during exit

void split_at(uintptr_t address) {
  auto after = record.ranges.upper_bound(address);
  if (after == record.ranges.begin()) return;
  auto& [start, range] = *std::prev(after);
  if (start == address || range.end <= address) return;
  record.ranges.emplace(address, range);
  range.end = address;
}

std::string describe(const Access& access, bool write) {
  return access.operation + (write ? " writes on " : " reads on ") +
         (access.lane == kHostLane ? "the host" : "stream " + std::to_string(access.lane));
}

void report(const std::string& problem, uintptr_t address) {
  if (record.races++ >= kMostReported) return;
  std::ostringstream line;
  line << problem << ", at 0x" << std::hex << address << '\n';
  record.report += line.str();
}

void require_order(const Access& before, bool wrote, const Access& now, bool writes, uintptr_t address) {
  if (before.tick <= clock_of(now.lane)[before.lane]) return;
  report(describe(now, writes) + " while " + describe(before, wrote), address);
}

// A race is reported as being at `shown_start`. Without one, the access is only recorded.
void touch(uintptr_t start, uintptr_t end, const Access& now, bool writes, uintptr_t shown_start) {
  auto& ranges = record.ranges;
  split_at(start);
  split_at(end);
  for (uintptr_t at = start; at < end;) {
    auto entry = ranges.lower_bound(at);
    if (entry == ranges.end() || entry->first > at) {
      entry = ranges.emplace(at, Range{entry == ranges.end() ? end : std::min(end, entry->first), {}, {}}).first;
    }
    Range& range = entry->second;
    if (shown_start) {
      require_order(range.write, true, now, writes, shown_start + (at - start));
      for (const Access& read : range.reads) {
        if (writes) require_order(read, false, now, true, shown_start + (at - start));
      }
    }
    if (!writes) {
      auto same = std::find_if(range.reads.begin(), range.reads.end(), [&](auto& r) { return r.lane == now.lane; });
      (same == range.reads.end() ? range.reads.emplace_back() : *same) = now;
    }
    at = range.end;
  }
  if (writes) {
    ranges.erase(ranges.lower_bound(start), ranges.lower_bound(end));
    ranges.emplace(start, Range{end, now, {}});
  }
}

// Two mappings of one page are the same memory, so each handle has a range of its own above all addresses. The record
// by address is still kept, for the check of an unmapping.
void touch_memory(uintptr_t start, size_t bytes, const Access& now, bool writes) {
  const std::vector<Placed> places = physical_places(start, bytes);
  touch(start, start + bytes, now, writes, places.empty() ? start : 0);
  for (const Placed& place : places) {
    const uintptr_t at = uintptr_t{1} << 63 | place.handle << kHandleBits | place.offset;
    touch(at, at + place.bytes, now, writes, place.address);
  }
}

Access next_access(uint32_t lane, const char* operation) { return {lane, ++clock_of(lane)[lane], operation}; }

}  // namespace

void host_releases(uintptr_t address, size_t bytes, const char* operation) {
  if (checking) touch(address, address + bytes, next_access(kHostLane, operation), true, address);
}

}  // namespace vgpu

using namespace vgpu;

extern "C" {

void vgpu_check_streams(int on) {
  Lock lock(mutex);
  host_waits_for_device();
  checking = on;
  if (on) record = {};
}

// Called before the operation runs, so that a wait inside it (a blocking copy) covers it.
void vgpu_begin_operation(cudaStream_t stream, int on_host, const char* name) {
  Lock lock(mutex);
  record.current = next_access(on_host ? kHostLane : lane_of(stream), name);
}

// Called after it, so that waits added by the allocator count. Pageable host memory is never used asynchronously.
void vgpu_touch(const uint64_t* starts, size_t count, size_t bytes, int writes) {
  Lock lock(mutex);
  if (!count || !(is_device(starts[0]) || is_pinned(starts[0]))) return;
  for (size_t i = 0; i < count; ++i) {
    if (!is_accessible(starts[i], bytes, writes)) {
      report(describe(record.current, writes) + " without access", starts[i]);
    }
    touch_memory(starts[i], bytes, record.current, writes);
  }
}

const char* vgpu_races() { return record.report.c_str(); }

}  // extern "C"
