"""The backend that the others are tested against: it interprets traces in float32 NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headrace.arrays import Floats
from headrace.backends.placement import Placement
from headrace.backends.protocol import Inputs, Span
from headrace.backends.reference.ops import ReferenceOps
from headrace.backends.sampling import HostSampler, SamplingMetadata, draw_token
from headrace.checkpoint.values import read_rows
from headrace.layers.ops import Embedding
from headrace.layers.trace import Trace


@dataclass(frozen=True)
class ReferenceStep:
    outputs: list[Floats]
    sampler: HostSampler

    def tokens(self) -> list[int]:
        return self.sampler.tokens

    def logits(self, row: int) -> Floats:
        return np.array(self.outputs[0][row])

    def hidden(self) -> Floats:
        return self.outputs[-1]


class ReferencePrefill:
    def __init__(self, backend: "ReferenceBackend", span: Span) -> None:
        self._backend = backend
        self._start = span.start
        self._stream = np.empty((span.length, backend.placement.stage.stream_width), np.float32)

    def room_for_embeddings(self, tokens: int) -> None:
        return None

    def run(self, trace: Trace, chunk: Span, inputs: Inputs) -> None:
        stream = self._rows(chunk.start, chunk.end)
        given = {trace.input: stream, **inputs} if trace.input else inputs
        for output in self._backend.run(trace, [chunk], given):
            stream[:] = output

    def read(self, chunk: Span) -> Floats:
        return self._rows(chunk.start, chunk.end).copy()

    def logits(self, head: Trace, start: int, end: int) -> Floats:
        assert head.input
        return self._backend.run(head, [], {head.input: self._rows(start, end)})[0]

    def close(self) -> None:
        """Nothing was borrowed."""

    def _rows(self, start: int, end: int) -> Floats:
        return self._stream[start - self._start : end - self._start]


class ReferenceBackend:
    def __init__(self, placement: Placement, ops: type[ReferenceOps] = ReferenceOps) -> None:
        self.placement = placement
        self.ops = ops(placement)
        self.stores = self.ops.stores

    def run(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> list[Floats]:
        rows = dict(inputs)
        for value in trace.values:
            if value not in rows:
                rows[value] = self.ops.apply(value.op, spans, *(rows[x] for x in value.inputs))
        return [rows[value] for value in trace.outputs]

    def lookup(
        self, embedding: Embedding, tokens: Sequence[int], out: Floats | None = None
    ) -> Floats:
        return read_rows(embedding.table, embedding.row_ids(tokens)) * np.float32(embedding.scale)

    def forward(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> Floats:
        return self.run(trace, spans, inputs)[0]

    def start_step(
        self,
        trace: Trace,
        spans: Sequence[Span],
        inputs: Inputs,
        draws: Sequence[SamplingMetadata],
    ) -> ReferenceStep:
        outputs = self.run(trace, spans, inputs)
        return ReferenceStep(outputs, HostSampler(outputs[0], draws, draw_token))

    def write_caches(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> None:
        self.run(trace, spans, inputs)

    def begin_prefill(self, span: Span, longest_chunk: int) -> ReferencePrefill:
        return ReferencePrefill(self, span)

    def close(self) -> None:
        """Nothing but memory is held."""
