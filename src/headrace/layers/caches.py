"""What an operation keeps of a sequence between steps.

Specs compare by identity, so operations that name the same one share a cache. A cache is kept
either in pages, which resume at any token, or in state slots, which resume at snapshots.
"""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True, eq=False)
class Full:
    """Every token's keys and values."""

    paged: ClassVar = True
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class Window:
    """The keys and values of the last `tokens`, in a ring with room to take drafts back."""

    paged: ClassVar = False
    kv_heads: int
    head_dim: int
    tokens: int


@dataclass(frozen=True, eq=False)
class Latent:
    """Every token's latent, from which all heads' keys and values follow, and its rotary key."""

    paged: ClassVar = True
    rank: int
    rope_dim: int

    @property
    def width(self) -> int:
        return self.rank + self.rope_dim


@dataclass(frozen=True, eq=False)
class IndexKeys:
    """An indexer's key for each finished `block` of tokens. Each token's own is kept too, and the
    rotary positions at which each block starts, so that a sequence can resume inside any block."""

    paged: ClassVar = True
    head_dim: int
    block: int


@dataclass(frozen=True, eq=False)
class Recurrent:
    """Float32 arrays that every token overwrites, so going back takes a copy."""

    paged: ClassVar = False
    shapes: tuple[tuple[int, ...], ...]


CacheSpec = Full | Window | Latent | IndexKeys | Recurrent
