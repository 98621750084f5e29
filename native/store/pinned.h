// Where a GPU finds the bytes of an expert that is in RAM.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "files.h"

namespace headrace {

struct PinnedRange {
  uintptr_t host = 0;
  size_t bytes = 0;
  uintptr_t device = 0;
};

// A GPU reads pinned memory in place. What is pageable is copied to a pinned bounce buffer first.
class PinnedMemory {
 public:
  PinnedMemory() : ranges_{{0, SIZE_MAX, 0}} {}
  // `ranges` are in order of their addresses.
  PinnedMemory(std::vector<PinnedRange> ranges, PinnedRange bounce)
      : ranges_(std::move(ranges)), bounce_(bounce) {}

  // The GPU has finished with the earlier copies.
  void start_request() { used_ = 0; }

  bool is_whole() const { return bounce_.bytes == 0; }

  // Null if these bytes are not pinned.
  uintptr_t find(uintptr_t address, size_t bytes) const {
    const auto after = std::ranges::upper_bound(ranges_, address, {}, &PinnedRange::host);
    if (after == ranges_.begin()) return 0;
    const PinnedRange& range = *(after - 1);
    return address - range.host + bytes <= range.bytes ? address - range.host + range.device : 0;
  }

  uintptr_t reach(uintptr_t address, size_t bytes) {
    if (const uintptr_t in_place = find(address, bytes)) return in_place;
    const size_t at = round_up(used_, LINE_BYTES);
    if (at + bytes > bounce_.bytes) throw std::invalid_argument("the bounce buffer is too small");
    std::memcpy(reinterpret_cast<void*>(bounce_.host + at), reinterpret_cast<void*>(address),
                bytes);
    used_ = at + bytes;
    return bounce_.device + at;
  }

 private:
  static constexpr size_t LINE_BYTES = 128;  // the GPU's

  std::vector<PinnedRange> ranges_;
  PinnedRange bounce_;
  size_t used_ = 0;
};

}  // namespace headrace
