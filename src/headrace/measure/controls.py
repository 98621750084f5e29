"""What else the machine was doing during a run, and when that makes the run void."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from headrace.measure.records import Record
from headrace.platform.memory import swap_traffic_bytes
from headrace.platform.processors import busy_seconds, usable_processors
from headrace.sizes import MIB, format_size

# Verdicts depend on these limits, so changing one changes the bundle format's version.
MOST_SWAP_TRAFFIC = 16 * MIB
MOST_OUTSIDE_CORES = 0.3
MOST_OUTSIDE_SHARE = 0.1
MOST_PROBE_DRIFT = 1.3

_PROBE_BYTES = 128 * MIB
_PROBE_TRIES = 5

T = TypeVar("T")


@dataclass(frozen=True)
class Controls(Record):
    """None means not measured."""

    seconds: float
    cores: int
    outside_cores: float | None = None
    machine_swap_traffic_bytes: int | None = None
    process_swapped_bytes: int | None = None
    memory_gb_s_before: float | None = None
    memory_gb_s_after: float | None = None


def disturbance(controls: Controls) -> str | None:
    """Why a run under these conditions is void, if it is."""
    if swapped := controls.process_swapped_bytes:
        return f"swapping: {format_size(swapped)} of the process was in swap"
    if (traffic := controls.machine_swap_traffic_bytes or 0) > MOST_SWAP_TRAFFIC:
        return f"swapping: the machine moved {format_size(traffic)} to or from swap"
    most_outside = max(MOST_OUTSIDE_CORES, MOST_OUTSIDE_SHARE * controls.cores)
    if (outside := controls.outside_cores or 0) > most_outside:
        return f"outside load: others used {outside:.1f} of {controls.cores} cores"
    before, after = controls.memory_gb_s_before, controls.memory_gb_s_after
    if before and after and max(before, after) > MOST_PROBE_DRIFT * min(before, after):
        return f"drifting probes: memory went from {before:.1f} to {after:.1f} GB/s"
    return None


def watch(action: Callable[[], T], *, owns_the_work: bool) -> tuple[T, Controls]:
    """Outside load can be told apart only if this process and its children do all the work."""
    bandwidth = _probe_memory()
    swaps, busy, own = swap_traffic_bytes(), busy_seconds(), _own_seconds()
    started = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - started
    swaps_after, busy_after = swap_traffic_bytes(), busy_seconds()

    outside = swap_traffic = None
    if owns_the_work and busy is not None and busy_after is not None:
        outside = round(max(0.0, busy_after - busy - (_own_seconds() - own)) / seconds, 3)
    if swaps is not None and swaps_after is not None:
        swap_traffic = swaps_after - swaps
    return result, Controls(
        seconds=round(seconds, 3),
        cores=usable_processors().logical,
        outside_cores=outside,
        machine_swap_traffic_bytes=swap_traffic,
        memory_gb_s_before=bandwidth,
        memory_gb_s_after=_probe_memory(),
    )


def _own_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _probe_memory() -> float:
    """One thread's best read speed: the best of a few tries ignores a passing interruption."""
    words = np.ones(_PROBE_BYTES // 8, np.uint64)
    best = float("inf")
    for _ in range(_PROBE_TRIES):
        started = time.perf_counter()
        np.bitwise_or.reduce(words)
        best = min(best, time.perf_counter() - started)
    return round(_PROBE_BYTES / best / 1e9, 2)
