// Address -> index, by open addressing. std::unordered_map would allocate on every insert, on the hot path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace alloclab {

class AddressMap {
 public:
  static constexpr uint32_t kMissing = UINT32_MAX;

  // The address must not be present.
  void insert(uint64_t address, uint32_t index) {
    if (++count_ * 4 > slots_.size()) grow();
    slots_[find(address)] = {address, index};
  }

  uint32_t get(uint64_t address) const { return slots_[find(address)].index; }

  uint32_t take(uint64_t address) {
    size_t hole = find(address);
    const uint32_t index = slots_[hole].index;
    if (index == kMissing) return index;
    // Shift later entries of the run back, so that no tombstones build up.
    for (size_t at = next(hole); slots_[at].index != kMissing; at = next(at)) {
      if (((at - home(slots_[at].address)) & mask()) < ((at - hole) & mask())) continue;
      slots_[hole] = slots_[at];
      hole = at;
    }
    slots_[hole] = {};
    --count_;
    return index;
  }

 private:
  struct Slot {
    uint64_t address = 0;
    uint32_t index = kMissing;
  };

  size_t mask() const { return slots_.size() - 1; }
  size_t next(size_t at) const { return (at + 1) & mask(); }
  size_t home(uint64_t address) const { return (address * 0x9E3779B97F4A7C15ull) >> shift_; }

  size_t find(uint64_t address) const {
    size_t at = home(address);
    while (slots_[at].index != kMissing && slots_[at].address != address) at = next(at);
    return at;
  }

  void grow() {
    std::vector<Slot> old(slots_.size() * 2);
    old.swap(slots_);
    --shift_;
    for (const Slot& slot : old) {
      if (slot.index != kMissing) slots_[find(slot.address)] = slot;
    }
  }

  std::vector<Slot> slots_{256};
  int shift_ = 56;
  size_t count_ = 0;
};

}  // namespace alloclab
