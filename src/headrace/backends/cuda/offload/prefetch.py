"""Staging the next layer's likely misses while a step computes (prefetch.cuh)."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from headrace.backends.cuda.offload.slot_layout import CUT_BYTES, SEGMENT_BYTES, first_segments
from headrace.backends.cuda.runtime.kernel import Arguments, CudaKernel, flattener, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.lowering import aligned
from headrace.layers.ops import MoE

GUESSES, STAGED_BYTES = 4, SEGMENT_BYTES + 128  # as in prefetch.cuh
NO_STAGING = {"rounds": 0, "segments": 0, "stamps": 0, "segments_each": 0}
END = CudaKernel("prefetch.cuh", "EndRounds")
MOST_BLOCKS = 4  # these fill a PCIe 5 link; a small GPU spares fewer
PATIENCE_NANOSECONDS = 100_000_000
BREADTH = 1.5  # times top-k. The link would idle otherwise, so a doubtful guess is worth making
# The kernels' `Rounds`. No segment has the stamp of round 1, and that round is already closed.
FIRST_ROUNDS = np.array([3, 0, 0, 0, *[-1] * 2 * GUESSES, 0, 0], np.int32)


def _most_segments(moes: Sequence[MoE]) -> int:
    return max(first_segments(moe)[-1] for moe in moes)


def _sizes(moes: Sequence[MoE]) -> list[int]:
    segments = GUESSES * _most_segments(moes)
    sizes = FIRST_ROUNDS.nbytes, segments * STAGED_BYTES, 8 * segments, CUT_BYTES * len(moes)
    return [*map(aligned, sizes)]


def staging_bytes(moes: Sequence[MoE]) -> int:
    """What a `Prefetcher` takes of the slots' memory."""
    return sum(_sizes(moes)) if len(moes) > 1 else 0


def breadth(moe: MoE) -> int:
    """How many of a token's likeliest experts may be staged."""
    return min(int(BREADTH * moe.top_k), len(moe.experts), 32)


class Prefetcher:
    def __init__(
        self,
        launcher: Launcher,
        address: int,
        moes: Sequence[MoE],
        cuts: list[Arguments],
        *,
        mapped: bool,
    ) -> None:
        self._kernel = CudaKernel("prefetch.cuh", template("StageGuesses", mapped))
        self._launcher = launcher
        self._blocks = max(1, min(MOST_BLOCKS, launcher.target.multiprocessors // 16))
        self._rounds, segments, stamps, self._cuts, _ = accumulate(_sizes(moes), initial=address)
        launcher.device.upload(self._rounds, FIRST_ROUNDS)
        launcher.device.zero(stamps, self._cuts - stamps)
        launcher.device.upload(self._cuts, np.fromiter(flattener(cuts)(cuts), np.int64))
        self.staging = {
            "rounds": self._rounds,
            "segments": segments,
            "stamps": stamps,
            "segments_each": _most_segments(moes),
        }
        self._experts = max(len(moe.experts) for moe in moes)

    def stage(self, clock: int, link: Arguments, stream: object) -> None:
        arguments = {
            "staging": self.staging,
            "link": link,
            "cuts": self._cuts,
            "experts": self._experts,
            "clock": clock,
            "patience_nanoseconds": PATIENCE_NANOSECONDS,
        }
        self._launcher.launch(
            "transfer: likely experts", self._kernel, (self._blocks, 1, 1), arguments, stream=stream
        )

    def end_step(self, clock_address: int) -> None:
        arguments = {"rounds": self._rounds, "clock": clock_address}
        self._launcher.launch("route", END, (1, 1, 1), arguments)
