"""Valid random tensors and expert sets on disk, in any encoding."""

import math
from functools import cache
from pathlib import Path

import numpy as np

from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.quant_types import Encoding
from headrace.checkpoint.tensor import Extent, Factor, Scales, Tensor
from headrace.checkpoint.values import decode

FLOAT_ENCODINGS = (Encoding.F32, Encoding.F16, Encoding.BF16)
SCALED_ENCODINGS = (Encoding.FP8, Encoding.NVFP4)
GGUF_ENCODINGS = tuple(encoding for encoding in Encoding if encoding not in SCALED_ENCODINGS)
# The ways to scale each: FP8 by tile, NVFP4 by what its global factor does.
SCALINGS = {Encoding.FP8: ("tensor", "row", "block"), Encoding.NVFP4: ("multiply", "divide")}

# Where a block's F16 scale is, if not at its start, and which types have a minimum after it.
SCALE_OFFSETS = {Encoding.Q2_K: 80, Encoding.Q3_K: 108, Encoding.Q6_K: 208}
WITH_MINIMUM = {Encoding.Q4_1, Encoding.Q5_1, Encoding.Q2_K, Encoding.Q4_K, Encoding.Q5_K}


def encode_floats(values, encoding):
    """The bytes of an array as F32, F16 or BF16."""
    values = np.ascontiguousarray(values, np.float32)
    if encoding is Encoding.BF16:
        values = ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    elif encoding is Encoding.F16:
        values = values.astype(np.float16)
    return values.reshape(-1).view(np.uint8)


def random_bytes(shape, encoding, std, rng):
    """A tensor in a GGUF encoding with mean zero. Codes take every value, and scales vary."""
    if encoding in FLOAT_ENCODINGS:
        return encode_floats(std * rng.standard_normal(shape, np.float32), encoding)
    count = math.prod(shape) // encoding.block_weights
    blocks = rng.integers(0, 256, (count, encoding.block_bytes), np.uint8)
    minimum, spread = _calibrate(encoding)
    scales = std / spread * rng.uniform(0.6, 1.35, count) * rng.choice([-1, 1], count)
    return _with_scales(blocks, encoding, scales, minimum * scales).reshape(-1)


def _with_scales(blocks, encoding, scales, minimums):
    halves = np.asarray(scales, np.float16)
    if encoding is Encoding.MXFP4:
        blocks[:, 0] = 128 + np.rint(np.log2(np.abs(scales)))
    elif encoding is Encoding.IQ1_M:  # the scale's nibbles top the last four 16-bit words
        nibbles = halves.view(np.uint16)[:, None] >> np.array([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        at = SCALE_OFFSETS.get(encoding, 0) // 2
        blocks.view(np.float16)[:, at] = halves
        if encoding in WITH_MINIMUM:
            blocks.view(np.float16)[:, at + 1] = minimums
    return blocks


@cache
def _calibrate(encoding):
    """For random codes at scale one: the minimum that centres them, and their deviation."""
    count = 32768 // encoding.block_weights
    blocks = np.random.default_rng(0).integers(0, 256, (count, encoding.block_bytes), np.uint8)

    def weights(minimum):
        return decode(_with_scales(blocks, encoding, np.ones(count), minimum), encoding)

    mean = weights(0).mean()
    minimum = mean / (mean - weights(1).mean()) if encoding in WITH_MINIMUM else 0
    return minimum, weights(minimum).std()


def random_scaled(rows, columns, encoding, scaling, std, rng):
    """An FP8 or NVFP4 matrix as (codes, scales or None, factor or None).

    NVFP4's scales are E4M3 bytes, FP8's are floats, and both have the shape of their grid.
    """
    if encoding is Encoding.NVFP4:
        codes = rng.integers(0, 256, (rows, columns // 2), np.uint8)
        scales = rng.integers(0x60, 0x7F, (rows, columns // 16), np.uint8)
        factor = std / 570 * rng.uniform(0.8, 1.2)
        return codes, scales, 1 / factor if scaling == "divide" else factor
    codes = rng.integers(0, 0x7F, (rows, columns), np.uint8)
    codes |= rng.integers(0, 2, (rows, columns), np.uint8) << 7
    if scaling == "tensor":
        return codes, None, std / 100 * rng.uniform(0.8, 1.2)
    grid = (rows, 1) if scaling == "row" else (-(-rows // 128), -(-columns // 128))
    return codes, std / 100 * rng.uniform(0.6, 1.35, grid), None


class TensorFile:
    """Appends tensors to a file. `gap` bytes go before each: an odd gap misaligns everything."""

    def __init__(self, path, seed=0, gap=0):
        self.path = Path(path)
        self.path.write_bytes(b"")
        self.rng = np.random.default_rng(seed)
        self.gap = gap

    def append(self, data):
        with self.path.open("ab") as file:
            file.write(b"\xff" * self.gap)
            extent = Extent(self.path, file.tell(), data.nbytes)
            file.write(data.tobytes())
        return extent

    def floats(self, values, encoding=Encoding.F32):
        """These very values, as a tensor."""
        data = self.append(encode_floats(values, encoding))
        return Tensor(f"floats@{data.offset}", np.shape(values), encoding, data)

    def vector(self, length, mean=1.0, std=0.2, encoding=Encoding.F32):
        return self.floats(self.rng.normal(mean, std, length), encoding)

    def matrix(
        self,
        rows,
        columns,
        encoding=Encoding.F32,
        *,
        std=None,
        scaling=None,
        scale_encoding=Encoding.BF16,
    ):
        """By default it keeps the size of its input. `scaling` is one of SCALINGS."""
        assert columns % encoding.block_weights == 0, f"{encoding.name} needs whole blocks"
        std = columns**-0.5 if std is None else std
        scales = factor = None
        if encoding in SCALED_ENCODINGS:
            scaling = scaling or SCALINGS[encoding][-1]
            codes, grid, number = random_scaled(rows, columns, encoding, scaling, std, self.rng)
            if encoding is Encoding.NVFP4:
                scales = Scales(self.append(grid), Encoding.FP8, 1, 16)
            elif grid is not None:
                tile = (1, columns) if scaling == "row" else (128, 128)
                scales = Scales(self.floats(grid, scale_encoding).data, scale_encoding, *tile)
            if number is not None:
                factor = Factor(self.floats([number]).data, Encoding.F32, scaling == "divide")
        else:
            codes = random_bytes((rows, columns), encoding, std, self.rng)
        data = self.append(codes)
        return Tensor(f"matrix@{data.offset}", (rows, columns), encoding, data, scales, factor)

    def experts(self, count, hidden, width, encoding=Encoding.F32, down_encoding=None, **options):
        """Laid out as in GGUF: every gate, then every up, then every down."""

        def matrices(rows, columns, encoding):
            return [self.matrix(rows, columns, encoding, **options) for _ in range(count)]

        gate, up = matrices(width, hidden, encoding), matrices(width, hidden, encoding)
        return ExpertSet(gate, up, matrices(hidden, width, down_encoding or encoding))
