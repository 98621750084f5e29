"""What the indexer computes, and which tokens its result lets a query see."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats
from headrace.backends.caches import index_page_dtype
from headrace.backends.placement import PAGE_TOKENS
from headrace.backends.protocol import Span
from headrace.backends.reference.maths import rotate
from headrace.backends.reference.stores import ReferenceStore
from headrace.layers.ops import RMSNorm
from headrace.layers.sparse import Indexer, SparseAttention

Normalise = Callable[[RMSNorm, Floats], Floats]


def index(
    op: Indexer, normalise: Normalise, store: ReferenceStore, span: Span, projected: Floats
) -> Floats:
    size, table = op.cache.block, np.array(span.pages)
    pages = store.data.view(index_page_dtype(op.cache)).ravel()
    heads = projected.reshape(span.length, op.heads + 1, -1)
    rotary = span.rotary
    queries = rotate(normalise(op.query_norm, heads[:, :-1]), rotary, op.rope)
    chosen = np.tile(np.arange(op.width(), dtype=np.float32), (span.length, 1))
    for row, position in enumerate(range(span.start, span.end)):
        page, slot = pages[table[position // PAGE_TOKENS]], position % PAGE_TOKENS
        page["tokens"][slot] = heads[row, -1]
        if position % size == 0:
            page["starts"][slot // size] = *rotary[row], 0
        finished, unfinished = divmod(position + 1, size)
        if not unfinished:
            mean = page["tokens"][slot + 1 - size : slot + 1].astype(np.float32).mean(axis=0)
            key = normalise(op.key_norm, mean)[None, None]
            page["blocks"][slot // size] = rotate(key, page["starts"][None, slot // size], op.rope)
        if finished > op.top_blocks:
            keys = pages["blocks"][table].reshape(-1, op.cache.head_dim)[:finished]
            scores = np.maximum(keys.astype(np.float32) @ queries[row].T, 0).sum(axis=1)
            chosen[row] = *sorted(np.argsort(-scores, kind="stable")[: op.top_blocks]), finished
    return chosen


def visible_tokens(op: SparseAttention, span: Span, chosen: Floats) -> NDArray[np.bool_]:
    """[query, position]"""
    return np.array([np.isin(np.arange(span.end) // op.block, blocks) for blocks in chosen])
