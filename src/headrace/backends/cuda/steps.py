"""A step's inputs and results. They stay at fixed addresses, so that a graph can be replayed."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cuda.batch import ROW_BYTES, DeviceBatch
from headrace.backends.cuda.ops.sampling.launch import DRAW
from headrace.backends.cuda.runtime.arena import Arena, aligned
from headrace.backends.cuda.runtime.kernel import ceil_div
from headrace.backends.cuda.scratch import workspace_bytes
from headrace.backends.placement import PAGE_TOKENS, Placement
from headrace.backends.protocol import Span
from headrace.backends.sampling import SamplingMetadata

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

ROW = struct.Struct("5i")


def buckets(most_rows: int) -> list[int]:
    """The sizes of the captured graphs."""
    return [rows for rows in (1, 2, 4, *range(8, most_rows, 8)) if rows < most_rows] + [most_rows]


def _pages_per_span(placement: Placement) -> int:
    return ceil_div(placement.capacity.context, PAGE_TOKENS)


def _input_offsets(placement: Placement) -> list[int]:
    """Of the clock, the rows, the draws and the hidden rows, then the end."""
    rows = placement.capacity.step_rows
    sizes = 4, rows * ROW_BYTES, rows * DRAW.size, 4 * rows * placement.hidden_size
    return [int(offset) for offset in np.cumsum([0, *map(aligned, sizes)])]


def _page_table_bytes(placement: Placement) -> int:
    return aligned(4 * placement.capacity.sequences * _pages_per_span(placement))


def _workspace_bytes(placement: Placement) -> int:
    return max(
        workspace_bytes(placement.blocks, placement.hidden_size, rows, True)
        for rows in buckets(placement.capacity.step_rows)
    )


def device_bytes(placement: Placement) -> int:
    inputs = _input_offsets(placement)[-1]
    return inputs + _page_table_bytes(placement) + _workspace_bytes(placement)


class StepBuffers:
    def __init__(self, device: "Device", arena: Arena, placement: Placement) -> None:
        capacity = placement.capacity
        self._device = device
        self._width = placement.hidden_size
        _, self._rows_at, self._draws_at, self._hidden_at, nbytes = _input_offsets(placement)
        self._inputs = arena.zeros(nbytes)
        self._host = device.allocate_pinned(nbytes)
        self._host_bytes = self._host.data
        hidden = self._host[self._hidden_at :].view(np.float32)
        self._host_hidden = hidden[: capacity.step_rows * self._width].reshape(-1, self._width)
        self._pages_per_span = _pages_per_span(placement)
        self._page_table = arena.zeros(_page_table_bytes(placement))
        self._known_pages: list[tuple[int, ...]] = [()] * capacity.sequences
        self._workspace = arena.take(_workspace_bytes(placement))
        self.draws = self._inputs + self._draws_at

    def batch(self, rows: int) -> DeviceBatch:
        return DeviceBatch(
            tokens=rows,
            width=self._width,
            hidden=self._inputs + self._hidden_at,
            rows=self._inputs + self._rows_at,
            page_table=self._page_table,
            clock=self._inputs,
            workspace=self._workspace,
        )

    def upload(self, rows: int) -> None:
        """The first node of every graph."""
        self._device.upload(self._inputs, self._host[: self._hidden_at + 4 * rows * self._width])

    def write(
        self,
        spans: Sequence[Span],
        hidden: Floats,
        draws: Sequence[SamplingMetadata],
        rows: int,
        clock: int,
    ) -> None:
        """Set a step's inputs, padded to `rows`."""
        host, at = self._host_bytes, self._rows_at
        struct.pack_into("i", host, 0, clock)
        for index, span in enumerate(spans):
            first_page = index * self._pages_per_span
            if span.pages is not self._known_pages[index]:
                self._set_pages(index, tuple(span.pages))
            state_in, last = span.state if span.start else -1, span.length - 1
            for i in range(span.length):
                state_out = span.trail[i] if span.trail else span.state if i == last else -1
                length = 0 if i else span.length
                ROW.pack_into(host, at, span.start + i, first_page, length, state_in, state_out)
                at += ROW_BYTES
        for padding in range(at, self._rows_at + rows * ROW_BYTES, ROW_BYTES):
            ROW.pack_into(host, padding, -1, 0, 0, -1, -1)
        for row, draw in enumerate(draws):
            DRAW.pack_into(host, self._draws_at + row * DRAW.size, *draw)
        self._host_hidden[: len(hidden)] = hidden

    def _set_pages(self, index: int, pages: tuple[int, ...]) -> None:
        if pages != self._known_pages[index]:
            table = np.array(pages[: self._pages_per_span], np.int32)
            self._device.upload(self._page_table + 4 * index * self._pages_per_span, table)
        self._known_pages[index] = pages
