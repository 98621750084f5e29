"""Latent attention as it is defined, with every head's keys and values spelt out."""

from collections.abc import Callable

import numpy as np

from headrace.arrays import Floats
from headrace.backends.caches import page_dtype
from headrace.backends.placement import PAGE_TOKENS, KvType
from headrace.backends.protocol import Span
from headrace.backends.reference import maths
from headrace.backends.reference.stores import ReferenceStore
from headrace.checkpoint.tensor import Tensor
from headrace.layers.caches import Latent
from headrace.layers.latent import HeadMatrices, LatentAttention


def latent_attention(
    op: LatentAttention,
    read: Callable[[Tensor], Floats],
    store: ReferenceStore,
    kv_type: KvType,
    span: Span,
    queries: Floats,
    compressed: Floats,
) -> Floats:
    def matrices(each: HeadMatrices) -> Floats:
        """[head, output, input]"""
        own = read(each.weight).reshape(each.heads, each.head_rows, -1)[:, each.rows]
        return own.swapaxes(1, 2) if each.transposed else own

    new = np.arange(span.start, span.end, dtype=np.int32)
    latents, shared_keys = np.split(compressed, [op.cache.rank], axis=1)
    latents = maths.rms_norm(latents, read(op.norm.weight) + op.norm.offset, op.norm.epsilon)
    shared_keys = maths.rotate(shared_keys[:, None], new, op.rope)[:, 0]
    latents, shared_keys = _append(op.cache, store, kv_type, span, latents, shared_keys)

    keys = latents @ matrices(op.absorb)
    values = latents @ matrices(op.expand).swapaxes(1, 2)
    plain, rotary = np.split(queries.reshape(span.length, op.heads, -1), [op.plain_dim], axis=2)
    scores = plain.swapaxes(0, 1) @ keys.swapaxes(1, 2)
    scores += maths.rotate(rotary, new, op.rope).swapaxes(0, 1) @ shared_keys.T
    visible = np.arange(span.end) <= new[:, None]
    weights = maths.softmax(np.where(visible, scores * np.float32(op.score_scale), -np.inf))
    return (weights @ values).swapaxes(0, 1).reshape(span.length, -1)


def _append(
    cache: Latent, store: ReferenceStore, kv_type: KvType, span: Span, latents: Floats, keys: Floats
) -> list[Floats]:
    """Returns the latents and the keys of the whole sequence, as they are stored."""
    pages = store.data.view(page_dtype(cache, kv_type)).ravel()
    page, token = np.divmod(np.arange(span.end), PAGE_TOKENS)
    page, new, stored = np.array(span.pages)[page], slice(span.start, None), []
    latent_codes, key_codes = np.split(pages["codes"], [cache.rank], axis=2)
    for entries, codes, part in (latents, latent_codes, 1), (keys, key_codes, 0):
        scales = np.ones(1, np.float32)
        if kv_type == "q8":
            entries, pages["scales"][page[new], part, token[new]] = maths.to_int8(entries)
            scales = pages["scales"][page, part, token, None]
        codes[page[new], token[new]] = entries
        stored.append(codes[page, token].astype(np.float32) * scales)
    return stored
