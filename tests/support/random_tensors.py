"""Valid random tensors and expert sets on disk, in any encoding."""

import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from headrace.checkpoint.codebooks import fp8_values
from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.quant_types import GROUPED_TYPES, TRANSPOSED_TYPES, WEIGHT_TYPES, QuantType
from headrace.checkpoint.recipe import read_recipe
from headrace.checkpoint.safetensors_header import Entry
from headrace.checkpoint.scaled import join_entries
from headrace.checkpoint.tensor import Extent, Factor, Scales, Tensor
from headrace.checkpoint.values import decode
from support.random_modules import quantization_config, random_module

FLOAT_ENCODINGS = (QuantType.F32, QuantType.F16, QuantType.BF16)
# The ways to scale each: FP8 by tile, NVFP4 by what its global factor does, and the others as
# random_modules.py says.
SCALINGS = {
    QuantType.FP8: ("tensor", "row", "mx", "block"),
    QuantType.NVFP4: ("multiply", "divide"),
    QuantType.FP4: ("mx",),
    QuantType.INT4: ("g32", "g128-zeros"),
    QuantType.INT8: ("row",),
    QuantType.UINT8: ("g128-zeros",),
    QuantType.GPTQ4: ("g128", "g32-v2"),
    QuantType.GPTQ8: ("g32",),
    QuantType.AWQ4: ("g128",),
}
SCALED_TYPES = tuple(SCALINGS)
GGUF_ENCODINGS = tuple(quant_type for quant_type in WEIGHT_TYPES if quant_type not in SCALED_TYPES)

# Where a block's F16 scale is, if not at its start, and which types have a minimum after it.
SCALE_OFFSETS = {QuantType.Q2_K: 80, QuantType.Q3_K: 108, QuantType.Q6_K: 208}
WITH_MINIMUM = {QuantType.Q4_1, QuantType.Q5_1, QuantType.Q2_K, QuantType.Q4_K, QuantType.Q5_K}


def encode_floats(values, quant_type):
    """The bytes of an array as F32, F16 or BF16."""
    values = np.ascontiguousarray(values, np.float32)
    if quant_type is QuantType.BF16:
        values = ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
    elif quant_type is QuantType.F16:
        values = values.astype(np.float16)
    return values.reshape(-1).view(np.uint8)


def float_entry(values, quant_type=QuantType.F32):
    if getattr(values, "dtype", None) == np.int64:
        return "I64", values.shape, values
    return quant_type.name, np.shape(values), encode_floats(values, quant_type)


def odd_shape(quant_type, scaling, rows, panels):
    """At least so many rows and panels of 256 columns, and part of another where that can be."""
    unit = 128 if "128" in (scaling or "") else max(32, quant_type.block_weights)
    if quant_type in TRANSPOSED_TYPES:
        rows += -rows % 8
    return rows, 256 * panels + (256 if unit == 256 else 3 * unit % 256)


def random_bytes(shape, quant_type, std, rng):
    """A tensor in a GGUF encoding with mean zero. Codes take every value, and scales vary."""
    if quant_type in FLOAT_ENCODINGS:
        return encode_floats(std * rng.standard_normal(shape, np.float32), quant_type)
    count = math.prod(shape) // quant_type.block_weights
    blocks = rng.integers(0, 256, (count, quant_type.block_bytes), np.uint8)
    minimum, spread = _calibrate(quant_type)
    scales = std / spread * rng.uniform(0.6, 1.35, count) * rng.choice([-1, 1], count)
    return _with_scales(blocks, quant_type, scales, minimum * scales).reshape(-1)


