"""Multi-head latent attention, as DeepSeek V2 introduced it."""

from dataclasses import dataclass

from headrace.checkpoint.tensor import Tensor
from headrace.layers.caches import CacheSpec, Latent
from headrace.layers.ops import Linear, RMSNorm, RoPE
from headrace.layers.values import Op


@dataclass(frozen=True)
class HeadMatrices:
    """One matrix for each head: the same `rows` of each head's even share of a stored matrix.

    With `transposed`, those rows are the inputs and the columns the outputs.
    """

    weight: Tensor
    heads: int
    rows: range
    transposed: bool = False

    @property
    def head_rows(self) -> int:
        return self.weight.shape[0] // self.heads

    @property
    def inputs(self) -> int:
        return len(self.rows) if self.transposed else self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return self.weight.shape[1] if self.transposed else len(self.rows)


@dataclass(frozen=True, eq=False)
class LatentAttention(Op):
    """Causal attention whose keys and values are made from one small latent for each token.

    The first input is the queries, each a plain part and then a rotary one. The second is the
    latent, before its norm, and then a rotary key that all heads share. `absorb` takes a plain
    query into the latents' space, so its transpose makes a head's key. `expand` makes its value.
    """

    cache: Latent
    absorb: HeadMatrices
    expand: HeadMatrices
    norm: RMSNorm
    rope: RoPE
    score_scale: float

    def width(self, *inputs: int) -> int:
        return self.heads * self.expand.outputs

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(map(Linear, dict.fromkeys((self.absorb.weight, self.expand.weight))))

    @property
    def heads(self) -> int:
        return self.absorb.heads

    @property
    def plain_dim(self) -> int:
        return self.absorb.inputs
