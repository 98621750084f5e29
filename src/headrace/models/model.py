"""A model as the planner and the engine see it: a traced forward pass that can be cut in stages."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from headrace.checkpoint.pooling import Pooling
from headrace.checkpoint.tensor import Tensor
from headrace.layers.ops import Embedding
from headrace.layers.trace import Stage, Trace
from headrace.layers.values import Value
from headrace.vision.tower import Tower


class MTP(NamedTuple):
    """A multi-token prediction block. Its row at position p reads the model's `input` at p and
    looks up the token at p + 1. To guess further, its own `hidden` takes the place of `input`."""

    input: Value
    logits: Value
    hidden: Value


@dataclass(frozen=True, eq=False)
class Model:
    architecture: str
    trained_context: int
    streams: tuple[Value, ...]  # each layer's output
    logits: Value  # or, in a model that cannot generate, what a head would read
    is_gguf: bool = True
    mtp: MTP | None = None
    mtp_problem: str = "This model has no MTP block."
    tower: Tower | None = None
    tower_problem: str = "This model reads only text."
    pooling: Pooling | None = None
    classifier: Tensor | None = None  # a reranker's few rows, which the host applies
    notes: tuple[str, ...] = ()  # for the user
    _stages: dict[tuple[int, int, bool], Stage] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        # A layer that reads an earlier value computes it again, which must have no other effect.
        stateful = [v for layer in self.layers for v in layer.values if v.op.caches]
        assert len(stateful) == len(set(stateful)), "a layer reads more of another than its output"
        assert len({stream.width for stream in self.streams}) == 1, "layers differ in width"

    @cached_property
    def layers(self) -> tuple[Trace, ...]:
        return tuple(map(Trace.between, (None, *self.streams), self.streams))

    @property
    def generates(self) -> bool:
        return self.pooling is None or bool(self.pooling.labels)

    @cached_property
    def vocabulary_size(self) -> int:
        if self.generates:
            return self.logits.width
        embedding = self.layers[0].lookups[0].op
        assert isinstance(embedding, Embedding)
        return embedding.table.shape[0]

    @cached_property
    def cuts(self) -> tuple[int, ...]:
        """The layers at which a stage can begin. Those that share a cache stay on one device."""
        caches = [set(layer.caches) for layer in self.layers]
        if self.mtp:
            caches[-1].update(Trace.between(self.mtp.input, self.mtp.logits).caches)
        last_users = {cache: index for index, own in enumerate(caches) for cache in own}
        cuts, reach = [], -1
        for index, own in enumerate(caches):
            if index > reach:
                cuts.append(index)
            reach = max([reach, *(last_users[cache] for cache in own)])
        return tuple(cuts)

    def stages(
        self, host_layers: int | None = None, *cuts: int, mtp: bool = False
    ) -> tuple[Stage, ...]:
        """The host's and the first GPU's, of which either may be empty, and then one from each of
        `cuts` on. None gives the host every layer."""
        depth, mtp = len(self.layers), mtp and self.mtp is not None
        bounds = 0, depth if host_layers is None else host_layers, *cuts, depth
        assert {*bounds} <= {*self.cuts, depth}, "two devices would need one cache"
        return tuple(self._stage(first, end, mtp) for first, end in pairwise(bounds))

    def _stage(self, first: int, end: int, mtp: bool) -> Stage:
        """Backends know traces by identity, so each stage is made once."""
        if (first, end, mtp) not in self._stages:
            self._stages[first, end, mtp] = self._cut(first, end, self.mtp if mtp else None)
        return self._stages[first, end, mtp]

    def _cut(self, first: int, end: int, mtp: MTP | None) -> Stage:
        layers = self.layers[first:end]
        if not layers:
            return Stage()
        start, output = layers[0].input, self.streams[end - 1]
        if end < len(self.layers):
            return Stage(layers, Trace.between(start, output))
        head = Trace.between(output, self.logits)
        if not mtp:
            step = Trace.between(start, self.logits)
            return Stage(layers, step, head, layers[-1].cache_writes(layers[-1].input))
        step = Trace.between(start, self.logits, mtp.input)
        draft = Trace.between(mtp.input, mtp.logits, mtp.hidden)
        writes, catch_up = map(draft.cache_writes, (output, mtp.input))
        return Stage(layers, step, head, mtp_step=draft, mtp_writes=writes, mtp_catch_up=catch_up)
