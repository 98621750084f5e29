"""One allocation holds everything on the GPU, so the budget is kept by construction."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes
from headrace.backends.cuda.runtime.kernel import round_up
from headrace.backends.cuda.scratch import ALIGNMENT
from headrace.checkpoint.tensor import Extent
from headrace.checkpoint.values import read_into

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

# The matrix kernels copy whole panels, and so may read this far past a matrix's end.
OVERREAD_BYTES = 2048
READERS = 8
READ_BYTES = 4 << 20


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


class Arena:
    def __init__(self, device: "Device", nbytes: int) -> None:
        self._device = device
        self._next = device.allocate(nbytes + OVERREAD_BYTES)
        self._end = self._next + nbytes
        self._wanted: list[tuple[int, Extent]] = []

    def take(self, nbytes: int) -> int:
        address, self._next = self._next, self._next + aligned(nbytes)
        assert self._next <= self._end, "the footprint is too small"
        return address

    def zeros(self, nbytes: int) -> int:
        address = self.take(nbytes)
        self._device.zero(address, nbytes)
        return address

    def put(self, array: NDArray[Any]) -> int:
        address = self.take(array.nbytes)
        self._device.upload(address, array)
        return address

    def want(self, extent: Extent, address: int | None = None) -> int:
        """Room for a file range, which `load` fills."""
        address = address or self.take(extent.nbytes)
        self._wanted.append((address, extent))
        return address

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
            group.append((address + at, Extent(extent.path, extent.offset + at, nbytes)))
            room -= nbytes
    yield group
