"""Choosing the share of a step's missing experts that the CPU computes."""

import json
import math
import platform
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cuda.runtime import disk_cache

SECONDS = 1.0
MOST_TRIALS = 24
LIKENESS = 0.95  # of one input to the last, so that a layer misses a few experts, as in decoding
# Below this the hand-over costs more than it saves. Above that the cache stops following the text,
# because an expert that the CPU computes gets no slot.
LEAST_SHARE, GREATEST_SHARE = 0.4, 0.9
RIVAL_SHARE = 0.5  # tried against a calibrated share of zero
TWICE_AS_FAST = 2 / 3  # the share of a CPU that takes half the link's time


class Timed(NamedTuple):
    seconds: float
    misses: int


class MissCosts(NamedTuple):
    """What one missing expert adds to a step, in seconds."""

    fetched: float
    computed: float

    @property
    def balanced_share(self) -> float:
        """At which both ways end together."""
        return self.fetched / (self.fetched + self.computed)

    def best_share(self, resident: float) -> float:
        """`resident` is the part of the experts that the GPU holds. The larger it is, the more
        often a miss is alone, and the faster the CPU must be to be worth waking."""
        share = self.balanced_share
        least = max(LEAST_SHARE, min(0.25 + TWICE_AS_FAST * resident, TWICE_AS_FAST))
        return 0.0 if share < least else round(min(share, GREATEST_SHARE), 2)

    def describe(self, share: float) -> str:
        return (
            f"A missing expert takes {self.fetched * 1e6:.0f} us to fetch and "
            f"{self.computed * 1e6:.0f} us on the CPU, which gets up to {share:.0%} of them."
        )


def link_class(bytes_per_second: float) -> int:
    """Each generation or doubling of PCIe lanes is one class. They are centred on what links
    really carry, about 12.5 GB/s for 16 lanes of PCIe 3, so that noise stays within one."""
    return round(math.log2(bytes_per_second / 12.5e9))


def miss_costs(
    step: Callable[[Floats, float], Timed], width: int, setting: object, *, in_ram: bool = True
) -> MissCosts | None:
    """`step(hidden, cpu_share)` runs a step on one row. Results are kept for each `setting`.

    None if the steps miss nothing.
    """
    key = repr(("miss costs", 2, platform.node(), setting))
    if stored := disk_cache.read(key):
        return MissCosts(*json.loads(stored))
    trials: list[MissCosts] = []
    deadline = time.monotonic() + SECONDS
    random = np.random.default_rng(0)
    hidden = random.standard_normal((1, width), np.float32)
    step(hidden, 0.0)
    for _ in range(MOST_TRIALS):
        fresh = random.standard_normal((1, width), np.float32)
        hidden = LIKENESS * hidden + (1 - LIKENESS**2) ** 0.5 * fresh
        # Both ways need the experts in RAM. This step also warms the CPU's cache and flatters it.
        if not in_ram:
            step(hidden, 1.0)
        computed, fetched, resident = step(hidden, 1.0), step(hidden, 0.0), step(hidden, 0.0)
        if fetched.misses > resident.misses:
            fetch = (fetched.seconds - resident.seconds) / (fetched.misses - resident.misses)
            compute = fetch + (computed.seconds - fetched.seconds) / fetched.misses
            trials.append(MissCosts(fetch, compute))
        if time.monotonic() > deadline:
            break
    if not trials:
        return None
    costs = MissCosts(*(max(median(column), 1e-9) for column in zip(*trials, strict=True)))
    disk_cache.write(key, json.dumps(costs).encode())
    return costs
