"""How fast pinned RAM reaches the GPU."""

import timeit
from contextlib import closing
from typing import TYPE_CHECKING

from headrace.platform.gpus import find_gpu

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

COPIES, ROUNDS = 4, 4


def upload_rate(device: "Device", target: int, nbytes: int) -> float:
    """Bytes per second, at best. It overwrites so many bytes of the GPU's memory at `target`."""
    source = device.allocate_pinned(nbytes)

    def upload() -> None:
        for _ in range(COPIES):
            device.upload(target, source)
        device.synchronize()

    return COPIES * nbytes / min(timeit.repeat(upload, repeat=ROUNDS, number=1))


def link_bandwidth() -> float | None:
    """None without a usable GPU."""
    if not (gpu := find_gpu()) or gpu.problem:
        return None
    from headrace.backends.cuda.runtime.driver import Device

    nbytes = 64 << 20
    with closing(Device()) as device:
        return upload_rate(device, device.allocate(nbytes), nbytes)
