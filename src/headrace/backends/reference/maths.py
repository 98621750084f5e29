"""The arithmetic of each operation, written for reading. Nothing here keeps state."""

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats, Ints
from headrace.layers.ops import Activation, RoPE, Router

Mask = NDArray[np.bool_] | bool

L2_EPSILON = 1e-6


def sigmoid(x: Floats) -> Floats:
    return np.exp(-softplus(-x))


def softplus(x: Floats) -> Floats:
    return np.logaddexp(x, np.float32(0))


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def activate(activation: Activation, gate: Floats, up: Floats) -> Floats:
    if activation.alternating:
        both = np.hstack([gate, up])
        gate, up = both[:, 0::2], both[:, 1::2]
    if activation.kind == "silu":
        return silu(gate) * up
    if activation.kind == "swiglu_oai":
        gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
        return gate * sigmoid(np.float32(1.702) * gate) * (up + 1)
    inner = np.float32(np.sqrt(2 / np.pi)) * (gate + np.float32(0.044715) * gate**3)
    result: Floats = gate * (1 + np.tanh(inner)) / 2 * up
    return result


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


def rotate(heads: Floats, positions: Ints, rope: RoPE) -> Floats:
    """`heads` is [tokens, heads, head_dim], and `positions` [tokens] or [tokens, axes]."""
    pairs = np.arange(len(rope.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
    by_pair = positions[:, rope.axes] if positions.ndim > 1 else positions[:, None]
    angles = (by_pair * np.array(rope.frequencies))[:, None]
    turned = heads.copy()
    cosines, sines = rope.gain * np.cos(angles), rope.gain * np.sin(angles)
    turned[..., first] = heads[..., first] * cosines - heads[..., second] * sines
    turned[..., second] = heads[..., second] * cosines + heads[..., first] * sines
    return turned


def to_int8(x: Floats) -> tuple[Floats, Floats]:
    """Each last-axis vector as codes from -127 to 127, and their scale."""
    scale = np.abs(x).max(axis=-1) / 127
    return np.rint(x / np.where(scale > 0, scale, 1)[..., None]), scale


def causal_attention(
    queries: Floats,
    keys: Floats,
    values: Floats,
    scale: float,
    window: int = 0,
    sinks: Floats | None = None,
    allowed: Mask = True,
) -> Floats:
    """All are [tokens, heads, head_dim]. The queries belong to the last of the keys' tokens."""
    group = queries.shape[1] // keys.shape[1]
    ages = np.arange(len(keys) - len(queries), len(keys))[:, None] - np.arange(len(keys))
    visible = (ages >= 0) & (ages < (window or len(keys))) & allowed
    result = np.empty_like(queries)
    for head in range(queries.shape[1]):
        scores = queries[:, head] @ keys[:, head // group].T * np.float32(scale)
        sink = np.full((len(queries), 1), -np.inf if sinks is None else sinks[head], np.float32)
        weights = softmax(np.hstack([np.where(visible, scores, -np.inf), sink]))[:, :-1]
        result[:, head] = weights @ values[:, head // group]
    return result


def delta_step(
    memory: Floats, query: Floats, key: Floats, value: Floats, log_decay: Floats, beta: Floats
) -> tuple[Floats, Floats]:
    """One token of the gated delta rule on [heads, key_dim, value_dim]: new memory and output."""
    memory = memory * np.exp(log_decay)[:, None, None]
    correction = beta[:, None] * (value - np.einsum("hk,hkv->hv", key, memory))
    memory = memory + key[:, :, None] * correction[:, None, :]
    return memory, np.einsum("hk,hkv->hv", query, memory)


def route(logits: Floats, router: Router, choice_bias: Floats | float = 0) -> tuple[Ints, Floats]:
    """Each row's experts, best first with ties to the lower id, and their unscaled weights."""
    scores = sigmoid(logits) if router.scoring == "sigmoid" else softmax(logits)
    merits = logits if router.ranks_by_logit else scores + choice_bias
    groups = merits.reshape(len(logits), router.groups, -1)
    best_two = np.sort(groups)[..., -2:].sum(axis=-1)
    places = np.argsort(np.argsort(-best_two, kind="stable"))
    merits = np.where(places[..., None] < router.chosen_groups, groups, -np.inf)
    experts = np.argsort(-merits.reshape(logits.shape), kind="stable")[:, : router.top_k]
    weights = np.take_along_axis(scores, experts, axis=-1)
    if router.renormalise:
        weights /= weights.sum(axis=-1, keepdims=True) + np.float32(1e-20)
    return experts.astype(np.int32), weights
