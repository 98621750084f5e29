// The RAM slots that one transfer to a GPU reads from, and those it writes evicted experts to.
//
// RAM gives up its copy of an expert that the GPU holds before any other, and the GPU demotes what
// it evicts, so that the two tiers hold different experts (Wong and Wilkes, USENIX 2002).
#pragma once

#include "pinned.h"
#include "store.h"

namespace headrace {

// The store and the memory must outlive it.
class Lease {
 public:
  // It takes no slot that a fetch of `reserve` experts would need.
  Lease(Store& store, const PinnedMemory& pinned, int reserve);
  Lease(const Lease&) = delete;
  ~Lease() { release(); }

  // Keeps an expert where it is, and gives its parts' addresses for the GPU. They are null, and the
  // result false, unless the expert is in pinned memory now.
  bool hold(int key, int expert, unsigned long long* addresses);
  // Where the GPU is to copy its slot before reusing it. Null if RAM has the expert, or no room.
  Demotion demote(int key, int expert);
  // Every demotion so far has been carried out.
  void commit();
  // The whole transfer has.
  void end() { commit(), release(); }

 private:
  void release();
  int largest_class_to_spare() const;
  void count(int slot, int change);

  Store& store_;
  const PinnedMemory& pinned_;
  const int reserve_;
  unsigned epoch_;
  std::vector<int> held_;
  std::vector<Place> demoted_;
};

}  // namespace headrace
