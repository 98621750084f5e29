"""How fast the GPU, its memory and its link are."""

import timeit
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

COPIES, ROUNDS = 4, 4
LINK_BYTES, MEMORY_BYTES = 64 << 20, 128 << 20
# What prompts reach on a multiprocessor in a cycle: on an H100, and projected for GeForce cards.
DATA_CENTRE_MULTIPLY_ADDS, OTHER_MULTIPLY_ADDS = 450, 200


class GpuRates(NamedTuple):
    """Per second. The memory's bytes count both reads and writes."""

    link: float
    memory: float
    multiply_adds: float


def upload_rate(device: "Device", target: int, nbytes: int) -> float:
    """Bytes per second, at best. It overwrites so many bytes of the GPU's memory at `target`."""
    source = device.allocate_pinned(nbytes)
    return nbytes / _seconds(device, lambda: device.upload(target, source))


def gpu_rates(ordinal: int) -> GpuRates:
    from headrace.backends.cuda.runtime.driver import Device

    with closing(Device(ordinal)) as device:
        source, target = device.allocate(MEMORY_BYTES), device.allocate(MEMORY_BYTES)
        copying = _seconds(device, lambda: device.copy(target, source, MEMORY_BYTES))
        is_small = device.target.sums_halves_faster
        a_cycle = OTHER_MULTIPLY_ADDS if is_small else DATA_CENTRE_MULTIPLY_ADDS
        return GpuRates(
            link=upload_rate(device, target, LINK_BYTES),
            memory=2 * MEMORY_BYTES / copying,
            multiply_adds=a_cycle * device.target.multiprocessors * device.cycles_per_second(),
        )


def _seconds(device: "Device", copy: Callable[[], None]) -> float:
    def several() -> None:
        for _ in range(COPIES):
            copy()
        device.synchronize()

    return min(timeit.repeat(several, repeat=ROUNDS, number=1)) / COPIES
