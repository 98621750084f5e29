"""The GPU's tables as the host reads them (expert_slots.cuh), and telling the RAM tier of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes
from headrace.experts.heat import HALF_LIFE
from headrace.experts.store import ExpertStore
from headrace.layers.ops import MoE

TICKS_PER_TOKEN = 16
ENTRY = np.dtype([("slot", "i4"), ("warmth", "u4")])
MOVE = np.dtype(
    [
        ("slot", "i8"),
        ("expert", "i4"),
        ("evicted", "i4"),
        ("demoted_to", "i8"),
        ("demoted_bytes", "i4"),
        ("is_dropped", "i4"),
    ]
)
MOVES_HEADER_BYTES = 16  # it starts with their number


def moves_bytes(experts: int) -> int:
    return MOVES_HEADER_BYTES + MOVE.itemsize * experts


class Residency(NamedTuple):
    """Of each expert, by layer."""

    on_gpu: list[NDArray[np.bool_]]
    counts: list[NDArray[np.float64]]  # of its uses, decayed

    @classmethod
    def of(cls, table: Bytes, moes: Sequence[MoE], clock: int) -> "Residency":
        entries = table.view(ENTRY).reshape(len(moes), -1)
        ticks = (entries["warmth"] - np.uint32(clock * TICKS_PER_TOKEN % 2**32)).view(np.int32)
        counts = np.exp2(np.clip(ticks / (TICKS_PER_TOKEN * HALF_LIFE), -300, 32))
        rows = [np.s_[layer, : len(moe.experts)] for layer, moe in enumerate(moes)]
        return cls([entries["slot"][row] >= 0 for row in rows], [counts[row] for row in rows])

    def tell(self, store: ExpertStore, moes: Sequence[MoE], clock: int) -> None:
        for moe, on_gpu, counts in zip(moes, self.on_gpu, self.counts, strict=True):
            store.set_counts(moe.layer, counts, on_gpu, clock)
