#include "store.h"

#include <algorithm>

namespace headrace {
namespace {

Sources open_sources(const std::vector<std::string>& paths, std::vector<LayerSource> layers,
                     bool direct) {
  auto unknown = [&](int file) { return size_t(file) >= paths.size(); };
  for (const LayerSource& layer : layers) {
    if (layer.parts() < 1 || layer.parts() > MAX_PARTS || layer.experts() < 1 ||
        layer.offsets.size() != size_t(layer.experts()) * layer.parts() ||
        layer.files.size() != layer.offsets.size() ||
        std::any_of(layer.files.begin(), layer.files.end(), unknown)) {
      throw std::invalid_argument("a layer's experts must all have the same parts");
    }
  }
  Sources sources = {{}, std::move(layers)};
  for (const std::string& path : paths) {
    sources.files.push_back(std::make_unique<File>(path, direct));
  }
  return sources;
}

// Mapped experts go through a pool too, with a slot each, which tracks the pages brought in.
SlotPool make_pool(const Sources& sources, const std::vector<SlotClass>& classes, bool mapped) {
  std::vector<LayerShape> shapes;
  SlotClass all = {SIZE_MAX, 0};
  for (const LayerSource& layer : sources.layers) {
    shapes.push_back(layer.shape());
    all.slots += layer.experts();
  }
  return SlotPool(shapes, mapped ? std::vector{all} : classes);
}

}  // namespace

Store::Store(const std::vector<std::string>& paths, std::vector<LayerSource> layers,
             const StoreOptions& options)
    : sources_(open_sources(paths, std::move(layers), options.direct)),
      medium_(options.map ? map_files(sources_) : nullptr),
      mapped_(medium_ != nullptr),
      pool_(make_pool(sources_, options.classes, mapped_)),
      policy_(sources_.layers.size(), options.half_life),
      wave_(pool_.size()),
      loads_(pool_.size()) {
  if (!mapped_) medium_ = make_slots(sources_, options.classes);
  for (size_t layer = 0; layer < sources_.layers.size(); ++layer) {
    wave_ = std::min(wave_, pool_.slots_fitting(int(layer)));
  }
  unleased_.resize(pool_.class_of(pool_.size() - 1) + 1);
  for (int slot = 0; slot < pool_.size(); ++slot) {
    for (int size_class = 0; size_class <= pool_.class_of(slot); ++size_class)
      ++unleased_[size_class];
  }
  try {
    for (int i = 0; i < std::max(1, options.queue_depth); ++i) {
      readers_.emplace_back(&Store::read_parts, this);
    }
  } catch (const std::system_error&) {
    if (readers_.empty()) throw;  // under a limit on threads, fewer will do
  }
}

void Store::close() {
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  lock.unlock();
  queued_.notify_all();
  loaded_.notify_all();
  for (std::thread& reader : readers_) reader.join();
  lock.lock();
  medium_.reset();
  sources_.files.clear();
}

bool Store::direct() {
  std::lock_guard lock(mutex_);
  require_open();
  auto is_direct = [](const auto& file) { return file->direct(); };
  return !mapped_ && std::all_of(sources_.files.begin(), sources_.files.end(), is_direct);
}

Counters Store::counters() {
  std::lock_guard lock(mutex_);
  return counters_;
}

std::vector<Region> Store::regions() {
  std::lock_guard lock(mutex_);
  require_open();
  return medium_->regions();
}

std::vector<uint64_t> Store::addresses(int key) {
  if (!mapped_) throw std::invalid_argument("only a mapped store has fixed addresses");
  const int layer = index_of(key);
  std::lock_guard lock(mutex_);
  require_open();
  std::vector<uint64_t> addresses;
  for (int expert = 0; expert < sources_.layers[layer].experts(); ++expert) {
    for (int part = 0; part < sources_.layers[layer].parts(); ++part) {
      addresses.push_back(uintptr_t(medium_->address({layer, expert, NO_SLOT}, part)));
    }
  }
  return addresses;
}

void Store::assume_resident() {
  if (!mapped_) throw std::invalid_argument("only a mapped store can hold every expert");
  std::lock_guard lock(mutex_);
  require_open();
  for (int layer = 0; layer < int(sources_.layers.size()); ++layer) {
    for (int expert = 0; expert < sources_.layers[layer].experts(); ++expert) {
      if (pool_.slot_of(layer, expert) != NO_SLOT) continue;
      const int slot = pool_.claim(layer, expert, {});
      if (slot == NO_SLOT) continue;
      loads_[slot] = {.place = {layer, expert, slot}};
      pool_.unpin(slot);
    }
  }
}

std::vector<uint8_t> Store::residency(int key) {
  const int layer = index_of(key);
  std::lock_guard lock(mutex_);
  std::vector<uint8_t> in_ram;
  for (int expert = 0; expert < sources_.layers[layer].experts(); ++expert) {
    const int slot = pool_.slot_of(layer, expert);
    in_ram.push_back(mapped_ || (slot != NO_SLOT && loads_[slot].unfinished == 0));
  }
  return in_ram;
}

void Store::prefetch(int key, std::span<const int> experts) {
  const int layer = index_of(key);
  require_experts(layer, experts);
  std::lock_guard lock(mutex_);
  require_open();
  shelter_.next = layer;
  guesses_.assign(experts.begin(), experts.end());
  start_guesses();
}

void Store::set_counts(int key, std::span<const int> experts, std::span<const double> counts,
                       int64_t clock) {
  if (counts.size() != experts.size()) throw std::invalid_argument("each expert needs one count");
  const int layer = index_of(key);
  require_experts(layer, experts);
  std::lock_guard lock(mutex_);
  policy_.set(pool_, layer, experts, counts, clock);
}

void Store::set_floors(int key, std::span<const double> floors) {
  const int layer = index_of(key);
  if (int(floors.size()) != sources_.layers[layer].experts())
    throw std::invalid_argument("each expert needs one floor");
  std::lock_guard lock(mutex_);
  policy_.set_floors(layer, floors);
}

void Store::forget_demoted() {
  std::lock_guard lock(mutex_);
  ++epoch_;
  for (int slot = 0; slot < pool_.size(); ++slot) {
    const Place& place = loads_[slot].place;
    if (!place.demoted || pool_.slot_of(place.layer, place.expert) != slot) continue;
    pool_.pin(slot);
    pool_.vacate(slot);
    pool_.unpin(slot);
  }
}

int Store::key_at(int index) const {
  if (size_t(index) >= sources_.layers.size()) throw std::invalid_argument("no such layer");
  return sources_.layers[index].key;
}

int Store::index_of(int key) const {
  for (size_t layer = 0; layer < sources_.layers.size(); ++layer) {
    if (sources_.layers[layer].key == key) return int(layer);
  }
  throw std::invalid_argument("the store has no layer " + std::to_string(key));
}

void Store::require_open() const {
  if (closed_) throw ReadError("the model has been closed; load it again");
}

void Store::require_experts(int layer, std::span<const int> experts) const {
  for (int expert : experts) {
    if (expert < 0 || expert >= sources_.layers[layer].experts()) {
      throw std::invalid_argument("layer " + std::to_string(sources_.layers[layer].key) +
                                  " has no expert " + std::to_string(expert));
    }
  }
}

void Store::start_layer(int layer, bool in_prompt) {
  shelter_.in_prompt = in_prompt;
  shelter_.running = layer;
  if (shelter_.next == layer) {
    shelter_.next = NO_LAYER;
    guesses_.clear();
  }
}

// A right guess is still a read from the disk, not a hit.
void Store::count_use(int slot) {
  Load& load = loads_[slot];
  const bool guessed = std::exchange(load.guessed, false);
  if (guessed && load.unfinished > 0) return;  // counted when it finishes, like any miss
  ++(guessed && load.disk_bytes ? counters_.reads : counters_.hits);
}

// Takes over one of the slot's pins.
void Store::start_load(Place place, bool guessed) {
  const int parts = sources_.layers[place.layer].parts();
  loads_[place.slot] = {.place = place, .guessed = guessed, .unfinished = parts};
  queue_.push_back(place.slot);
  if (loading_++ == 0) loading_since_ = Clock::now();
}

// A wrong guess in flight delays the reads that follow. A prompt's many guesses are mostly right
// and should fill the disk's queue; a step's few are read one at a time.
void Store::start_guesses() {
  constexpr size_t MANY = 16;
  const int depth = guesses_.size() > MANY ? 3 : 1;
  while (!guesses_.empty() && loading_ < depth) {
    const int layer = shelter_.next, expert = guesses_.front();
    guesses_.pop_front();
    if (pool_.slot_of(layer, expert) != NO_SLOT) continue;
    const int slot =
        pool_.claim(layer, expert, {shelter_.running, layer, shelter_.in_prompt, true});
    if (slot == NO_SLOT) return guesses_.clear();
    start_load({layer, expert, slot}, true);
    queued_.notify_all();
  }
}

void Store::read_parts() {
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [&] { return closed_ || !queue_.empty(); });
    if (closed_) return;
    const int slot = queue_.front();
    Load& load = loads_[slot];
    if (load.started == 0 && !load.guessed && pool_.pins(slot) == 1) {
      queue_.pop_front();
      load.error = "nobody waits for this expert any more";
      finish_load(slot);
      continue;
    }
    const Place place = load.place;
    const int part = load.started++;
    if (load.started == sources_.layers[place.layer].parts()) queue_.pop_front();

    lock.unlock();
    size_t bytes = 0;
    std::string error;
    try {
      bytes = medium_->load(place, part);
    } catch (const std::exception& failure) {
      error = failure.what();
    }
    lock.lock();

    load.disk_bytes += bytes;
    if (load.error.empty()) load.error = error;
    if (--load.unfinished == 0) finish_load(slot);
  }
}

void Store::finish_load(int slot) {
  const Load& load = loads_[slot];
  if (load.error.empty()) {
    if (!load.guessed) ++(load.disk_bytes ? counters_.reads : counters_.hits);
    counters_.bytes += load.disk_bytes;
  } else {
    pool_.vacate(slot);
  }
  pool_.unpin(slot);
  if (--loading_ == 0) counters_.reading += Clock::now() - loading_since_;
  start_guesses();
  loaded_.notify_all();
}

}  // namespace headrace
