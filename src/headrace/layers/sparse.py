"""Attention to the blocks of tokens that an indexer chooses."""

from dataclasses import dataclass

from headrace.layers.caches import CacheSpec, IndexKeys
from headrace.layers.ops import Attention, RMSNorm, RoPE
from headrace.layers.values import Op


@dataclass(frozen=True, eq=False)
class Indexer(Op):
    """From its heads' queries and one key, to the numbers of the blocks that the token attends to.

    A finished block's key is the mean of its tokens', normalised, and rotated to the first one's
    position. It scores the sum over heads of max(0, query . key). The result lists the `top_blocks`
    best in ascending order, with ties to the lower number, and then the unfinished block. Where
    fewer are finished, the numbers count on.
    """

    heads: int
    cache: IndexKeys
    top_blocks: int
    rope: RoPE
    query_norm: RMSNorm
    key_norm: RMSNorm

    def width(self, *inputs: int) -> int:
        return self.top_blocks + 1

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)


@dataclass(frozen=True, eq=False)
class SparseAttention(Op):
    """`dense`, confined to the blocks that its second input lists. That is `indexer`'s result."""

    dense: Attention
    indexer: Indexer

    def width(self, *inputs: int) -> int:
        return self.dense.width()

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return self.dense.caches

    @property
    def block(self) -> int:
        return self.indexer.cache.block

    @property
    def most_tokens(self) -> int:
        """That a token attends to. Up to this length, it is dense attention."""
        return self.indexer.width() * self.block - 1
