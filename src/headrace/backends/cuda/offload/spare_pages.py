"""Expert slots in the KV pages that no sequence has.

Neither moves: a slot overlies some pages of one cache, and has no capacity while any of them is
taken. A page is taken by whatever is about to write it, and is free again when the engine says so.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from headrace.arrays import Bytes
from headrace.backends.lowering import ALIGNMENT
from headrace.backends.protocol import CacheStore

GOLDEN_RATIO = (1 + 5**0.5) / 2


class SparePages:
    """`arrays` has the address and the bytes of each array of `pages` pages, and `experts` the
    size of each expert. There are at most `most` slots, in the pages that are taken last."""

    def __init__(
        self, arrays: Sequence[tuple[int, int]], pages: int, experts: Sequence[int], most: int
    ) -> None:
        # Whichever pages are left, their slots have the model's own mix of sizes.
        sizes = (experts[int(i * GOLDEN_RATIO % 1 * len(experts))] for i in count())
        slots = [slot for array in arrays for slot in islice(_cut(*array, pages, sizes), most)]
        table = np.array(sorted(slots, reverse=True)[:most], np.int64).reshape(-1, 4)
        self._first, self._end, self.addresses, self._sizes = table.T
        self._taken = np.zeros(pages, bool)
        self.capacities = self._sizes.astype(np.uint32)

    def __len__(self) -> int:
        return len(self._sizes)

    def mark(self, pages: Sequence[int], *, taken: bool) -> bool:
        """Whether that is news of any of them."""
        indices = np.array(pages, np.intp)
        if (self._taken[indices] == taken).all():
            return False
        self._taken[indices] = taken
        before = np.concatenate([[0], np.cumsum(self._taken)])
        is_free = before[self._end] == before[self._first]
        self.capacities = (self._sizes * is_free).astype(np.uint32)
        return True


def _cut(
    address: int, nbytes: int, pages: int, sizes: Iterator[int]
) -> Iterator[tuple[int, int, int, int]]:
    """From the array's end: each slot's first page, the page after its last, address and size."""
    page_bytes, end = nbytes // pages, nbytes // ALIGNMENT * ALIGNMENT
    for size in sizes:
        if (start := end - size) < 0:
            return
        yield start // page_bytes, -(-end // page_bytes), address + start, size
        end = start


@dataclass(frozen=True)
class TakingStore:
    """A paged cache that `take`s each page before it writes there."""

    store: CacheStore
    take: Callable[[Sequence[int]], None]

    def copy(self, source: int, target: int) -> None:
        self.take([target])
        self.store.copy(source, target)

    def export(self, unit: int) -> Bytes:
        return self.store.export(unit)

    def import_(self, unit: int, data: Bytes) -> None:
        self.take([unit])
        self.store.import_(unit, data)
