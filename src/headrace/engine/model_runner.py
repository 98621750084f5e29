"""A model laid over its backends: the host runs the first layers, and GPUs the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.backends.placement import Capacity
from headrace.backends.protocol import Backend, HostBackend, Span, Step
from headrace.backends.sampling import SamplingMetadata
from headrace.engine.cache.groups import CacheGroup
from headrace.experts.counters import TierCounters
from headrace.layers.caches import Recurrent
from headrace.layers.ngrams import NgramEmbedding
from headrace.layers.ops import Embedding
from headrace.layers.trace import Stage, Trace
from headrace.layers.values import Value
from headrace.models import Model
from headrace.vision.encoder import ImageEncoder

# A shorter pass is over on the CPU before the layers have crossed the link.
LEAST_STREAMED_TOKENS = 32
# With several GPUs, a pass has so many parts for each that waits while the first part sets out.
PIPELINED_PARTS = 8
Texts = Sequence[Sequence[int]]  # for each span, its sequence's tokens at least up to its start


class Tiers(Protocol):
    """Whatever holds some layers' experts."""

    def counters(self) -> TierCounters: ...

    def residency(self) -> dict[int, Bytes]: ...


class ModelRunner:
    """With `gpus`, the host runs the first `host_layers` layers, and each GPU after the first
    begins at its one of `cuts`. Each backend must have been given its one of `model.stages`."""

    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        host: HostBackend,
        *gpus: Backend,
        host_layers: int = 0,
        cuts: Sequence[int] = (),
        mtp: bool = False,
        tiers: Iterable[Tiers] = (),
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.model = model
        self.capacity = capacity
        self.host = host
        self.gpus = gpus
        self.gpu = gpus[-1] if gpus else None  # that samples
        self.longest_pass = capacity.pass_tokens * max(1, PIPELINED_PARTS * (len(gpus) - 1))
        self.encoder = encoder
        stages = model.stages(host_layers if gpus else None, *cuts, mtp=mtp)
        placed = zip((host, *gpus), stages[: 1 + len(gpus)], strict=True)
        self.stages = [(backend, stage) for backend, stage in placed if stage.layers]
        self._tiers = tuple(tiers)
        self._open_tables()
        stores = {c: backend.stores[c] for backend, stage in self.stages for c in stage.caches}
        self.caches = tuple(stores)
        self.pages = CacheGroup({c: stores[c] for c in stores if c.paged}, capacity)
        self.states = CacheGroup({c: stores[c] for c in stores if not c.paged}, capacity)
        self.snapshots_in_steps = all(
            cache.paged or (backend is not host and isinstance(cache, Recurrent))
            for backend, stage in self.stages
            for cache in stage.caches
        )

    def prefill_stages(self, tokens: int) -> list[tuple[Backend, Stage]]:
        streamed = self.gpus[0].placement.streamed if self.gpus else ()
        if not streamed or tokens < LEAST_STREAMED_TOKENS:
            return self.stages
        _, (gpu, own), *others = self.stages
        return [(gpu, replace(own, layers=streamed + own.layers)), *others]

    def lookups(
        self,
        trace: Trace,
        tokens: Sequence[int],
        spans: Sequence[Span] = (),
        texts: Texts = (),
        out: Floats | None = None,
    ) -> dict[Value, Floats]:
        """Only n-grams need the `spans` that the tokens fill, and their `texts`. `out` is room for
        the first lookup."""
        rows: dict[Value, Floats] = {}
        for value in trace.lookups:
            if isinstance(value.op, Embedding):
                rows[value] = self.host.lookup(value.op, tokens, None if rows else out)
            elif isinstance(value.op, NgramEmbedding):
                rows[value] = self._ngrams(value.op, tokens, spans, texts)
        return rows

    def start_step(
        self,
        spans: Sequence[Span],
        tokens: Sequence[int],
        draws: Sequence[SamplingMetadata],
        texts: Texts = (),
    ) -> Step:
        backend, last = self.stages[-1]
        assert last.step
        inputs = self.lookups(last.step, tokens, spans, texts)
        if last.step.input:
            inputs[last.step.input] = self._run_ahead_of_last(spans, tokens, draws, texts)
        return backend.start_step(last.step, spans, inputs, draws)

    def counters(self) -> TierCounters:
        return sum((tiers.counters() for tiers in self._tiers), TierCounters())

    def residency(self) -> dict[int, Bytes]:
        return {layer: row for tiers in self._tiers for layer, row in tiers.residency().items()}

    def _open_tables(self) -> None:
        """A table's first lookup opens its file. By the first request it could be another."""
        for op in (op for _, stage in self.stages for op in stage.ops):
            if isinstance(op, Embedding):
                self.host.lookup(op, [0])
            elif isinstance(op, NgramEmbedding):
                op.constants()
                for shard in op.shards:
                    self.host.lookup(shard, [0])

    def _run_ahead_of_last(
        self,
        spans: Sequence[Span],
        tokens: Sequence[int],
        draws: Sequence[SamplingMetadata],
        texts: Texts,
    ) -> Floats:
        """The stream goes through RAM, so GPUs need no link between them, and none ever spins
        while it waits for another."""
        stream = np.empty(0, np.float32)
        for backend, stage in self.stages[:-1]:
            assert stage.step
            inputs = self.lookups(stage.step, tokens, spans, texts)
            if stage.step.input:
                inputs[stage.step.input] = stream
            if backend is self.host:
                stream = self.host.forward(stage.step, spans, inputs)
            else:
                stream = backend.start_step(stage.step, spans, inputs, draws).hidden()
        return stream

    def _ngrams(
        self, op: NgramEmbedding, tokens: Sequence[int], spans: Sequence[Span], texts: Texts
    ) -> Floats:
        ends = accumulate(span.length for span in spans)
        ids = np.concatenate(
            [
                op.rows(text, span.start, tokens[end - span.length : end]).ravel()
                for span, text, end in zip(spans, texts, ends, strict=True)
            ]
        )
        homes = np.searchsorted(op.first_rows, ids, side="right") - 1
        rows = np.empty((len(ids), op.shards[0].width()), np.float32)
        for shard in np.unique(homes):
            own = homes == shard
            rows[own] = self.host.lookup(
                op.shards[shard], (ids[own] - op.first_rows[shard]).tolist()
            )
        return rows.reshape(len(tokens), -1)
