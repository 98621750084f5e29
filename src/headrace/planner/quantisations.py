"""Comparing the plans of one model's quantisations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.checkpoint import Checkpoint
from headrace.planner.needs import USUAL_CONTEXT

# Quality falls quickly below four bits a weight, and hardly rises above Q8_0's 8.5.
LEAST_GOOD_BITS, MOST_USEFUL_BITS = 4.0, 9.0


@dataclass(frozen=True)
class Candidate:
    """A quantisation that fits. `plan` is as `Plan.as_dict` gives it."""

    quant: str
    bits_per_weight: float
    plan: dict[str, Any]

    @property
    def all_on_gpu(self) -> bool:
        return not self.plan["cpu_layers"] and experts_held(self.plan["vram"]) in (None, 1)

    @property
    def needs_disk(self) -> bool:
        return not self.all_on_gpu and experts_held(self.plan["ram"]) not in (None, 1)


def experts_held(account: dict[str, int] | None) -> float | None:
    """The share that one memory's slots hold, of the experts that could use them."""
    if not account or not account["slots_for_every_expert"]:
        return None
    return min(1, account["slots"] / account["slots_for_every_expert"])


def bits_per_weight(checkpoint: Checkpoint) -> float:
    tensors = checkpoint.tensors.values()
    return 8 * sum(one.nbytes for one in tensors) / sum(math.prod(one.shape) for one in tensors)


def recommend(candidates: Sequence[Candidate]) -> tuple[Candidate, str]:
    """Spare memory buys quality, and quality is given up only to stay off the disk."""
    rising = sorted(candidates, key=lambda one: one.bits_per_weight)
    in_memory = [one for one in rising if not one.needs_disk]
    good = [one for one in in_memory if one.bits_per_weight >= LEAST_GOOD_BITS]
    has_gpu = any(one.plan["device"] == "cuda" for one in rising)
    context = min(USUAL_CONTEXT, max(one.plan["context"] for one in rising))
    roomy = [
        one
        for one in good
        if one.bits_per_weight <= MOST_USEFUL_BITS
        and one.plan["context"] >= context
        and (one.all_on_gpu or not has_gpu)
    ]
    if roomy:
        place = "on the GPU" if has_gpu else "in RAM"
        return roomy[-1], f"the largest of up to 9 bits a weight that fits whole {place}"
    if good:
        return good[0], "the smallest of 4 bits a weight or more, and it needs no disk"
    if in_memory:
        return in_memory[-1], "the largest that needs no disk"
    return rising[0], "the smallest, since all of them read experts from disk"
