"""A part of a forward pass as a flat list, and the parts that one device runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from headrace.layers.caches import CacheSpec
from headrace.layers.ngrams import NgramEmbedding
from headrace.layers.ops import Embedding, MoE
from headrace.layers.values import Op, Value


@dataclass(frozen=True, eq=False)
class Trace:
    """The values that lead from `input` to `outputs`, each after its own inputs.

    The caller supplies `input`, which is None before the first layer, and the `lookups`.
    """

    input: Value | None
    values: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @classmethod
    def between(cls, input: Value | None, *outputs: Value) -> "Trace":
        return cls(input, tuple(_in_order(input, outputs)), outputs)

    @cached_property
    def lookups(self) -> tuple[Value, ...]:
        return tuple(v for v in self.values if isinstance(v.op, Embedding | NgramEmbedding))

    @cached_property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(dict.fromkeys(cache for value in self.values for cache in value.op.caches))

    @cached_property
    def moes(self) -> tuple[MoE, ...]:
        return tuple(value.op for value in self.values if isinstance(value.op, MoE))

    def cache_writes(self, input: Value | None) -> "Trace":
        """All that later tokens need, where nobody reads the outputs, starting from `input`."""
        writers = [value for value in self.values if value.op.caches]
        return Trace(input, tuple(_in_order(input, writers)), ())


def _in_order(input: Value | None, wanted: Sequence[Value]) -> Iterator[Value]:
    """Depth first, so a value directly precedes its only reader. A model is too deep to recurse."""
    seen = {input}
    stack = [(value, False) for value in reversed(wanted)]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack += [(value, True), *((each, False) for each in reversed(value.inputs))]


@dataclass(frozen=True, eq=False)
class Stage:
    """Consecutive layers on one device. A prompt runs `layers` one at a time, and a decode step
    runs `step`, which is all of them, and the head if this is the last stage.

    A step's outputs are then the logits and, with an MTP block, what that reads.
    """

    layers: tuple[Trace, ...] = ()
    step: Trace | None = None
    head: Trace | None = None
    last_writes: Trace | None = None  # stands in for the last layer if no logits are wanted
    mtp_step: Trace | None = None
    mtp_writes: Trace | None = None  # from the last layer's output
    mtp_catch_up: Trace | None = None  # the same writes, from what `mtp_step` reads

    @property
    def steps(self) -> tuple[Trace, ...]:
        """What runs on a step's rows."""
        return tuple(filter(None, (self.step, self.head, self.mtp_step, self.mtp_catch_up)))

    @property
    def prefills(self) -> tuple[Trace, ...]:
        """What runs on a prompt's chunks."""
        return (*self.layers, *filter(None, (self.last_writes, self.mtp_writes)))

    @cached_property
    def values(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for trace in self.steps for value in trace.values))

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return tuple(dict.fromkeys(value.op for value in self.values))

    @cached_property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(dict.fromkeys(cache for op in self.ops for cache in op.caches))

    @cached_property
    def moes(self) -> tuple[MoE, ...]:
        return tuple(op for op in self.ops if isinstance(op, MoE))

    @property
    def stream_width(self) -> int:
        """Of what passes from one layer to the next."""
        return self.layers[0].outputs[0].width if self.layers else 0
