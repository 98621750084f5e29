#include "pool.h"

#include <chrono>

namespace headrace {
namespace {

using Clock = std::chrono::steady_clock;

// A waiting thread first only spins, for as long as the Python between two operations or a GPU's
// layer takes. Then it also yields, and at last it sleeps, from which waking is slow.
constexpr auto SPIN_TIME = std::chrono::microseconds(150);
constexpr auto WAKEFUL_TIME = std::chrono::microseconds(1000);
constexpr int SPINS_PER_CLOCK = 64;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

template <class Ready>
bool spin_until(Ready ready) {
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; waited < WAKEFUL_TIME; waited = Clock::now() - start) {
    if (waited > SPIN_TIME) std::this_thread::yield();
    for (int spin = 0; spin < SPINS_PER_CLOCK; ++spin) {
      if (ready()) return true;
      relax();
    }
  }
  return false;
}

}  // namespace

// Waking can take longer than all the tasks. A thread that went straight back to sleep would then
// be late for every round of them.
template <class Ready>
void Pool::Gate::wait(Ready ready) {
  while (!spin_until(ready)) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    if (!ready()) changed_.wait(lock);
    --sleepers_;
  }
}

void Pool::Gate::notify() {
  if (sleepers_ == 0) return;
  // A sleeper that has counted itself holds the mutex until it really waits.
  {
    std::lock_guard lock(mutex_);
  }
  changed_.notify_all();
}

Pool::Pool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) {
      workers_.emplace_back([this] {
        while (!stopping_) {
          work_.wait([this] { return unclaimed_ > 0 || stopping_; });
          take_tasks();
        }
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  work_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(int count, const void* task, void (*call)(const void*, int)) {
  if (count <= 1 || workers_.empty()) {
    for (int i = 0; i < count; ++i) call(task, i);
    return;
  }
  task_ = task;
  call_ = call;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  work_.notify();
  take_tasks();
  finish_.wait([this] { return unfinished_ == 0; });
}

// A claim never has to be retried, and a thread reports its tasks once: with many threads and
// short tasks, these two counters are what they wait for.
void Pool::take_tasks() {
  int done = 0;
  for (int left; (left = unclaimed_--) > 0; ++done) call_(task_, count_ - left);
  if (done > 0 && (unfinished_ -= done) == 0) finish_.notify();
}

}  // namespace headrace
