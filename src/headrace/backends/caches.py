"""The sizes of caches, and the layout in which every backend exports their pages and slots.

A page is [keys or values, head, token, head_dim] in float16. With 8-bit keys and values it is that
in int8, and then [keys or values, head, token] scales in float32. A window's slot is its ring's
pages, where position p lies in page `p // PAGE_TOKENS % ring_pages`. A recurrent slot is its
float32 arrays, one after another.

A latent page is [token, the latent and then the rotary key]. Its 8-bit form has [key or latent,
token] scales: only the latent is normalised, so the two can differ widely in size.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes, Floats
from headrace.backends.placement import PAGE_TOKENS, Capacity, KvType, Use
from headrace.backends.protocol import Span
from headrace.layers.caches import CacheSpec, Full, IndexKeys, Latent, Recurrent, Window

# A ring takes this many new tokens at once without losing any that the first of them still sees.
RING_SPARE_TOKENS = 2 * PAGE_TOKENS


def ring_pages(cache: Full | Window | Latent, capacity: Capacity) -> int:
    """0 for a cache that is no ring."""
    if not isinstance(cache, Window):
        return 0
    return -(-(cache.tokens + max(RING_SPARE_TOKENS, capacity.step_rows)) // PAGE_TOKENS)


def units(cache: CacheSpec, capacity: Capacity) -> int:
    """In a store that is all in RAM."""
    return capacity.pages if cache.paged else capacity.state_slots + capacity.ram_state_slots


def use_of(cache: CacheSpec) -> Use:
    return "kv" if cache.paged else "state"


def page_dtype(cache: Full | Window | Latent, kv_type: KvType) -> np.dtype[np.void]:
    scales: tuple[int, ...]
    codes: tuple[int, ...]
    if isinstance(cache, Latent):
        scales, codes = (2, PAGE_TOKENS), (PAGE_TOKENS, cache.width)
    else:
        scales = 2, cache.kv_heads, PAGE_TOKENS
        codes = *scales, cache.head_dim
    if kv_type == "q8":
        return np.dtype([("codes", "i1", codes), ("scales", "<f4", scales)])
    return np.dtype([("codes", "<f2", codes)])


def index_page_dtype(cache: IndexKeys) -> np.dtype[np.void]:
    """Float16 whatever the keys and values are, since rounding changes which blocks are chosen.
    `starts` has the three rotary positions of each block's first token, and a zero."""
    blocks, dim = PAGE_TOKENS // cache.block, cache.head_dim
    keys = [("tokens", "<f2", (PAGE_TOKENS, dim)), ("blocks", "<f2", (blocks, dim))]
    return np.dtype([*keys, ("starts", "<i4", (blocks, 4))])


def exported_bytes(cache: CacheSpec, capacity: Capacity) -> int:
    if isinstance(cache, IndexKeys):
        return index_page_dtype(cache).itemsize
    if isinstance(cache, Recurrent):
        return 4 * sum(map(prod, cache.shapes))
    return page_dtype(cache, capacity.kv_type).itemsize * (ring_pages(cache, capacity) or 1)


def recurrent_arrays(cache: Recurrent, data: NDArray[Any]) -> list[Floats]:
    """Views of an exported slot."""
    parts = np.split(data.view(np.float32), [*accumulate(map(prod, cache.shapes))][:-1])
    return [part.reshape(shape) for part, shape in zip(parts, cache.shapes, strict=True)]


def as_bytes(*arrays: NDArray[Any]) -> Bytes:
    return np.concatenate([array.ravel().view(np.uint8) for array in arrays])


def between_snapshots(span: Span, longest: int = 0) -> Iterator[tuple[Span, int | None]]:
    """The span in parts, each with the slot that gets a snapshot at its end."""
    slots = dict(span.snapshots)
    cuts = {*range(span.start, span.end, longest or span.length), *slots, span.end}
    for start, end in pairwise(sorted(cuts)):
        yield replace(span, start=start, length=end - start, snapshots=()), slots.get(end)
