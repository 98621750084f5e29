"""Qwen's vision tower, as stored tensors. It holds no data."""

from dataclasses import dataclass
from typing import NamedTuple

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.tensor import Tensor

MERGE = 2  # a token is so many patches high and wide


class Affine(NamedTuple):
    """A linear layer, or a LayerNorm."""

    weight: Tensor
    bias: Tensor


class Block(NamedTuple):
    attention_norm: Affine
    qkv: Affine
    output: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True, eq=False)
class Tower:
    """`patch_kernels` are [width, colour, frame, y, x], in one tensor or in one for each frame.
    `positions` is a square grid of rows."""

    checkpoint: Checkpoint
    patch_pixels: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    patch_kernels: tuple[Tensor, ...]
    patch_bias: Tensor
    positions: Tensor
    heads: int
    rope_base: float
    blocks: tuple[Block, ...]
    merger_norm: Affine
    merger_up: Affine
    merger_down: Affine

    @property
    def width(self) -> int:
        return self.positions.shape[1]

    @property
    def token_pixels(self) -> int:
        """The side of the square that becomes one token."""
        return MERGE * self.patch_pixels
