// How a block of an experts' product finds its work item. Each way also lets the next kernel start.
//
// The gate product calls `find<true>`, and may then read its inputs. The down product, which starts
// only after all those calls, calls `find<false>`. `scratch` is a word of shared memory.
#pragma once
#include "top_k.cuh"
#include "work_item.cuh"

// From Route's list.
struct Listed {
  const WorkItem* items;

  template <bool IS_FIRST>
  DEVICE WorkItem find(int index, u64& scratch) const {
    if constexpr (IS_FIRST) await_inputs();
    let_next_kernel_start();
    return load_item(items + index);
  }
};

// For a lone token: from Route's notices, so that hits are computed while misses are fetched. A
// late notice is treated as a miss, for which Route ends first. One that never came fails the step.
struct Announced {
  Listed listed;
  Notice* notices;
  u32* timed_out;

  template <bool IS_FIRST>
  DEVICE WorkItem find(int index, u64& scratch) const {
    if (threadIdx.x == 0) scratch = notices[index].await();
    __syncthreads();
    const u64 seen = scratch;
    if (seen != Notice::MISSING && seen != Notice::NONE) {
      let_next_kernel_start();
      return Notice::item(seen, index);
    }
    const WorkItem item = listed.find<IS_FIRST>(index, scratch);
    if (seen == Notice::MISSING || load_fresh(notices[index].word) != Notice::NONE) return item;
    store_now(*timed_out, 1u);
    return {};
  }
};

// For a lone token when every expert is resident: from the router's logits, with no Route between.
template <class R>
struct SelfChosen {
  ChoiceArgs choice;
  i64 first_slot, slot_bytes;
  Counters* counters;

  template <bool IS_FIRST>
  DEVICE WorkItem find(int index, u64& scratch) const {
    if constexpr (IS_FIRST) await_inputs();
    let_next_kernel_start();
    if (warp() == 0) {
      // The down product has time for the rest of Route's job, and nothing still reads its results.
      const bool records = !IS_FIRST && blockIdx.x == 0;
      const int expert = records ? top_k<R>(choice, 0, false)
                                 : Candidates<R>(choice.logits, choice.bias).take(index + 1).index;
      if (lane() == index) scratch = expert;
      if (records && lane() == 0) atomicAdd(&counters->uses, (u64)R::TOP_K);
    }
    __syncthreads();
    return {first_slot + (i64)scratch * slot_bytes, index, (short)scratch, 1};
  }
};
