"""The operations. `backends/reference/` defines what each computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from headrace.arrays import Ints
from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.tensor import Tensor
from headrace.layers.caches import CacheSpec, Full, Recurrent, Window
from headrace.layers.values import Op


@dataclass(frozen=True, eq=False)
class Embedding(Op):
    """Each token's row of the table. The host reads it from the file, so it takes no memory.

    Token t's row is `first + t * stride`.
    """

    table: Tensor
    scale: float = 1.0
    stride: int = 1
    first: int = 0

    def row_ids(self, tokens: Sequence[int]) -> Ints:
        return np.asarray(tokens, np.int32) * self.stride + self.first

    def width(self, *inputs: int) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False)
class Concat(Op):
    def width(self, *inputs: int) -> int:
        return sum(inputs)


@dataclass(frozen=True, eq=False)
class RMSNorm(Op):
    """Scaled by `offset + weight`."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0

    def width(self, *inputs: int) -> int:
        return self.weight.shape[-1]


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """scale * (weight x + bias)."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0

    def width(self, *inputs: int) -> int:
        return self.weight.shape[0]

    @property
    def linears(self) -> tuple["Linear", ...]:
        return (self,)


@dataclass(frozen=True, eq=False)
class MergedLinear(Op):
    """Several on one input, with their outputs side by side."""

    parts: tuple[Linear, ...]

    def width(self, *inputs: int) -> int:
        return sum(part.width() for part in self.parts)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.parts


@dataclass(frozen=True)
class Activation:
    """kind(gate) * up. gpt-oss's `swiglu_oai` is g * sigmoid(1.702 g) * (u + 1), where g is at
    most 7 and u is within 7 of zero.

    When `alternating`, the two products side by side hold gate 0, up 0, gate 1, and so on.
    """

    kind: Literal["silu", "gelu_tanh", "swiglu_oai"]
    alternating: bool = False


SWIGLU, GEGLU = Activation("silu"), Activation("gelu_tanh")


@dataclass(frozen=True, eq=False)
class MLP(Op):
    """down(activation(gate(x), up(x))). None of the three has a scale."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = SWIGLU

    def width(self, *inputs: int) -> int:
        return self.down.width()

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False)
class Router:
    """Scores the gate's logits and takes the top k, with ties to the lower id. Their weights are
    their scores, renormalised, times `scale` and their `expert_scales`.

    `choice_bias` is added to the scores for choosing only. The choice is among the `chosen_groups`
    of equal `groups` whose best two experts sum highest.
    """

    gate: Linear
    top_k: int
    renormalise: bool = True
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Tensor | None = None
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    expert_scales: Tensor | None = None

    def __post_init__(self) -> None:
        assert self.ranks_by_logit or self.scoring == "sigmoid", "only sigmoids are ranked so"

    @property
    def ranks_by_logit(self) -> bool:
        return not self.choice_bias and self.groups == self.chosen_groups

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or self.expert_scales is not None


@dataclass(frozen=True, eq=False)
class MoE(Op):
    """The chosen experts' weighted sum, in router order, and then the shared expert's result times
    the sigmoid of `shared_gate`. `layer` is the key of these experts in every tier.

    The router reads a second input if there is one. `biases` side by side are [expert, gate, up
    and down rows], and stay resident.
    """

    layer: int
    router: Router
    experts: ExpertSet
    activation: Activation = SWIGLU
    shared: MLP | None = None
    shared_gate: Linear | None = None
    biases: tuple[Tensor, ...] = ()

    def width(self, *inputs: int) -> int:
        return self.router.gate.weight.shape[1]

    @property
    def linears(self) -> tuple[Linear, ...]:
        shared = self.shared.linears if self.shared else ()
        return (self.router.gate, *shared, *([self.shared_gate] if self.shared_gate else []))

    @property
    def top_k(self) -> int:
        return self.router.top_k

    @cached_property
    def expert_width(self) -> int:
        return self.experts.gate[0].shape[0]


@dataclass(frozen=True)
class RoPE:
    """Turns pair i of each head by `position * frequencies[i]`; later dimensions stay.

    Pair i is dimensions (2i, 2i + 1) when interleaved, else (i, i + len(frequencies)).
    `gain` multiplies the cosines and sines.

    In an image a token has three positions, and pair i turns by that of axis i mod 3. `sections`
    says how many pairs at most take the second and the third; the others take the first.
    """

    frequencies: tuple[float, ...]
    interleaved: bool = False
    gain: float = 1.0
    sections: tuple[int, int] = (0, 0)

    @property
    def axes(self) -> list[int]:
        counts = 0, *self.sections
        return [i % 3 if i // 3 < counts[i % 3] else 0 for i in range(len(self.frequencies))]


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Causal attention, from queries, keys and values side by side.

    When gated, each query head is followed by as many gate values, whose sigmoid multiplies
    the head's result. The per-head norms come before the rotation; that of the values has no
    weights, and the key norm's epsilon. A head's sink is one more logit in its softmax, with no
    value. Unless it `appends`, the input is queries alone, and an earlier layer fills the cache.
    """

    heads: int
    cache: Full | Window
    score_scale: float
    rope: RoPE
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None
    gated: bool = False
    normalises_values: bool = False
    sinks: Tensor | None = None
    appends: bool = True
    paged_window: int = 0  # a window over a Full cache

    def width(self, *inputs: int) -> int:
        return self.heads * self.head_dim

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def kv_heads(self) -> int:
        return self.cache.kv_heads

    @property
    def head_dim(self) -> int:
        return self.cache.head_dim

    @property
    def window(self) -> int:
        """How many tokens a query sees, its own included; 0 for all."""
        return self.cache.tokens if isinstance(self.cache, Window) else self.paged_window


@dataclass(frozen=True, eq=False)
class GatedDeltaNet(Op):
    """From (q, k, v), the output gate z, a and b side by side, to the normalised, gated heads.

    `convolution` is [q + k + v channels, taps], oldest tap first. A step's log-decay is
    `rate * softplus(a + time_bias)`, where rate is `-exp(decay)` if `decay_is_log`, else
    `decay`. Value head j reads key head `j % key_heads` when tiled, else
    `j // (value_heads // key_heads)`.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor
    decay: Tensor
    decay_is_log: bool
    time_bias: Tensor
    output_norm: RMSNorm
    tiled: bool
    sigmoid_gate: bool = False  # rather than SiLU

    def width(self, *inputs: int) -> int:
        return self.value_heads * self.value_dim

    @cached_property
    def cache(self) -> Recurrent:
        """The convolution's latest inputs, oldest first, and each head's matrix."""
        matrices = self.value_heads, self.key_dim, self.value_dim
        return Recurrent(((self.taps - 1, self.channels), matrices))

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def taps(self) -> int:
        return self.convolution.shape[-1]
