#include <algorithm>

#include "store.h"

namespace headrace {

Fetch::Fetch(Store& store, int key, std::span<const int> experts, std::span<const float> heat,
             int64_t clock, Delivery delivery, bool in_prompt)
    : store_(store), layer_(store.index_of(key)), delivery_(delivery) {
  if (heat.size() != experts.size()) throw std::invalid_argument("each expert needs one heat");
  store_.require_experts(layer_, experts);
  for (int expert : experts) items_.push_back({expert});
  std::lock_guard lock(store_.mutex_);
  store_.require_open();
  mark_ = store_.medium_->watch();
  store_.policy_.observe(store_.pool_, layer_, experts, heat, clock);
  store_.start_layer(layer_, in_prompt);
  pin_hits();
  admit_waiting();
  store_.fetches_.push_back(this);
}

Fetch::~Fetch() {
  std::lock_guard lock(store_.mutex_);
  release_all();
  std::erase(store_.fetches_, this);
}

bool Fetch::has_all_slots() const {
  std::lock_guard lock(store_.mutex_);
  return !has(State::WAITING);
}

std::optional<Group> Fetch::next() {
  std::unique_lock lock(store_.mutex_);
  if (over_) return std::nullopt;
  try {
    return advance(lock);
  } catch (...) {
    over_ = true;
    release_all();
    throw;
  }
}

std::optional<Group> Fetch::advance(std::unique_lock<std::mutex>& lock) {
  if (delivery_ != Delivery::TOGETHER) release(State::DELIVERED);
  while (true) {
    store_.require_open();
    if (displaced_) throw ReadError("two requests needed the same expert slots; raise --ram");
    retry_others_failures();
    admit_waiting();
    if (Group group = take_ready(); !group.indices.empty()) return group;
    if (store_.loading_ > 0 && (has(State::PINNED) || has(State::WAITING))) {
      const Clock::time_point start = Clock::now();
      store_.loaded_.wait(lock);
      store_.counters_.waiting += Clock::now() - start;
    } else if (has(State::WAITING)) {
      // Other fetches pin every slot. One that an exception abandoned would do so for ever.
      for (Fetch* other : store_.fetches_) {
        if (other == this) continue;
        other->displaced_ = true;
        other->release_all();
      }
      admit_waiting();
      if (store_.loading_ == 0) throw ReadError("too many experts for the slots; raise --ram");
    } else {
      over_ = true;
      store_.medium_->confirm(layer_, mark_);
      return std::nullopt;
    }
  }
}

// Before any miss can evict them. In order, an early miss must still find room beside late hits.
void Fetch::pin_hits() {
  const size_t slots = store_.pool_.slots_fitting(layer_);
  const bool crowded = delivery_ == Delivery::IN_ORDER && items_.size() > slots;
  size_t allowed = crowded ? slots * 3 / 4 : items_.size();
  for (Item& item : items_) {
    if (allowed > 0 && pin_resident(item)) --allowed;
  }
}

bool Fetch::pin_resident(Item& item) {
  item.slot = store_.pool_.slot_of(layer_, item.expert);
  if (item.slot == NO_SLOT) return false;
  store_.pool_.pin(item.slot);
  store_.count_use(item.slot);
  item.state = State::PINNED;
  return true;
}

// A read that a guess or an earlier request began may have failed for a cause that has passed.
void Fetch::retry_others_failures() {
  for (Item& item : items_) {
    if (item.state != State::PINNED || item.own_load) continue;
    const Store::Load& load = store_.loads_[item.slot];
    if (load.unfinished > 0 || load.error.empty()) continue;
    store_.pool_.unpin(item.slot);
    item.state = State::WAITING;
  }
}

void Fetch::admit_waiting() {
  const int loading = store_.loading_;
  for (Item& item : items_) {
    if (item.state != State::WAITING || pin_resident(item)) continue;
    item.slot = claim(item.expert);
    if (item.slot == NO_SLOT) break;
    item.state = State::PINNED;
    item.own_load = true;
    store_.pool_.pin(item.slot);
    store_.start_load({layer_, item.expert, item.slot}, false);
  }
  if (store_.loading_ > loading) store_.queued_.notify_all();
}

int Fetch::claim(int expert) {
  const Shelter shelter = {layer_, store_.shelter_.next, store_.shelter_.in_prompt};
  const int slot = store_.pool_.claim(layer_, expert, shelter);
  if (slot != NO_SLOT) return slot;
  for (Fetch* other : store_.fetches_) {
    if (other->over_) other->release(State::DELIVERED);
  }
  return store_.pool_.claim(layer_, expert, shelter);
}

Group Fetch::take_ready() {
  Group group;
  for (size_t index = 0; index < items_.size(); ++index) {
    Item& item = items_[index];
    if (item.state == State::DELIVERED || item.state == State::RELEASED) continue;
    if (item.state == State::WAITING || store_.loads_[item.slot].unfinished > 0) {
      if (delivery_ == Delivery::IN_ORDER) break;
      continue;
    }
    const Store::Load& load = store_.loads_[item.slot];
    if (!load.error.empty()) throw ReadError(load.error);
    item.state = State::DELIVERED;
    group.indices.push_back(int(index));
    for (int part = 0; part < parts(); ++part) {
      group.addresses.push_back(uintptr_t(store_.medium_->address(load.place, part)));
    }
  }
  return group;
}

void Fetch::release(State state) {
  for (Item& item : items_) {
    if (item.state != state) continue;
    store_.pool_.unpin(item.slot);
    item.state = State::RELEASED;
  }
}

void Fetch::release_all() {
  release(State::PINNED);
  release(State::DELIVERED);
}

bool Fetch::has(State state) const {
  auto in_state = [&](const Item& item) { return item.state == state; };
  return std::any_of(items_.begin(), items_.end(), in_state);
}

}  // namespace headrace
