"""Encoding chosen values, also in the K-quants that the gguf package can only read.

The values are Gaussian with a known deviation, so one step serves a whole tensor.
"""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

_UNIT_SCALES = [1] * 8 + [0x11] * 4  # eight scales and eight minimums, of six bits each


def quantise(values: np.ndarray, type_: int, std: float) -> np.ndarray:
    if type_ not in _ENCODERS:
        return gguf.quantize(values, type_)
    blocks = np.hstack(_ENCODERS[type_](values.reshape(-1, 256), std))
    return blocks.reshape(len(values), -1)


def _q3_k(values: np.ndarray, std: float) -> list[np.ndarray]:
    codes = _codes(values, step := 0.6 * std, levels=8)
    scales = _in_every_block(codes, [0x11] * 8 + [0xAA] * 4)
    return [_pack(codes >> 2, 1, 32), _pack(codes & 3, 2, 32), scales, _halves(codes, step)]


def _q4_k(values: np.ndarray, std: float) -> list[np.ndarray]:
    codes = _codes(values, step := 0.35 * std, levels=16)
    return [
        _halves(codes, step, 8 * step),
        _in_every_block(codes, _UNIT_SCALES),
        _pack(codes, 4, 32),
    ]


def _q5_k(values: np.ndarray, std: float) -> list[np.ndarray]:
    codes = _codes(values, step := 0.2 * std, levels=32)
    scales = _in_every_block(codes, _UNIT_SCALES)
    factors = _halves(codes, step, 16 * step)
    return [factors, scales, _pack(codes >> 4, 1, 32), _pack(codes & 15, 4, 32)]


def _q6_k(values: np.ndarray, std: float) -> list[np.ndarray]:
    codes = _codes(values, step := 0.11 * std, levels=64)
    scales = _in_every_block(codes, [1] * 16)
    return [_pack(codes & 15, 4, 64), _pack(codes >> 4, 2, 32), scales, _halves(codes, step)]


def _codes(values: np.ndarray, step: float, levels: int) -> np.ndarray:
    return (values / step + (levels + 1) / 2).clip(0, levels - 1).astype(np.uint8)


def _pack(codes: np.ndarray, bits: int, lanes: int) -> np.ndarray:
    """A byte holds codes that are `lanes` apart, the earliest in its lowest bits."""
    grouped = codes.reshape(len(codes), -1, 8 // bits, lanes)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(grouped << shifts, axis=2).reshape(len(codes), -1)


def _in_every_block(codes: np.ndarray, data: list[int] | np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.uint8(data), (len(codes), len(data)))


def _halves(codes: np.ndarray, *values: float) -> np.ndarray:
    return _in_every_block(codes, np.float16(values).view(np.uint8))


_ENCODERS = {Type.Q3_K: _q3_k, Type.Q4_K: _q4_k, Type.Q5_K: _q5_k, Type.Q6_K: _q6_k}
