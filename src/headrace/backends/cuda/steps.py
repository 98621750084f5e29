"""A step's inputs. They stay at fixed addresses, so that a graph can be replayed."""

import struct
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from headrace.backends.cuda.batch import ROW, DeviceBatch, set_rotary
from headrace.backends.cuda.lowering import Launch
from headrace.backends.cuda.ops.norm.launch import F32, copy_rows
from headrace.backends.cuda.ops.sampling.launch import DRAW
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.cuda.runtime.kernel import ceil_div
from headrace.backends.lowering import Buffer, Program, aligned
from headrace.backends.placement import PAGE_TOKENS, Capacity
from headrace.backends.protocol import Inputs, Span
from headrace.backends.sampling import SamplingMetadata


def buckets(most_rows: int) -> list[int]:
    """The sizes of the captured graphs."""
    return [rows for rows in (1, 2, 4, *range(8, most_rows, 8)) if rows < most_rows] + [most_rows]


class HiddenRows:
    """What an MTP block reads of a step. The graph leaves it in pinned memory, which spares each
    draft a copy and a second wait."""

    def __init__(self, arena: Ledger, capacity: Capacity, width: int) -> None:
        self.rows = arena.pinned(4 * capacity.step_rows * width).view(np.float32).reshape(-1, width)

    def fill(self, batch: DeviceBatch, source: Buffer) -> None:
        width, target = self.rows.shape[1], Buffer(0, 0, 0, 0)
        copy = copy_rows(source, F32, width, target, F32, width)
        copy(replace(batch, external={**batch.external, target: self.rows.ctypes.data}))


class StepBuffers:
    """One copy brings the clock, the rows, the draws, and then each of a program's inputs."""

    def __init__(
        self, arena: Ledger, capacity: Capacity, programs: Collection[Program[Launch]]
    ) -> None:
        self._arena = arena
        rows = capacity.step_rows
        sizes = map(aligned, (4, rows * ROW.size, rows * DRAW.size))
        self._rows_at, self._draws_at, self._inputs_at = accumulate(sizes)
        nbytes = max(self._input_offsets(program, rows)[-1] for program in programs)
        self.clock = arena.zeros(nbytes)
        self.rows, self.draws = self.clock + self._rows_at, self.clock + self._draws_at
        self._host = arena.pinned(nbytes)
        self._host_bytes = self._host.data
        self._pages_per_span = ceil_div(capacity.context, PAGE_TOKENS)
        self.page_table = arena.zeros(4 * capacity.sequences * self._pages_per_span)
        self._known_pages: list[tuple[int, ...]] = [()] * capacity.sequences
        self.on_new_pages: Callable[[Sequence[int]], None] = lambda pages: None
        self.workspace = arena.take(max(program.workspace_bytes(rows) for program in programs))

    def addresses(self, program: Program[Launch], rows: int) -> dict[Buffer, int]:
        """Of its inputs."""
        offsets = zip(program.external, self._input_offsets(program, rows), strict=False)
        return {buffer: self.clock + offset for buffer, offset in offsets}

    def upload(self, program: Program[Launch], rows: int) -> None:
        """The first node of every graph."""
        self._arena.device.upload(self.clock, self._host[: self._input_offsets(program, rows)[-1]])

    def write(
        self,
        program: Program[Launch],
        spans: Sequence[Span],
        inputs: Inputs,
        draws: Sequence[SamplingMetadata],
        rows: int,
        clock: int,
    ) -> None:
        """Set a step's inputs, padded to `rows`."""
        host, at = self._host_bytes, self._rows_at
        struct.pack_into("i", host, 0, clock)
        for index, span in enumerate(spans):
            first_page, state = index * self._pages_per_span, span.state
            if span.pages is not self._known_pages[index]:
                self._set_pages(index, tuple(span.pages))
            state_in, last = state if span.start else -1, span.length - 1
            for i in range(span.length):
                if span.trail:
                    out = span.trail[i]
                else:
                    out = state if i == last else dict(span.snapshots).get(span.start + i + 1, -1)
                length = 0 if i else span.length
                ROW.pack_into(host, at, span.start + i, first_page, length, state, state_in, out)
                at += ROW.size
            if span.images:
                own = self._host[at - span.length * ROW.size : at]
                set_rotary(own.view(np.int32).reshape(span.length, -1), span)
        for padding in range(at, self._rows_at + rows * ROW.size, ROW.size):
            ROW.pack_into(host, padding, -1, 0, 0, 0, -1, -1)
        for row, draw in enumerate(draws):
            DRAW.pack_into(host, self._draws_at + row * DRAW.size, *draw)
        at = self._inputs_at
        for value, buffer in program.inputs.items():
            given = inputs[value]
            np.ndarray(given.shape, np.float32, self._host, at)[:] = given
            at += rows * buffer.row_bytes

    def forget_pages(self) -> None:
        """The next step's are all new."""
        self._known_pages = [()] * len(self._known_pages)

    def _input_offsets(self, program: Program[Launch], rows: int) -> list[int]:
        """And then the end of the last."""
        sizes = (rows * buffer.row_bytes for buffer in program.external)
        return [*accumulate(sizes, initial=self._inputs_at)]

    def _set_pages(self, index: int, pages: tuple[int, ...]) -> None:
        if pages != self._known_pages[index]:
            self.on_new_pages(pages)
            table = np.array(pages[: self._pages_per_span], np.int32)
            self._arena.device.upload(self.page_table + 4 * index * self._pages_per_span, table)
        self._known_pages[index] = pages
