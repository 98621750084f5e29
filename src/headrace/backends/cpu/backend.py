"""The backend protocol on the CPU kernels. Each operation is one or a few native calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from time import perf_counter

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cpu.batch import Batch, Rows
from headrace.backends.cpu.embedding import EmbeddingFile
from headrace.backends.cpu.loaded import Loaded
from headrace.backends.cpu.lowering import Call
from headrace.backends.cpu.sampler import draw_token
from headrace.backends.lowering import Program
from headrace.backends.placement import Placement
from headrace.backends.protocol import Inputs, Lap, Span
from headrace.backends.sampling import HostSampler, SamplingMetadata
from headrace.experts.store import ExpertStore
from headrace.layers.ops import Embedding
from headrace.layers.trace import Trace


@dataclass(frozen=True, slots=True)
class CpuStep:
    sampler: HostSampler
    outputs: list[Floats]

    def tokens(self) -> list[int]:
        return self.sampler.tokens

    def logits(self, row: int) -> Floats:
        return np.array(self.outputs[0][row])

    def hidden(self) -> Floats:
        return self.outputs[1]


class CpuPrefill:
    def __init__(self, backend: "CpuBackend", span: Span) -> None:
        self._backend = backend
        self._span = span
        self._stream = np.empty((span.length, backend.placement.stage.stream_width), np.float32)

    def room_for_embeddings(self, tokens: int) -> None:
        return None

    def run(self, trace: Trace, chunk: Span, inputs: Inputs) -> None:
        program, stream = self._backend.loaded.prefills[trace], self._rows(chunk.start, chunk.end)
        is_last = chunk.end == self._span.end
        for output in self._backend.run(program, trace, [chunk], inputs, [stream], is_last):
            if output is not stream:
                stream[:] = output

    def read(self, chunk: Span) -> Floats:
        return self._rows(chunk.start, chunk.end).copy()

    def logits(self, head: Trace, start: int, end: int) -> Floats:
        program, span = self._backend.loaded.prefills[head], Span(start, end - start, (), 0)
        arrays = self.read(span), np.empty((span.length, head.outputs[0].width), np.float32)
        return self._backend.run(program, head, [span], {}, arrays)[0]

    def close(self) -> None:
        vars(self).clear()

    def _rows(self, start: int, end: int) -> Floats:
        return self._stream[start - self._span.start : end - self._span.start]


class CpuBackend:
    """`store` holds the experts of the placement's layers, and is the caller's to close.

    `on_lap`, once set, is told how long each call takes.
    """

    def __init__(
        self,
        placement: Placement,
        store: ExpertStore | None,
        threads: int,
        *,
        prefetch: bool = True,
    ) -> None:
        if placement.moes and store is None:
            raise ValueError("a placement with routed experts needs a store")
        self.placement = placement
        self.on_lap: Callable[[Lap], None] | None = None
        self._prefetch = prefetch
        self._last_step: Batch | None = None
        self._embeddings: dict[Embedding, EmbeddingFile] = {}
        self._files: dict[Path, FileIO] = {}
        self.loaded = Loaded(placement, threads)
        self.stores = self.loaded.context.stores
        if store:
            self.loaded.connect(store)
        try:
            self.loaded.memory.load()
        except BaseException:
            self.close()
            raise

    def lookup(
        self, embedding: Embedding, tokens: Sequence[int], out: Floats | None = None
    ) -> Floats:
        if embedding not in self._embeddings:
            self._embeddings[embedding] = EmbeddingFile(embedding, self._files)
        return self._embeddings[embedding].rows(self.loaded.memory.runner(), tokens, out)

    def forward(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> Floats:
        return self.run(self.loaded.steps[trace], trace, spans, inputs)[0]

    def start_step(
        self,
        trace: Trace,
        spans: Sequence[Span],
        inputs: Inputs,
        draws: Sequence[SamplingMetadata],
    ) -> CpuStep:
        outputs = self.run(self.loaded.steps[trace], trace, spans, inputs)
        started = perf_counter()
        sampler = HostSampler(outputs[0], draws, self.draw)
        if self.on_lap:
            self.on_lap(Lap("sampling", perf_counter() - started))
        return CpuStep(sampler, outputs)

    def write_caches(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> None:
        self.run(self.loaded.steps[trace], trace, spans, inputs)

    def draw(self, logits: Floats, draw: SamplingMetadata) -> int:
        return draw_token(self.loaded.memory.runner(), logits, draw)

    def begin_prefill(self, span: Span, longest_chunk: int) -> CpuPrefill:
        return CpuPrefill(self, span)

    def run(
        self,
        program: Program[Call],
        trace: Trace,
        spans: Sequence[Span],
        inputs: Inputs,
        external: Sequence[Floats] = (),
        prefetches: bool = True,
    ) -> list[Floats]:
        """The trace's outputs, which last until the next call."""
        bound = dict(zip(program.external, external, strict=False))
        prefetches = prefetches and self._prefetch
        batch = Batch(spans, self.loaded.workspace(), bound, prefetches, self._last_step)
        if not bound:
            self._last_step = batch
        if program.workspace_bytes(batch.rows) > len(self.loaded.workspace()):
            raise ValueError("the batch is larger than the workspace was planned for")
        for value, rows in inputs.items():
            batch[Rows(program.inputs[value], value.width)][:] = rows
        for call in program.kernels:
            if self.on_lap:
                self._time(call, batch, self.on_lap)
            else:
                call.run(batch)
        places = zip(program.outputs, trace.outputs, strict=True)
        return [batch[Rows(buffer, value.width)] for buffer, value in places]

    def close(self) -> None:
        """End the threads and give back the memory."""
        self._last_step = None
        self._embeddings.clear()
        while self._files:
            self._files.popitem()[1].close()
        self.loaded.memory.close()

    def _time(self, call: Call, batch: Batch, report: Callable[[Lap], None]) -> None:
        waited, started = sum(moe.wait_seconds for moe in self.loaded.moes), perf_counter()
        call.run(batch)
        seconds = perf_counter() - started
        waited = sum(moe.wait_seconds for moe in self.loaded.moes) - waited
        report(Lap(call.label, seconds - waited, call.nbytes(batch)))
        if waited:
            report(Lap("wait for experts to be fetched", waited))
