// Which expert lives in which slot, and which one leaves next. No memory, no files, no threads.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace headrace {

constexpr int NO_SLOT = -1;
constexpr int NO_LAYER = -1;
constexpr double ON_GPU = -1;  // the rank of an expert whose copy in RAM is the first to go

struct LayerShape {
  int experts;
  size_t slot_size;
};

struct SlotClass {
  size_t size;
  int slots;
};

// The layers whose experts leave only when no others can, or with `strict` not at all.
struct Shelter {
  int running = NO_LAYER;  // so that the next piece of a prompt finds its experts
  int next = NO_LAYER;     // whose experts are being read ahead
  bool in_prompt = false;  // which has yet to use the later layers, so those it has passed go first
  bool strict = false;

  bool covers(int layer) const { return layer == running || layer == next; }
  int strength(int layer) const { return covers(layer) ? 2 : in_prompt && layer > running; }
};

// Slots are numbered through the classes, which come smallest first. An expert may take any slot
// that is large enough: a free one, or else that of the unpinned expert with the lowest rank.
class SlotPool {
 public:
  SlotPool(const std::vector<LayerShape>& shapes, const std::vector<SlotClass>& classes);

  int size() const { return int(slots_.size()); }
  int slots_fitting(int layer) const;
  int slot_of(int layer, int expert) const { return layers_[layer].slot[expert]; }
  int class_of(int slot) const { return slots_[slot].size_class; }
  int pins(int slot) const { return slots_[slot].pins; }

  // One rank per expert, resident or not, for the eviction policy to write.
  std::span<double> ranks(int layer);

  // A pinned slot for an expert that has none, or NO_SLOT if every fitting slot is pinned.
  int claim(int layer, int expert, Shelter shelter);
  // The two halves of `claim`. A slot that is taken holds no expert until it is assigned one.
  int take(int layer, Shelter shelter, int most_class = INT_MAX);
  void assign(int slot, int layer, int expert);
  void pin(int slot);
  void unpin(int slot);
  // Takes a pinned slot from its expert. It is free once the last pin has gone.
  void vacate(int slot);

 private:
  struct Slot {
    int size_class;
    int layer = NO_LAYER;
    int expert = 0;
    int pins = 0;
  };
  struct Layer {
    int least_class;
    std::vector<int> slot;
    std::vector<double> rank;
    std::vector<int> coldest;  // the next expert to leave, by class; -1 for none
    bool stale = true;         // whether `coldest` is
  };

  int victim(int least_class, int most_class, Shelter shelter);
  void find_coldest(Layer& layer);

  std::vector<Slot> slots_;
  std::vector<Layer> layers_;
  std::vector<std::vector<int>> free_;  // by class
};

// The eviction policy: an expert's rank is its use count, halved every `half_life` tokens of its
// own layer's clock, plus a floor that does not fade.
class FadingCounts {
 public:
  FadingCounts(size_t layers, double half_life)
      : clocks_(layers), floors_(layers), half_life_(half_life) {}

  void observe(SlotPool& pool, int layer, std::span<const int> experts, std::span<const float> heat,
               int64_t clock);
  // Replaces counts by those of the tier above, which sees every use.
  void set(SlotPool& pool, int layer, std::span<const int> experts, std::span<const double> counts,
           int64_t clock);
  // One for each expert. Set all of the layer's counts afterwards.
  void set_floors(int layer, std::span<const double> floors) {
    floors_[layer].assign(floors.begin(), floors.end());
  }

 private:
  double floor(int layer, size_t expert) const {
    return floors_[layer].empty() ? 0 : floors_[layer][expert];
  }
  std::span<double> fade(SlotPool& pool, int layer, int64_t clock);

  std::vector<uint32_t> clocks_;  // the GPU's clock has 32 bits, and may wrap
  std::vector<std::vector<double>> floors_;
  double half_life_;
};

}  // namespace headrace
