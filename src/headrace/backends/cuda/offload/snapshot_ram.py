"""The state slots that a GPU keeps in RAM. Copies to them are queued, so no step waits for one."""

import mmap
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from headrace.arrays import Bytes
from headrace.backends.lowering import aligned
from headrace.backends.placement import Capacity

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

MOST_AHEAD = 8


class SnapshotRam:
    """Slots are first used in order, and take no memory until shortly before."""

    def __init__(self, capacity: Capacity) -> None:
        self.slots, self.slot_bytes = capacity.ram_state_slots, 0
        self._ahead = min(capacity.sequences, MOST_AHEAD)
        self._threads = ThreadPoolExecutor(self._ahead, "headrace-snapshots")
        self._blocks: list[Future[Bytes]] = []
        self._pinned: dict[int, bool] = {}

    def reserve(self, nbytes: int) -> slice:
        """A part of every slot."""
        start, self.slot_bytes = self.slot_bytes, self.slot_bytes + aligned(nbytes)
        return slice(start, start + nbytes)

    def slot(self, index: int, device: "Device") -> Bytes:
        while len(self._blocks) < min(index + 1 + self._ahead, self.slots):
            self._blocks.append(self._threads.submit(self._resident_block))
        block = self._blocks[index].result()
        if (address := block.ctypes.data) not in self._pinned:
            # If the driver refuses, copies are only slower.
            self._pinned[address] = device.pin(address, block.nbytes, read_only=False) is not None
        return block

    def close(self, device: "Device") -> None:
        self._threads.shutdown(cancel_futures=True)
        if pinned := [*filter(self._pinned.get, self._pinned)]:
            device.bind()
            device.synchronize()
            for address in pinned:
                device.unpin(address)
        self._blocks.clear()

    def _resident_block(self) -> Bytes:
        """In a virtual machine, faulting it in takes a hundred times as long as a copy."""
        block = np.frombuffer(mmap.mmap(-1, self.slot_bytes, mmap.MAP_PRIVATE), np.uint8)
        block.fill(0)
        return block
