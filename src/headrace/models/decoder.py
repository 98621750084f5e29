"""The decoder stack that every architecture fills in."""

from dataclasses import dataclass

from headrace.backends.blocks import MLP, Attention, Embedding, LMHead, Mixer, MoE, RMSNorm
from headrace.backends.protocol import Batch, Operations
from headrace.checkpoint.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Layer:
    mixer: Mixer
    feed_forward: MLP | MoE
    residual_scale: float = 1.0

    @property
    def blocks(self) -> tuple[Mixer, MLP | MoE]:
        return self.mixer, self.feed_forward

    def forward(self, ops: Operations, batch: Batch) -> None:
        projected = ops.project(batch, self.mixer.inputs)
        if isinstance(self.mixer, Attention):
            mixed = ops.attend(batch, self.mixer, projected)
        else:
            mixed = ops.delta_rule(batch, self.mixer, projected)
        ops.add_projection(batch, self.mixer.output, mixed, self.residual_scale)
        if isinstance(self.feed_forward, MoE):
            ops.add_mixture(batch, self.feed_forward, self.residual_scale)
        else:
            ops.add_feed_forward(batch, self.feed_forward, self.residual_scale)


@dataclass(frozen=True, eq=False)
class MTP:
    """A multi-token prediction (MTP) block, which guesses the token after the next.

    Its input is `combine` applied to two vectors side by side: the next token's embedding through
    `embedding_norm`, then the model's residual stream through the model's head norm and then
    `hidden_norm`. `layer` is attention with a KV cache of its own. `head` has its own norm and
    the model's matrix; to guess further, its norm takes the place of the model's.
    """

    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    combine: Tensor
    layer: Layer
    head: LMHead


@dataclass(frozen=True, eq=False)
class Model:
    architecture: str
    trained_context: int
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: LMHead
    predictor: MTP | None = None

    @property
    def hidden_size(self) -> int:
        return self.embedding.table.shape[1]

    @property
    def vocabulary_size(self) -> int:
        return self.head.matrix.shape[0]
