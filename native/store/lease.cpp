#include "lease.h"

namespace headrace {

Lease::Lease(Store& store, const PinnedMemory& pinned, int reserve)
    : store_(store), pinned_(pinned), reserve_(reserve) {
  std::lock_guard lock(store_.mutex_);
  epoch_ = store_.epoch_;
}

void Lease::release() {
  std::lock_guard lock(store_.mutex_);
  for (const Place& place : std::exchange(demoted_, {})) held_.push_back(place.slot);
  for (int slot : std::exchange(held_, {})) {
    count(slot, -1);
    store_.pool_.unpin(slot);
  }
}

bool Lease::hold(int key, int expert, unsigned long long* addresses) {
  const int layer = store_.index_of(key);
  store_.require_experts(layer, {&expert, 1});
  const LayerSource& source = store_.sources_.layers[layer];
  std::lock_guard lock(store_.mutex_);
  store_.require_open();
  const int slot = store_.pool_.slot_of(layer, expert);
  bool found = slot != NO_SLOT && store_.loads_[slot].unfinished == 0 &&
               store_.pool_.class_of(slot) <= largest_class_to_spare();
  for (int part = 0; found && part < source.parts(); ++part) {
    const std::byte* address = store_.medium_->address(store_.loads_[slot].place, part);
    found = (addresses[part] = pinned_.find(uintptr_t(address), source.part_bytes[part]));
  }
  if (!found) {
    std::fill_n(addresses, source.parts(), 0);
    return false;
  }
  store_.pool_.pin(held_.emplace_back(slot));
  count(slot, 1);
  return true;
}

Demotion Lease::demote(int key, int expert) {
  const int layer = store_.index_of(key);
  store_.require_experts(layer, {&expert, 1});
  std::lock_guard lock(store_.mutex_);
  store_.require_open();
  if (store_.mapped_ || !pinned_.is_whole() || store_.pool_.slot_of(layer, expert) != NO_SLOT) {
    return {};
  }
  const int slot = store_.pool_.take(layer, store_.shelter_, largest_class_to_spare());
  if (slot == NO_SLOT) return {};
  const Place& place = demoted_.emplace_back(Place{layer, expert, slot, true});
  count(slot, 1);
  const size_t bytes = store_.sources_.layers[layer].gpu_slot_bytes();
  return {pinned_.find(uintptr_t(store_.medium_->address(place, 0)), bytes), bytes};
}

// Until now the slots had no expert, so one that was wanted meanwhile has been read again.
void Lease::commit() {
  std::lock_guard lock(store_.mutex_);
  for (const Place& place : std::exchange(demoted_, {})) {
    if (epoch_ == store_.epoch_ && store_.pool_.slot_of(place.layer, place.expert) == NO_SLOT) {
      store_.pool_.assign(place.slot, place.layer, place.expert);
      store_.loads_[place.slot] = {.place = place};
    }
    count(place.slot, -1);
    store_.pool_.unpin(place.slot);
  }
}

// An expert may use any larger slot, so each class counts together with those above it.
int Lease::largest_class_to_spare() const {
  int size_class = 0;
  while (size_class < int(store_.unleased_.size()) && store_.unleased_[size_class] > reserve_) {
    ++size_class;
  }
  return size_class - 1;
}

void Lease::count(int slot, int change) {
  for (int c = 0; c <= store_.pool_.class_of(slot); ++c) store_.unleased_[c] -= change;
}

}  // namespace headrace
