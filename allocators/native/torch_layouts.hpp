// The structures of PyTorch's that the overlay reads or writes. `overlay_prove` checks each against the real one.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace alloclab::c10 {

using Card = int8_t;
using PoolId = std::pair<unsigned long long, unsigned long long>;
using StreamFilter = std::function<bool(void*)>;

struct Device {
  int8_t type = 1;  // CUDA
  Card card;
};

struct Stream {
  Device device;
  int64_t id;
};

struct DataPtr {
  void* data;
  void (*deleter)(void*);
  void* context;
  Device device;
};

struct CheckpointDelta {
  std::vector<void*> freed;
  std::vector<DataPtr> allocated;
};

// Only how it begins.
struct TraceEntry {
  enum Action : int { kAlloc, kFreeRequested, kFreeCompleted, kSegmentAlloc, kSegmentFree, kSegmentMap, kSegmentUnmap };
  Action action;
  Card card;
  void* address;
  void* context[2];
  void* stream;
  size_t bytes;
};

struct Stat {
  int64_t current, peak, allocated, freed;
};

enum SizeClass { kAll, kSmall, kLarge, kSizeClasses };
using StatArray = std::array<Stat, kSizeClasses>;

// DeviceStats begins with the first of these. Releases differ in what lies between it and the second.
struct EarlyStats {
  StatArray allocation, segment, active, inactive_split, allocated_bytes, reserved_bytes;
};

struct LateStats {
  StatArray active_bytes, inactive_split_bytes, requested_bytes;
};

}  // namespace alloclab::c10
