"""The blocks a model is made of, as descriptions of stored weights. They hold no data.

Blocks compare by identity, so a backend can key what it has loaded on them.
"""

from dataclasses import dataclass

from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.tensor import Tensor


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """RMS normalisation, scaled by `offset + weight`."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Projection:
    """Normalise the residual stream, then apply each matrix. Outputs lie side by side."""

    norm: RMSNorm
    matrices: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class RoPE:
    """Turns pair i of each head by `position * frequencies[i]`; later dimensions stay.

    Pair i is dimensions (2i, 2i + 1) when interleaved, else (i, i + len(frequencies)).
    """

    frequencies: tuple[float, ...]
    interleaved: bool


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention. `inputs` yields queries, keys and values.

    When gated, each query head is followed by as many gate values, whose sigmoid multiplies
    the head's result. The per-head norms come before the rotation.
    """

    inputs: Projection
    output: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    score_scale: float
    rotary: RoPE
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None
    gated: bool = False


@dataclass(frozen=True, eq=False)
class GatedDeltaNet:
    """Gated delta net. `inputs` yields (q, k, v), the output gate z, then a, then b.

    `convolution` is [q + k + v channels, taps], oldest tap first. A step's log-decay is
    `rate * softplus(a + time_bias)`, where rate is `-exp(decay)` if `decay_is_log`, else
    `decay`. Value head j reads key head `j % key_heads` when tiled (GGUF), else
    `j // (value_heads // key_heads)`.
    """

    inputs: Projection
    output: Tensor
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

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def taps(self) -> int:
        return self.convolution.shape[-1]


@dataclass(frozen=True, eq=False)
class GatedUnit:
    """down(silu(gate(x)) * up(x))."""

    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True, eq=False)
class MLP:
    norm: RMSNorm
    unit: GatedUnit


@dataclass(frozen=True, eq=False)
class MoE:
    """Routed experts: softmax over the router's logits, then the top k, ties to the lower id.

    The shared expert is weighted by the sigmoid of `shared_gate`, a [1, hidden] matrix.
    `layer` is the key of these experts in every tier.
    """

    layer: int
    norm: RMSNorm
    router: Tensor
    experts: ExpertSet
    top_k: int
    renormalise: bool = True
    shared: GatedUnit | None = None
    shared_gate: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Embedding:
    table: Tensor
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class LMHead:
    norm: RMSNorm
    matrix: Tensor
    scale: float = 1.0


Mixer = Attention | GatedDeltaNet
Block = Attention | GatedDeltaNet | MLP | MoE | LMHead


def matrices_of(block: Block) -> tuple[Tensor, ...]:
    """The dense matrices that stay resident for a block."""
    match block:
        case Attention() | GatedDeltaNet():
            return (*block.inputs.matrices, block.output)
        case MLP(unit=unit):
            return unit.gate, unit.up, unit.down
        case MoE(shared=unit):
            shared = (unit.gate, unit.up, unit.down) if unit else ()
            return (block.router, *shared, *([block.shared_gate] if block.shared_gate else []))
        case LMHead():
            return (block.matrix,)


def norms_of(block: Block) -> tuple[RMSNorm, ...]:
    match block:
        case Attention():
            norms = block.inputs.norm, block.query_norm, block.key_norm
            return tuple(norm for norm in norms if norm)
        case GatedDeltaNet():
            return block.inputs.norm, block.output_norm
        case _:
            return (block.norm,)
