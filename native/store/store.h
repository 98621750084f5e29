// The RAM tier: a slot pool, the memory behind it, and the threads that fill it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "mailbox.h"
#include "medium.h"

namespace headrace {

struct StoreOptions {
  std::vector<SlotClass> classes;
  bool map;  // try mapping the files first; `classes` then serve only if that is refused
  bool direct;
  int queue_depth;
  double half_life;
};

using Clock = std::chrono::steady_clock;

struct Counters {
  uint64_t hits = 0;
  uint64_t reads = 0;
  uint64_t bytes = 0;
  std::chrono::duration<double> reading{};  // with any read in flight
  std::chrono::duration<double> waiting{};  // with a fetch held up by one
};

class Fetch;

// Any thread may call any method. Layers are named by their keys.
class Store {
 public:
  Store(const std::vector<std::string>& paths, std::vector<LayerSource> layers,
        const StoreOptions& options);
  ~Store() { close(); }
  void close();

  bool mapped() const { return mapped_; }
  int wave() const { return wave_; }
  int parts(int key) const { return sources_.layers[index_of(key)].parts(); }
  int key_at(int index) const;
  int key_after(int key) const { return key_at(index_of(key) + 1); }
  bool direct();
  Counters counters();
  std::vector<Region> regions();
  std::vector<uint64_t> addresses(int key);
  // For a caller that has pinned every region of a mapped store: no fetch need bring pages in.
  void assume_resident();
  std::vector<uint8_t> residency(int key);
  // Replaces the guesses of what will be fetched next, most likely first. They are read while the
  // disk has nothing else to do, until that layer is fetched.
  void prefetch(int key, std::span<const int> experts);
  // Takes a GPU's word for these experts' use counts, or that they are ON_GPU.
  void set_counts(int key, std::span<const int> experts, std::span<const double> counts,
                  int64_t clock);
  void set_floors(int key, std::span<const double> floors);
  // For a GPU whose slots may have held the wrong bytes. Covers demotions still under way too.
  void forget_demoted();

 private:
  friend class Fetch;
  friend class Lease;

  // What was last put in a slot. It holds a pin of its own until it is done.
  struct Load {
    Place place = {};
    bool guessed = false;  // and not asked for since
    int started = 0;       // parts
    int unfinished = 0;
    size_t disk_bytes = 0;
    std::string error = {};
  };

  int index_of(int key) const;
  void require_open() const;
  void require_experts(int layer, std::span<const int> experts) const;
  void start_layer(int layer, bool in_prompt);
  void count_use(int slot);
  void start_load(Place place, bool guessed);
  void start_guesses();
  void read_parts();
  void finish_load(int slot);

  Sources sources_;
  std::unique_ptr<Medium> medium_;
  bool mapped_;
  SlotPool pool_;
  FadingCounts policy_;
  int wave_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable loaded_;
  std::vector<Load> loads_;  // by slot
  std::deque<int> queue_;    // slots with parts that no reader has started
  int loading_ = 0;
  Clock::time_point loading_since_;
  Shelter shelter_;
  std::deque<int> guesses_;  // experts of the layer `shelter_.next`
  std::vector<Fetch*> fetches_;
  std::vector<int> unleased_;  // slots of each class or a larger one
  unsigned epoch_ = 0;         // a demotion counts only in the one that it began in
  Counters counters_;
  bool closed_ = false;
  std::vector<std::thread> readers_;
};

struct Group {
  std::vector<int> indices;         // into the experts asked for
  std::vector<uint64_t> addresses;  // of their parts
};

enum class Delivery {
  HITS_FIRST,  // a group lasts until the next is asked for
  IN_ORDER,    // likewise, in the order asked
  TOGETHER,    // every group lasts until the fetch ends, or is over and another needs its slots
};

// One layer's request for some experts. The store must outlive it.
class Fetch {
 public:
  Fetch(Store& store, int key, std::span<const int> experts, std::span<const float> heat,
        int64_t clock, Delivery delivery, bool in_prompt = false);
  Fetch(const Fetch&) = delete;
  ~Fetch();

  int parts() const { return store_.sources_.layers[layer_].parts(); }
  size_t part_bytes(int part) const { return store_.sources_.layers[layer_].part_bytes[part]; }
  bool has_all_slots() const;
  // Waits for more experts. After the last it checks that the bytes stayed good, and returns none.
  std::optional<Group> next();

 private:
  enum class State { WAITING, PINNED, DELIVERED, RELEASED };
  struct Item {
    int expert;
    int slot = NO_SLOT;
    State state = State::WAITING;
    bool own_load = false;
  };

  std::optional<Group> advance(std::unique_lock<std::mutex>& lock);
  void pin_hits();
  bool pin_resident(Item& item);
  void retry_others_failures();
  void admit_waiting();
  int claim(int expert);
  Group take_ready();
  void release(State state);
  void release_all();
  bool has(State state) const;

  Store& store_;
  int layer_;
  Delivery delivery_;
  std::vector<Item> items_;
  unsigned mark_;
  bool over_ = false;
  bool displaced_ = false;
};

}  // namespace headrace
