"""The GPU's tables as the host reads them (expert_slots.cuh)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes
from headrace.experts.heat import HALF_LIFE, TICKS_PER_TOKEN
from headrace.layers.ops import MoE

POPULARITY_HALF_LIFE = 1000  # tokens
POPULARITY_TOKENS = 2  # a floor is the uses expected in so many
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


class Popularity:
    """How often each expert has been chosen in the long run, by prompts' tokens too.

    A RAM tier behind a GPU mostly evicts experts that have lain unused for hundreds of tokens.
    Their decayed counts then say less about the next use than this does.
    """

    def __init__(self, moes: Sequence[MoE]) -> None:
        self._top_k = np.array([[moe.top_k] for moe in moes])
        shape = len(moes), max(len(moe.experts) for moe in moes)
        self._tallies, self._uses = np.zeros(shape, np.uint32), np.zeros(shape)

    def floors(self, table: Bytes) -> NDArray[np.float64]:
        """`table` has the GPU's running totals of uses, which may wrap around."""
        tallies = table.view(np.uint32).reshape(self._tallies.shape)
        new, self._tallies = tallies - self._tallies, tallies
        tokens = new.sum(axis=1, keepdims=True) / self._top_k
        self._uses = self._uses * np.exp2(-tokens / POPULARITY_HALF_LIFE) + new
        total = np.maximum(self._uses.sum(axis=1, keepdims=True), 1)
        return np.array(POPULARITY_TOKENS * self._top_k * self._uses / total)
