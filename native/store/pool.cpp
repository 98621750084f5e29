#include "pool.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

namespace headrace {

SlotPool::SlotPool(const std::vector<LayerShape>& shapes, const std::vector<SlotClass>& classes)
    : free_(classes.size()) {
  for (size_t size_class = 0; size_class < classes.size(); ++size_class) {
    for (int i = 0; i < classes[size_class].slots; ++i) {
      free_[size_class].push_back(size());
      slots_.push_back({int(size_class)});
    }
    std::reverse(free_[size_class].begin(), free_[size_class].end());
  }
  for (const LayerShape& shape : shapes) {
    auto fits = [&](const SlotClass& c) { return c.size >= shape.slot_size && c.slots > 0; };
    auto least = std::find_if(classes.begin(), classes.end(), fits);
    if (least == classes.end()) throw std::invalid_argument("an expert fits no slot");
    layers_.push_back({int(least - classes.begin()), std::vector<int>(shape.experts, NO_SLOT),
                       std::vector<double>(shape.experts), std::vector<int>(classes.size())});
  }
}

int SlotPool::slots_fitting(int layer) const {
  auto too_small = [&](const Slot& slot) { return slot.size_class < layers_[layer].least_class; };
  return int(slots_.end() - std::partition_point(slots_.begin(), slots_.end(), too_small));
}

std::span<double> SlotPool::ranks(int layer) {
  layers_[layer].stale = true;
  return layers_[layer].rank;
}

int SlotPool::claim(int layer, int expert, Shelter shelter) {
  const int slot = take(layer, shelter);
  if (slot != NO_SLOT) assign(slot, layer, expert);
  return slot;
}

int SlotPool::take(int layer, Shelter shelter, int most_class) {
  const int least_class = layers_[layer].least_class;
  most_class = std::min(most_class, int(free_.size()) - 1);
  int slot = NO_SLOT;
  for (int size_class = least_class; slot == NO_SLOT && size_class <= most_class; ++size_class) {
    if (free_[size_class].empty()) continue;
    slot = free_[size_class].back();
    free_[size_class].pop_back();
  }
  if (slot == NO_SLOT) {
    slot = victim(least_class, most_class, shelter);
    if (slot == NO_SLOT) return NO_SLOT;
    vacate(slot);
  }
  slots_[slot].pins = 1;
  return slot;
}

void SlotPool::assign(int slot, int layer, int expert) {
  slots_[slot].layer = layer;
  slots_[slot].expert = expert;
  layers_[layer].slot[expert] = slot;
}

void SlotPool::pin(int slot) {
  ++slots_[slot].pins;
  layers_[slots_[slot].layer].stale = true;
}

void SlotPool::unpin(int slot) {
  Slot& held = slots_[slot];
  if (--held.pins > 0) return;
  if (held.layer == NO_LAYER) {
    free_[held.size_class].push_back(slot);
  } else {
    layers_[held.layer].stale = true;
  }
}

void SlotPool::vacate(int slot) {
  Layer& layer = layers_[std::exchange(slots_[slot].layer, NO_LAYER)];
  layer.slot[slots_[slot].expert] = NO_SLOT;
  layer.stale = true;
}

int SlotPool::victim(int least_class, int most_class, Shelter shelter) {
  int best = NO_SLOT;
  std::pair<int, double> best_claim;
  for (int index = 0; index < int(layers_.size()); ++index) {
    if (shelter.strict && shelter.covers(index)) continue;
    Layer& layer = layers_[index];
    if (layer.stale) find_coldest(layer);
    for (int size_class = least_class; size_class <= most_class; ++size_class) {
      const int expert = layer.coldest[size_class];
      if (expert < 0) continue;
      const double rank = layer.rank[expert];
      std::pair claim_to_stay(rank == ON_GPU ? 0 : shelter.strength(index), rank);
      if (best == NO_SLOT || claim_to_stay < best_claim) {
        best = layer.slot[expert];
        best_claim = claim_to_stay;
      }
    }
  }
  return best;
}

void SlotPool::find_coldest(Layer& layer) {
  std::fill(layer.coldest.begin(), layer.coldest.end(), -1);
  for (int expert = 0; expert < int(layer.slot.size()); ++expert) {
    const int slot = layer.slot[expert];
    if (slot == NO_SLOT || slots_[slot].pins > 0) continue;
    int& coldest = layer.coldest[slots_[slot].size_class];
    if (coldest < 0 || layer.rank[expert] < layer.rank[coldest]) coldest = expert;
  }
  layer.stale = false;
}

void FadingCounts::observe(SlotPool& pool, int layer, std::span<const int> experts,
                           std::span<const float> heat, int64_t clock) {
  std::span<double> ranks = fade(pool, layer, clock);
  for (size_t i = 0; i < experts.size(); ++i) {
    double& rank = ranks[experts[i]];
    if (std::isfinite(heat[i])) rank = std::max(rank, floor(layer, experts[i])) + heat[i];
  }
}

void FadingCounts::set(SlotPool& pool, int layer, std::span<const int> experts,
                       std::span<const double> counts, int64_t clock) {
  std::span<double> ranks = fade(pool, layer, clock);
  for (size_t i = 0; i < experts.size(); ++i) {
    ranks[experts[i]] = counts[i] == ON_GPU ? ON_GPU : counts[i] + floor(layer, experts[i]);
  }
}

std::span<double> FadingCounts::fade(SlotPool& pool, int layer, int64_t clock) {
  constexpr double FORGOTTEN = 1e-100;  // subnormal numbers are slow to multiply
  std::span<double> ranks = pool.ranks(layer);
  const auto elapsed = int32_t(uint32_t(clock) - std::exchange(clocks_[layer], uint32_t(clock)));
  if (elapsed > 0) {
    const double factor = std::exp2(-elapsed / half_life_);
    for (size_t expert = 0; expert < ranks.size(); ++expert) {
      const double least = floor(layer, expert), count = ranks[expert] - least;
      if (ranks[expert] != ON_GPU) ranks[expert] = least + (count > FORGOTTEN ? count * factor : 0);
    }
  }
  return ranks;
}

}  // namespace headrace
