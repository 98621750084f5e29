"""Embeddings of hashed n-grams, and the convolution that spreads them over later tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.tensor import Tensor
from headrace.layers.caches import CacheSpec, Recurrent
from headrace.layers.ops import Embedding
from headrace.layers.values import Op

Longs = NDArray[np.int64]


class HashConstants(NamedTuple):
    multipliers: Longs  # the current token's first
    sizes: Longs  # of each head's part of the table
    offsets: Longs


@dataclass(frozen=True, eq=False)
class NgramEmbedding(Op):
    """One row for each head, from a table that is its `shards` one after another and stays in its
    files. The heads are shared equally among the n-grams of 2 to `longest` tokens that end here.

    Tokens before the start, or before an earlier `separator`, count as that separator.
    """

    shards: tuple[Embedding, ...]
    heads: int
    longest: int
    separator: int
    constants: Callable[[], HashConstants]  # a plan is made before they have been downloaded

    def width(self, *inputs: int) -> int:
        return self.heads * self.shards[0].width()

    @cached_property
    def first_rows(self) -> Longs:
        return np.cumsum([0, *(shard.table.shape[0] for shard in self.shards[:-1])])

    def rows(self, text: Sequence[int], start: int, tokens: Sequence[int]) -> Longs:
        """[token, head], for `tokens` that follow `text[:start]`."""
        multipliers, sizes, offsets = self.constants()
        reach = self.longest - 1
        earlier = [text[at] if at >= 0 else self.separator for at in range(start - reach, start)]
        ids = np.array([*earlier, *tokens], np.int64)
        hashed, is_cut, hashes = ids[reach:] * multipliers[0], np.zeros(len(tokens), bool), []
        for age in range(1, self.longest):
            older = ids[reach - age : -age]
            is_cut |= older == self.separator
            hashed = hashed ^ np.where(is_cut, self.separator, older) * multipliers[age]
            hashes.append(hashed)
        rows: Longs = np.stack(hashes, axis=1).repeat(self.heads // reach, axis=1) % sizes + offsets
        return rows


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """The SiLU of a causal depthwise convolution. `weight` is [channels, taps], oldest tap first,
    and the taps lie `dilation` tokens apart."""

    weight: Tensor
    dilation: int

    def width(self, *inputs: int) -> int:
        return self.weight.shape[0]

    @property
    def taps(self) -> int:
        return self.weight.shape[1]

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @cached_property
    def cache(self) -> Recurrent:
        """The latest inputs, oldest first."""
        return Recurrent(((self.reach, self.width()),))

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)
