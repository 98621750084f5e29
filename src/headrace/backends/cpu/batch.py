"""The rows that a program runs on."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.backends.cpu import _kernels
from headrace.backends.lowering import Buffer
from headrace.backends.protocol import Span
from headrace.experts.heat import HALF_LIFE


class Rows(NamedTuple):
    """A value's place."""

    buffer: Buffer
    width: int


class Batch:
    """`prefetches` is off while later chunks of a prompt still need this layer's experts."""

    def __init__(
        self,
        spans: Sequence[Span],
        workspace: Bytes,
        external: Mapping[Buffer, Floats],
        prefetches: bool,
        last_step: "Batch | None",
    ) -> None:
        self.spans = spans
        self.rows = sum(span.length for span in spans)
        self.prefetches = prefetches
        self._workspace = workspace
        self._external = external
        # Making these anew would take a good part of a small model's step.
        self._tables: dict[Rows, _kernels.Table] = {}
        if last_step and last_step.rows == self.rows and not external:
            self._tables = last_step._tables

    def __getitem__(self, rows: Rows) -> Floats:
        buffer, width = rows
        if buffer in self._external:
            return self._external[buffer]
        return np.ndarray((self.rows, width), np.float32, self._workspace, buffer.offset(self.rows))

    def table(self, rows: Rows) -> _kernels.Table:
        if not (table := self._tables.get(rows)):
            table = self._tables[rows] = _kernels.Table(self[rows])
        return table

    @cached_property
    def native_spans(self) -> _kernels.Spans:
        return native_spans(self.spans)

    @cached_property
    def heat(self) -> Floats:
        """What each row's use of an expert still counts for at the end of its span."""
        ages = np.concatenate([np.arange(span.length)[::-1] for span in self.spans])
        heat: Floats = np.exp2(ages / -HALF_LIFE, dtype=np.float32)
        return heat


def native_spans(spans: Sequence[Span]) -> _kernels.Spans:
    native = _kernels.Spans()
    for span in spans:
        rotary = span.rotary.ravel().tolist() if span.images else ()
        native.add(span.start, span.length, span.pages, span.state, span.trail, rotary)
    return native
