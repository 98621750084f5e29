"""The tower's arithmetic on a few rows. Arrays are overwritten where that saves memory."""

import math

import numpy as np

from headrace.arrays import Floats, Ints

_EPSILON = 1e-6
# Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def layer_norm(x: Floats, weight: Floats, bias: Floats) -> Floats:
    centred: Floats = x - x.mean(axis=-1, keepdims=True)
    centred /= np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + _EPSILON)
    centred *= weight
    centred += bias
    return centred


def linear(x: Floats, weight: Floats, bias: Floats) -> Floats:
    product = x @ weight.T
    product += bias
    return product


def gelu_tanh(x: Floats) -> Floats:
    share = np.square(x)
    share *= 0.044715 * math.sqrt(2 / math.pi)
    share += math.sqrt(2 / math.pi)
    share *= x
    np.tanh(share, out=share)
    share += 1
    x *= share
    x /= 2
    return x


def gelu(x: Floats) -> Floats:
    t, series = 1 / (1 + _ERFC_RATE * math.sqrt(0.5) * np.abs(x)), np.zeros_like(x)
    for term in _ERFC_TERMS:
        series += term
        series *= t
    series *= np.exp(np.square(x) / -2)
    x[:] = np.maximum(x, 0) - np.abs(x) * series / 2
    return x


def rotate(heads: Floats, places: Ints, base: float) -> None:
    """`heads` is [..., patch, head_dim]. Half of the pairs turn by the row, half by the column."""
    quarter = heads.shape[-1] // 4
    angles = (places[..., None] * base ** -(np.arange(quarter) / quarter)).reshape(len(places), -1)
    cosines, sines = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    first, second = np.split(heads, 2, axis=-1)
    first[:], second[:] = first * cosines - second * sines, second * cosines + first * sines


def attention(queries: Floats, keys: Floats, values: Floats) -> Floats:
    """Of one head. Every patch sees every other."""
    scores = (queries * queries.shape[1] ** -0.5) @ keys.T
    scores -= scores.max(axis=1, keepdims=True)
    np.maximum(scores, -60, out=scores)  # subnormal weights would slow the product many times
    np.exp(scores, out=scores)
    result: Floats = scores @ values / scores.sum(axis=1, keepdims=True)
    return result


def interpolate(table: Floats, places: Ints, extent: tuple[int, int]) -> Floats:
    """Bilinearly, in a [side, side, width] table whose corners lie on those of the image."""
    last = len(table) - 1
    exact = places * last / np.subtract(extent, 1)
    low = exact.astype(np.intp)
    (top, left), (bottom, right) = low.T, np.minimum(low + 1, last).T
    down, across = (exact - low).astype(np.float32).T[..., None]
    upper, lower = (
        table[row, left] * (1 - across) + table[row, right] * across for row in (top, bottom)
    )
    result: Floats = upper * (1 - down) + lower * down
    return result