def _with_scales(blocks, quant_type, scales, minimums):
    halves = np.asarray(scales, np.float16)
    if quant_type is QuantType.MXFP4:
        blocks[:, 0] = 128 + np.rint(np.log2(np.abs(scales)))
    elif quant_type is QuantType.GGML_NVFP4:  # E4M3, with a random last bit
        nearest = np.searchsorted(fp8_values()[:126], np.abs(scales))[:, None]
        blocks[:, :4] = nearest - (blocks[:, :4] & 1 & (nearest > 1))
    elif quant_type is QuantType.IQ1_M:  # the scale's nibbles top the last four 16-bit words
        nibbles = halves.view(np.uint16)[:, None] >> np.array([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        at = SCALE_OFFSETS.get(quant_type, 0) // 2
        blocks.view(np.float16)[:, at] = halves
        if quant_type in WITH_MINIMUM:
            blocks.view(np.float16)[:, at + 1] = minimums
    return blocks


@cache
def _calibrate(quant_type):
    """For random codes at scale one: the minimum that centres them, and their deviation."""
    count = 32768 // quant_type.block_weights
    blocks = np.random.default_rng(0).integers(0, 256, (count, quant_type.block_bytes), np.uint8)

    def weights(minimum):
        return decode(_with_scales(blocks, quant_type, np.ones(count), minimum), quant_type)

    mean = weights(0).mean()
    minimum = mean / (mean - weights(1).mean()) if quant_type in WITH_MINIMUM else 0
    return minimum, weights(minimum).std()


def random_scaled(rows, columns, quant_type, scaling, std, rng):
    """An FP8 or NVFP4 matrix as (codes, scales or None, factor or None).

    NVFP4's scales are E4M3 bytes, FP8's are floats, and both have the shape of their grid.
    """
    if quant_type is QuantType.NVFP4:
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

    def floats(self, values, quant_type=QuantType.F32):
        """These very values, as a tensor."""
        data = self.append(encode_floats(values, quant_type))
        return Tensor(f"floats@{data.offset}", np.shape(values), quant_type, data)

    def vector(self, length, mean=1.0, std=0.2, quant_type=QuantType.F32):
        return self.floats(self.rng.normal(mean, std, length), quant_type)

    def matrix(
        self,
        rows,
        columns,
        quant_type=QuantType.F32,
        *,
        std=None,
        scaling=None,
        scale_type=QuantType.BF16,
    ):
        """By default it keeps the size of its input. `scaling` is one of SCALINGS."""
        assert columns % quant_type.block_weights == 0, f"{quant_type.name} needs whole blocks"
        std = columns**-0.5 if std is None else std
        scales = factor = None
        if quant_type in SCALED_TYPES:
            scaling = scaling or SCALINGS[quant_type][-1]
            if scaling == "mx" or quant_type in GROUPED_TYPES:
                return self._module(rows, columns, quant_type, scaling, std, scale_type)
            codes, grid, number = random_scaled(rows, columns, quant_type, scaling, std, self.rng)
            if quant_type is QuantType.NVFP4:
                scales = Scales(self.append(grid), QuantType.FP8, 1, 16)
            elif grid is not None:
                tile = (1, columns) if scaling == "row" else (128, 128)
                scales = Scales(self.floats(grid, scale_type).data, scale_type, *tile)
            if number is not None:
                factor = Factor(self.floats([number]).data, QuantType.F32, scaling == "divide")
        else:
            codes = random_bytes((rows, columns), quant_type, std, self.rng)
        data = self.append(codes)
        return Tensor(f"matrix@{data.offset}", (rows, columns), quant_type, data, scales, factor)

    def _module(self, rows, columns, quant_type, scaling, std, scale_type):
        floats = partial(float_entry, quant_type=scale_type)
        module = random_module(rows, columns, quant_type, scaling, std, self.rng, floats)
        entries = {
            f"m.{name}": Entry(dtype, shape, self.append(data))
            for name, (dtype, shape, data) in module.items()
        }
        recipe = read_recipe(
            self.path, {"quantization_config": quantization_config(quant_type, scaling)}
        )
        tensor = join_entries(entries, recipe)[0]["m.weight"]
        return replace(tensor, name=f"matrix@{tensor.data.offset}")

    def experts(
        self, count, hidden, width, quant_type=QuantType.F32, down_encoding=None, **options
    ):
        """Laid out as in GGUF: every gate, then every up, then every down."""

        def matrices(rows, columns, quant_type):
            return [self.matrix(rows, columns, quant_type, **options) for _ in range(count)]

        gate, up = matrices(width, hidden, quant_type), matrices(width, hidden, quant_type)
        return ExpertSet(gate, up, matrices(hidden, width, down_encoding or quant_type))
