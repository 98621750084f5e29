"""An open prompt's memory: its residual stream, its rows and pages, and a piece's workspace."""

from typing import TYPE_CHECKING

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cuda.batch import ROW_FIELDS, DeviceBatch
from headrace.backends.cuda.runtime.arena import aligned
from headrace.backends.cuda.runtime.kernel import ceil_div
from headrace.backends.cuda.scratch import workspace_bytes
from headrace.backends.placement import PAGE_TOKENS, Placement
from headrace.backends.protocol import Span

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

# Triton kernels take their pointers as 16-byte aligned, and a piece may start at any token.
PIECE_ROW_BYTES = 32


def _sizes(placement: Placement, tokens: int, longest_piece: int) -> list[int]:
    sizes = (
        4 * tokens * placement.hidden_size,
        PIECE_ROW_BYTES * tokens,
        4 * (1 + 3 + ceil_div(placement.capacity.context, PAGE_TOKENS)),
        workspace_bytes(placement.blocks, placement.hidden_size, longest_piece, False),
    )
    return [aligned(nbytes) for nbytes in sizes]


def borrowed_bytes(placement: Placement, tokens: int, longest_piece: int) -> int:
    return sum(_sizes(placement, tokens, longest_piece))


class Prompt:
    def __init__(
        self,
        device: "Device",
        placement: Placement,
        span: Span,
        longest_piece: int,
        address: int,
        clock: int,
    ) -> None:
        self._device = device
        self._width = placement.hidden_size
        self._span = span
        self._longest_piece = longest_piece
        starts = address + np.cumsum([0, *_sizes(placement, span.length, longest_piece)[:-1]])
        self._hidden, self._rows, self._clock, self._workspace = map(int, starts)
        self._page_table = self._clock + 16
        pages = span.pages[: ceil_div(span.start + span.length, PAGE_TOKENS)]
        device.upload(self._clock, np.array([clock, 0, 0, 0, *pages], np.int32))

    def piece(self, span: Span) -> DeviceBatch:
        before = span.start - self._span.start
        can_join = span.length < self._span.length <= self._longest_piece
        return DeviceBatch(
            tokens=span.length,
            width=self._width,
            hidden=self._hidden + 4 * before * self._width,
            rows=self._rows + PIECE_ROW_BYTES * before,
            page_table=self._page_table,
            clock=self._clock,
            workspace=self._workspace,
            piece=span,
            tokens_after=self._span.length - before - span.length,
            joined=self.piece(self._span) if can_join else None,
        )

    def fill(self, span: Span, hidden: Floats) -> DeviceBatch:
        batch = self.piece(span)
        rows = np.empty((span.length, len(ROW_FIELDS)), np.int32)
        rows[:] = 0, 0, 0, span.state if span.start else -1, span.state
        rows[:, 0] = np.arange(span.start, span.start + span.length)
        self._device.upload(batch.rows, rows)
        self._device.upload(batch.hidden, hidden)
        return batch
