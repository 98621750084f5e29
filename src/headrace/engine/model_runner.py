"""A model laid over its backends: the host runs the first layers, and a GPU the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.backends.placement import Capacity
from headrace.backends.protocol import Backend, HostBackend, Span, Step
from headrace.backends.sampling import SamplingMetadata
from headrace.engine.cache.groups import CacheGroup, StateSlots
from headrace.experts.counters import TierCounters
from headrace.layers.ngrams import NgramEmbedding
from headrace.layers.ops import Embedding
from headrace.layers.trace import Stage, Trace
from headrace.layers.values import Value
from headrace.models import Model
from headrace.vision.encoder import ImageEncoder

# A shorter pass is over on the CPU before the layers have crossed the link.
LEAST_STREAMED_TOKENS = 32
Texts = Sequence[Sequence[int]]  # for each span, its sequence's tokens at least up to its start


class Tiers(Protocol):
    """Whatever holds some layers' experts."""

    def counters(self) -> TierCounters: ...

    def residency(self) -> dict[int, Bytes]: ...


class ModelRunner:
    """With a `gpu`, the host runs the first `host_layers` layers. Each backend must have been
    given its one of `model.stages`. If it `streams`, the GPU runs every layer of a long pass."""

    def __init__(
        self,
        model: Model,
        capacity: Capacity,
        host: HostBackend,
        gpu: Backend | None = None,
        *,
        host_layers: int = 0,
        streams: bool = False,
        mtp: bool = False,
        tiers: Iterable[Tiers] = (),
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.model = model
        self.capacity = capacity
        self.host = host
        self.gpu = gpu
        self.encoder = encoder
        placed = zip((host, gpu), model.stages(host_layers if gpu else None, mtp=mtp), strict=True)
        self.stages = [(backend, stage) for backend, stage in placed if backend and stage.layers]
        self._streams = streams
        self._tiers = tuple(tiers)
        for value in (value for layer in model.layers for value in layer.lookups):
            # Its files are opened now, in case they are replaced.
            if isinstance(value.op, NgramEmbedding):
                value.op.constants()
                for shard in value.op.shards:
                    host.lookup(shard, [0])
        stores = {c: backend.stores[c] for backend, stage in self.stages for c in stage.caches}
        self.caches = tuple(stores)
        self.pages = CacheGroup({c: stores[c] for c in stores if c.paged}, capacity)
        self.states = StateSlots({c: stores[c] for c in stores if not c.paged}, capacity)

    def prefill_stages(self, tokens: int) -> list[tuple[Backend, Stage]]:
        if not self._streams or tokens < LEAST_STREAMED_TOKENS:
            return self.stages
        (_, first), (gpu, rest) = self.stages
        return [(gpu, replace(rest, layers=first.layers + rest.layers))]

    def lookups(
        self, trace: Trace, tokens: Sequence[int], spans: Sequence[Span] = (), texts: Texts = ()
    ) -> dict[Value, Floats]:
        """Only n-grams need the `spans` that the tokens fill, and their `texts`."""
        rows = {}
        for value in trace.lookups:
            if isinstance(value.op, Embedding):
                rows[value] = self.host.lookup(value.op, tokens)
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
        if last.step.input and (first := self.stages[0][1].step):
            lookups = self.lookups(first, tokens, spans, texts)
            inputs[last.step.input] = self.host.forward(first, spans, lookups)
        return backend.start_step(last.step, spans, inputs, draws)

    def counters(self) -> TierCounters:
        return sum((tiers.counters() for tiers in self._tiers), TierCounters())

    def residency(self) -> dict[int, Bytes]:
        return {layer: row for tiers in self._tiers for layer, row in tiers.residency().items()}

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
