"""Sampling on the GPU: inside a step's graph, and queued behind it for rows that need the host.

The host works out masks and penalties while the layers run. The stream's order then makes those
rows wait for them, so no kernel polls the host and nothing can time out.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.cuda.runtime.kernel import CudaKernel, ceil_div, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.sampling import (
    EDIT,
    MOST_LOGPROBS,
    Adjustment,
    Logprobs,
    LogprobsQuery,
    SamplingMetadata,
)

DRAW = struct.Struct(f"{len(SamplingMetadata._fields)}f")
SLICE, SLICES_A_BLOCK = 1024, 16
HISTOGRAMS, BINS = 3, 4096

_ADJUSTMENT = struct.Struct("5i")
_QUERY = struct.Struct("3i")
_LOGPROB = np.dtype([("id", np.int32), ("value", np.float32)])
_PEAK_BYTES = 12


def adjustment_bytes(vocabulary: int, rows: int) -> int:
    """A mask for every row, and as many edits as one row can have."""
    return rows * (_ADJUSTMENT.size + 4 * ceil_div(vocabulary, 32)) + EDIT.itemsize * vocabulary


class SamplerBuffers:
    def __init__(self, arena: Ledger, vocabulary: int, rows: int) -> None:
        self.vocabulary, self.rows = vocabulary, rows
        self.peaks = arena.take(_PEAK_BYTES * rows * ceil_div(vocabulary, SLICE))
        self.histograms = arena.take(4 * HISTOGRAMS * BINS * rows)
        self.masses = arena.take(4 * rows * ceil_div(vocabulary, SLICE))
        self.adjusted = arena.take(4 * rows * vocabulary)
        self.adjustments = arena.take(adjustment_bytes(vocabulary, rows))
        self.staged = arena.pinned(adjustment_bytes(vocabulary, rows))
        self.tokens = arena.pinned(4 * rows).view(np.int32)
        self.queries = arena.pinned(_QUERY.size * rows)
        results = arena.pinned(_LOGPROB.itemsize * rows * (1 + MOST_LOGPROBS))
        self.results = results.view(_LOGPROB).reshape(rows, -1)


class DeviceSampler:
    """`draws` is the address of each row's DRAW."""

    def __init__(self, launcher: Launcher, buffers: SamplerBuffers, draws: int) -> None:
        device = launcher.device
        self._launcher = launcher
        self._buffers = buffers
        self._vocabulary = buffers.vocabulary
        self._draws = draws
        self._slices = ceil_div(buffers.vocabulary, SLICE)
        self._alternatives = [0] * buffers.rows
        self._top_p_rows: set[int] = set()
        self._stream, self._uploaded = device.new_stream(), device.new_event()

    def draw(self, logits: int, rows: int) -> None:
        """The last kernels of a step's graph."""
        self._draw(logits, rows, adjustments=0)

    def follow(self, logits: int, draws: Sequence[SamplingMetadata]) -> None:
        """Once a step has started, queue what its graph leaves out."""
        # The kernels have the last word, since they see the settings in float32.
        self._top_p_rows = {
            row for row, draw in enumerate(draws) if draw.top_p < 1 and not draw.top_k
        }
        if any(not draws[row].adjusted for row in self._top_p_rows):
            self._finish(self._arguments(logits, 0), len(draws), with_top_p=True)

    def rehearse(self) -> None:
        """Name the kernels that run outside the graph, so that they are compiled with the rest."""
        self._draw(0, 1, self._buffers.adjustments, with_top_p=True)
        self._score(0, 1)

    def tokens(self, rows: int) -> list[int]:
        """Once the device has finished."""
        tokens: list[int] = self._buffers.tokens[:rows].tolist()
        return tokens

    def adjust(self, logits: int, adjustments: Sequence[Adjustment]) -> None:
        staged, words = self._buffers.staged.data, ceil_div(self._vocabulary, 32)
        at = first = _ADJUSTMENT.size * self._buffers.rows
        count, with_top_p = 0, any(each.row in self._top_p_rows for each in adjustments)
        for row, edits, mask in adjustments:
            bits = b"" if mask is None else mask[:words].tobytes()
            size = edits.nbytes + len(bits)
            if at + size > len(staged):
                self._draw_staged(logits, count, at, with_top_p)
                self._launcher.device.synchronize()
                at, count = first, 0
            staged[at : at + size] = edits.tobytes() + bits
            mask_at, mask_words = (at + edits.nbytes) // 4, -1 if mask is None else len(bits) // 4
            fields = row, at // 4, len(edits), mask_at, mask_words
            _ADJUSTMENT.pack_into(staged, count * _ADJUSTMENT.size, *fields)
            at, count = at + size, count + 1
        self._draw_staged(logits, count, at, with_top_p)

    def score(self, logits: int, queries: Sequence[LogprobsQuery]) -> None:
        for index, (row, alternatives, token) in enumerate(queries):
            count = self._alternatives[row] = min(alternatives, self._vocabulary)
            _QUERY.pack_into(self._buffers.queries.data, index * _QUERY.size, row, count, token)
        self._score(logits, len(queries))

    def logprobs(self, row: int) -> Logprobs:
        (_, logprob), *top = self._buffers.results[row, : 1 + self._alternatives[row]].tolist()
        return Logprobs(logprob, tuple(top))

    def _draw_staged(self, logits: int, count: int, nbytes: int, with_top_p: bool) -> None:
        device = self._launcher.device
        # On a stream of its own, the copy runs beside the layers.
        device.upload(self._buffers.adjustments, self._buffers.staged[:nbytes], self._stream)
        device.record(self._uploaded, self._stream)
        device.follow(self._uploaded)
        self._draw(logits, count, self._buffers.adjustments, with_top_p)

    def _draw(self, logits: int, count: int, adjustments: int, with_top_p: bool = False) -> None:
        arguments = self._arguments(logits, adjustments)
        peaks = template("FindPeaks", self._vocabulary, bool(adjustments))
        self._launch(peaks, self._slices, count, arguments)
        self._finish(arguments, count, with_top_p)

    def _finish(self, arguments: dict[str, int], count: int, with_top_p: bool) -> None:
        blocks = ceil_div(self._slices, SLICES_A_BLOCK)
        for _ in range(HISTOGRAMS + 1 if with_top_p else 0):
            self._launch(template("TopP", self._vocabulary), blocks, count, arguments)
            arguments = arguments | {"passes": arguments["passes"] + 1}
        self._launch(template("DrawToken", self._vocabulary), 1, count, arguments)

    def _arguments(self, logits: int, adjustments: int) -> dict[str, int]:
        return {
            "logits": logits,
            "draws": self._draws,
            "adjustments": adjustments,
            "adjusted": self._buffers.adjusted,
            "peaks": self._buffers.peaks,
            "histograms": self._buffers.histograms,
            "masses": self._buffers.masses,
            "passes": 0,
            "tokens": self._buffers.tokens.ctypes.data,
        }

    def _launch(self, name: str, blocks: int, count: int, arguments: dict[str, int]) -> None:
        kernel = CudaKernel("sampling.cuh", name)
        self._launcher.launch("sampling", kernel, (blocks, count, 1), arguments)

    def _score(self, logits: int, count: int) -> None:
        kernel = CudaKernel(
            "logprobs.cuh", template("TopLogprobs", self._vocabulary, MOST_LOGPROBS)
        )
        arguments = {
            "logits": logits,
            "queries": self._buffers.queries.ctypes.data,
            "tokens": self._buffers.tokens.ctypes.data,
            "results": self._buffers.results.ctypes.data,
        }
        self._launcher.launch("logprobs", kernel, (count, 1, 1), arguments)


@dataclass(frozen=True, slots=True)
class DeviceStepSampler:
    """The `StepSampler` of the step whose logits are at this address."""

    sampler: DeviceSampler
    logits: int

    def adjust(self, adjustments: Sequence[Adjustment]) -> None:
        self.sampler.adjust(self.logits, adjustments)

    def score(self, queries: Sequence[LogprobsQuery]) -> None:
        self.sampler.score(self.logits, queries)

    def logprobs(self, row: int) -> Logprobs:
        return self.sampler.logprobs(row)
