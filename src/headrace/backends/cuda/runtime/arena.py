"""One allocation holds everything on the GPU, so the budget is kept by construction.

Whatever takes memory asks a `Ledger`. The planner gives it one that only counts, and the backend an
`Arena`, so the two cannot disagree.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes
from headrace.backends.lowering import ALIGNMENT, aligned
from headrace.backends.placement import Use
from headrace.checkpoint.tensor import Extent
from headrace.checkpoint.values import read_into

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

# The matrix kernels copy whole panels, and so may read this far past a matrix's end.
OVERREAD_BYTES = 2048
READERS = 8
READ_BYTES = 4 << 20


class Ledger:
    """Its addresses lead nowhere."""

    def __init__(self) -> None:
        self.used = Counter[Use]()
        self.page_arrays: list[tuple[int, int]] = []  # the address and bytes of all that is "kv"
        self.pinned_bytes = 0
        self._next = ALIGNMENT

    @property
    def device(self) -> "Device":
        raise NotImplementedError("only an arena has a device")

    def take(self, nbytes: int, use: Use = "workspace") -> int:
        self.used[use] += aligned(nbytes)
        address, self._next = self._next, self._next + aligned(nbytes)
        if use == "kv":
            self.page_arrays.append((address, nbytes))
        return address

    def zeros(self, nbytes: int) -> int:
        return self.take(nbytes)

    def floats(self, count: int, make: Callable[[], NDArray[Any]]) -> int:
        """Small weights, as float32."""
        return self.take(4 * count, "dense")

    def want(self, extent: Extent) -> int:
        """Room for a file range, which `load` fills."""
        return self.take(extent.nbytes, "dense")

    def pinned(self, nbytes: int) -> Bytes:
        """Zeroed host memory that kernels reach at the same address."""
        self.pinned_bytes += nbytes
        return np.zeros(nbytes, np.uint8)


class Arena(Ledger):
    def __init__(self, device: "Device", nbytes: int) -> None:
        super().__init__()
        self._device = device
        self._next = device.allocate(nbytes + OVERREAD_BYTES)
        self._end = self._next + nbytes
        self._wanted: list[tuple[int, Extent]] = []

    @property
    def device(self) -> "Device":
        return self._device

    def take(self, nbytes: int, use: Use = "workspace") -> int:
        assert self._next + aligned(nbytes) <= self._end, "more is taken than was counted"
        return super().take(nbytes, use)

    def zeros(self, nbytes: int) -> int:
        address = self.take(nbytes)
        self._device.zero(address, nbytes)
        return address

    def floats(self, count: int, make: Callable[[], NDArray[Any]]) -> int:
        address = super().floats(count, make)
        self._device.upload(address, make().astype(np.float32).reshape(count))
        return address

    def want(self, extent: Extent) -> int:
        address = super().want(extent)
        self.fill(address, extent)
        return address

    def fill(self, address: int, extent: Extent) -> None:
        self._wanted.append((address, extent))

    def pinned(self, nbytes: int) -> Bytes:
        return self._device.allocate_pinned(nbytes)

    def load(self) -> None:
        """Each reader has a small pinned buffer, so no weight stays in RAM."""
        queue: SimpleQueue[list[tuple[int, Extent]]] = SimpleQueue()
        for group in _groups(self._wanted):
            queue.put(group)
        self._wanted = []
        device = self._device
        buffers = device.allocate_pinned(READERS * READ_BYTES).reshape(READERS, -1)

        def read(buffer: Bytes, stream: object) -> None:
            device.bind()
            for group in _drain(queue):
                free = buffer
                for address, extent in group:
                    filled, free = np.split(free, [extent.nbytes])
                    read_into(extent, filled)
                    device.upload(address, filled, stream)
                device.synchronize(stream)

        with ThreadPoolExecutor(READERS) as pool:
            try:
                list(pool.map(read, buffers, [device.new_stream() for _ in buffers]))
            finally:
                list(_drain(queue))  # after an error or Ctrl-C, the readers stop at once


def _drain(queue: SimpleQueue[list[tuple[int, Extent]]]) -> Iterator[list[tuple[int, Extent]]]:
    try:
        while True:
            yield queue.get_nowait()
    except Empty:
        return


def _groups(wanted: Sequence[tuple[int, Extent]]) -> Iterator[list[tuple[int, Extent]]]:
    """The ranges in file order, cut and gathered so that each group fits a reader's buffer."""
    group: list[tuple[int, Extent]] = []
    room = READ_BYTES
    for address, extent in sorted(wanted, key=lambda pair: (str(pair[1].path), pair[1].offset)):
        for at in range(0, extent.nbytes, READ_BYTES):
            nbytes = min(READ_BYTES, extent.nbytes - at)
            if nbytes > room:
                yield group
                group, room = [], READ_BYTES
            group.append((address + at, replace(extent, offset=extent.offset + at, nbytes=nbytes)))
            room -= nbytes
    yield group
