"""A model as the planner and the engine see it: a traced forward pass that can be cut in stages."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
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
    def most_host_layers(self) -> int:
        """Beside a GPU. Layers that share a cache stay together on that."""
        users = Counter(cache for layer in self.layers for cache in layer.caches)
        sharing = (i for i, own in enumerate(self.layers) if any(users[c] > 1 for c in own.caches))
        return next(sharing, len(self.layers) - 1)

    def stages(self, host_layers: int | None = None, *, mtp: bool = False) -> tuple[Stage, Stage]:
        """The host's and the GPU's; either may be empty. None gives the host every layer."""
        depth, mtp = len(self.layers), mtp and self.mtp is not None
        cut = depth if host_layers is None else host_layers
        assert cut == depth or cut <= self.most_host_layers, "both devices would need one cache"
        return self._stage(0, cut, mtp), self._stage(cut, depth, mtp)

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
        return Stage(layers, step, head, mtp_step=draft, mtp_writes=draft.cache_writes(output))
