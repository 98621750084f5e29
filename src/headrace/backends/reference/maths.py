"""The arithmetic of each block, written for reading. Nothing here keeps state."""

import numpy as np

from headrace.arrays import Floats, Ints
from headrace.backends.blocks import RoPE
from headrace.backends.placement import KvType

L2_EPSILON = 1e-6


def sigmoid(x: Floats) -> Floats:
    return np.exp(-softplus(-x))


def softplus(x: Floats) -> Floats:
    return np.logaddexp(x, np.float32(0))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def softmax(x: Floats) -> Floats:
    mass: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    mass /= mass.sum(axis=-1, keepdims=True)
    return mass


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    result: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
    return result


def l2_norm(x: Floats) -> Floats:
    result: Floats = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)
    return result


def rotate(heads: Floats, positions: Ints, rotary: RoPE) -> Floats:
    """`heads` is [tokens, heads, head_dim]."""
    pairs = np.arange(len(rotary.frequencies))
    first, second = (
        (2 * pairs, 2 * pairs + 1) if rotary.interleaved else (pairs, pairs + len(pairs))
    )
    angles = np.outer(positions, rotary.frequencies)[:, None]
    turned = heads.copy()
    turned[..., first] = heads[..., first] * np.cos(angles) - heads[..., second] * np.sin(angles)
    turned[..., second] = heads[..., second] * np.cos(angles) + heads[..., first] * np.sin(angles)
    return turned


def round_to_int8(x: Floats) -> Floats:
    """What is left of each last-axis vector after storing it as int8 with one scale."""
    scale = np.abs(x).max(axis=-1, keepdims=True) / 127
    result: Floats = np.rint(x / np.where(scale > 0, scale, 1)) * scale
    return result


def as_cached(heads: Floats, kv_type: KvType) -> Floats:
    """Keys or values as they come back from a KV cache of this type."""
    return round_to_int8(heads) if kv_type == "q8" else heads.astype(np.float16).astype(np.float32)


def causal_attention(queries: Floats, keys: Floats, values: Floats, scale: float) -> Floats:
    """All are [tokens, heads, head_dim]. The queries belong to the last of the keys' tokens."""
    group = queries.shape[1] // keys.shape[1]
    visible = np.tri(len(queries), len(keys), len(keys) - len(queries), dtype=bool)
    result = np.empty_like(queries)
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head // group].T * np.float32(scale)
        result[:, head] = softmax(np.where(visible, scores, -np.inf)) @ values[:, head // group]
    return result


def delta_step(
    memory: Floats, query: Floats, key: Floats, value: Floats, log_decay: Floats, beta: Floats
) -> tuple[Floats, Floats]:
    """One token of the gated delta rule on [heads, key_dim, value_dim]: new memory and output."""
    memory = memory * np.exp(log_decay)[:, None, None]
    correction = beta[:, None] * (value - np.einsum("hk,hkv->hv", key, memory))
    memory = memory + key[:, :, None] * correction[:, None, :]
    return memory, np.einsum("hk,hkv->hv", query, memory)


def route(logits: Floats, top_k: int, renormalise: bool) -> tuple[Ints, Floats]:
    """Each row's experts, best first with ties to the lower id, and their weights."""
    experts = np.argsort(-logits, axis=-1, kind="stable")[:, :top_k]
    weights = np.take_along_axis(softmax(logits), experts, axis=-1)
    if renormalise:
        weights /= weights.sum(axis=-1, keepdims=True)
    return experts.astype(np.int32), weights
