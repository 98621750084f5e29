"""Staging the next layer's likely misses while a step computes (prefetch.cuh)."""

from collections.abc import Sequence

import numpy as np

from headrace.backends.blocks import MoE
from headrace.backends.cuda.offload.slot_layout import CUT_BYTES, SEGMENT_BYTES, first_segments
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.kernel import CudaKernel
from headrace.backends.cuda.runtime.launcher import Launcher

GUESSES, STAGED_BYTES = 4, SEGMENT_BYTES + 128  # as in prefetch.cuh
NO_STAGING = 0, 0, 0, 0
STAGE = CudaKernel("prefetch.cuh", "StageGuesses")
END = CudaKernel("prefetch.cuh", "EndRounds")
MOST_BLOCKS = 4  # these fill a PCIe 5 link; a small GPU spares fewer
PATIENCE_NANOSECONDS = 100_000_000
BREADTH = 1.5  # times top-k. The link would idle otherwise, so a doubtful guess is worth making
# The kernels' `Rounds`. No piece has the stamp of round 1, and that round is already closed.
FIRST_ROUNDS = np.array([3, 0, 0, 0, *[-1] * 2 * GUESSES], np.int32)


def _most_segments(moes: Sequence[MoE]) -> int:
    return max(first_segments(block)[-1] for block in moes)


def table_sizes(moes: Sequence[MoE]) -> list[int]:
    segments = GUESSES * _most_segments(moes)
    return [FIRST_ROUNDS.nbytes, segments * STAGED_BYTES, 8 * segments, CUT_BYTES * len(moes)]


def breadth(block: MoE) -> int:
    """How many of a token's likeliest experts may be staged."""
    return min(int(BREADTH * block.top_k), len(block.experts), 32)


class Prefetcher:
    def __init__(
        self, launcher: Launcher, arena: Arena, moes: Sequence[MoE], cuts: list[list[int]]
    ) -> None:
        self._launcher = launcher
        self._blocks = max(1, min(MOST_BLOCKS, launcher.target.multiprocessors // 16))
        _, segment_bytes, stamp_bytes, _ = table_sizes(moes)
        self._rounds = arena.put(FIRST_ROUNDS)
        buffers = arena.take(segment_bytes), arena.zeros(stamp_bytes)
        self.staging = self._rounds, *buffers, _most_segments(moes)
        self._cuts = arena.put(np.array(cuts, np.int64))
        self._experts = max(len(block.experts) for block in moes)

    def stage(self, clock: int, link: Sequence[float], stream: object) -> None:
        arguments = *self.staging, *link, self._cuts, self._experts, clock, PATIENCE_NANOSECONDS
        self._launcher.launch(
            "transfer: likely experts", STAGE, (self._blocks, 1, 1), arguments, stream=stream
        )

    def end_step(self, clock_address: int) -> None:
        self._launcher.launch("route", END, (1, 1, 1), (self._rounds, clock_address))
