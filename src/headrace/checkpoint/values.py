"""Reading tensors into NumPy. The decoders here define what each encoding's bytes mean."""

from collections.abc import Iterable

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.checkpoint import codebooks
from headrace.checkpoint.damage import shown, truncated
from headrace.checkpoint.quant_types import GROUPED_TYPES, TRANSPOSED_TYPES, QuantType
from headrace.checkpoint.slices import row_range
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.errors import ModelError


def read_into(extent: Extent, buffer: Bytes | bytearray | memoryview) -> None:
    """Fill the start of a contiguous buffer with the extent's bytes."""
    view = memoryview(buffer.data if isinstance(buffer, np.ndarray) else buffer).cast("B")
    if len(view) < extent.nbytes:
        raise ValueError(f"a buffer of {len(view)} bytes cannot hold {extent.nbytes}")
    if extent.make:
        view[: extent.nbytes] = extent.make()[extent.offset :][: extent.nbytes].data
        return
    try:
        with open(extent.path, "rb", buffering=0) as file:
            file.seek(extent.offset)
            filled = 0
            while filled < extent.nbytes:
                count = file.readinto(view[filled : extent.nbytes])
                if not count:
                    raise truncated(extent.path, file.seek(0, 2), extent.offset + extent.nbytes)
                filled += count
    except OSError as error:
        raise ModelError(
            f"Cannot read {extent.path}: {error.strerror}. Check the file and its disk."
        ) from error


def read_bytes(extent: Extent) -> Bytes:
    data = np.empty(extent.nbytes, np.uint8)
    read_into(extent, data)
    return data


def read_floats(tensor: Tensor) -> Floats:
    """The tensor's values, with its scales and factor applied."""
    if tensor.quant_type in GROUPED_TYPES:
        values = _read_steps(tensor)
    else:
        values = decode(read_bytes(tensor.data), tensor.quant_type).reshape(tensor.shape)
    if scales := tensor.scales:
        *stack, rows, columns = tensor.shape
        tiles = decode(read_bytes(scales.data), scales.quant_type)
        if tensor.quant_type in TRANSPOSED_TYPES:
            tiles = tiles.reshape(-1, rows).T
        tiles = tiles.reshape(*stack, -(-rows // scales.tile_rows), -1)
        tiles = tiles.repeat(scales.tile_rows, axis=-2)[..., :rows, :]
        values *= tiles.repeat(scales.tile_columns, axis=-1)[..., :columns]
    if tensor.factor:
        factors = _read_factors(tensor)
        values = (values.reshape(len(factors), -1) * factors[:, None]).reshape(tensor.shape)
    return values


def _read_steps(tensor: Tensor) -> Floats:
    """Grouped integers' codes, less their zero points."""
    quant_type, bits, data = tensor.quant_type, tensor.quant_type.bits, read_bytes(tensor.data)
    *stack, rows, columns = tensor.shape
    if quant_type is QuantType.INT8:
        return data.view(np.int8).astype(np.float32).reshape(tensor.shape)
    codes = _fields(data, quant_type)
    if quant_type is QuantType.AWQ4:
        codes = codes.reshape(columns, rows).T
    elif quant_type in TRANSPOSED_TYPES:
        codes = codes.reshape(-1, rows, 32 // bits).swapaxes(0, 1)
    steps = codes.astype(np.float32, order="C").reshape(tensor.shape)
    if not tensor.zeros or not tensor.scales:
        return steps - np.float32(1 << bits - 1)
    words, size = read_bytes(tensor.zeros.data).view(np.uint32), tensor.scales.tile_columns
    if tensor.zeros.less_one:
        words += np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    zeros = _fields(words.view(np.uint8), quant_type)
    if quant_type in TRANSPOSED_TYPES:
        zeros = zeros.reshape(-1, rows).T
    else:
        zeros = zeros.reshape(-1, columns // size, 32 // bits).swapaxes(1, 2)
        zeros = zeros.reshape(*stack, -1, columns // size)[..., :rows, :]
    steps -= zeros.repeat(size, axis=-1)
    return steps


def _fields(data: Bytes, quant_type: QuantType) -> Bytes:
    """Each word's unsigned fields, in the order of the rows or columns that they belong to."""
    fields = (_nibbles(data) if quant_type.bits == 4 else data).reshape(-1, 32 // quant_type.bits)
    return fields[:, [0, 4, 1, 5, 2, 6, 3, 7]] if quant_type is QuantType.AWQ4 else fields


def read_rows(tensor: Tensor, rows: Iterable[int]) -> Floats:
    """Some rows of a matrix that has no separate scales, such as an embedding table."""
    data = np.concatenate([read_bytes(row_range(tensor, int(row), 1).data) for row in rows])
    values = decode(data, tensor.quant_type).reshape(-1, tensor.shape[-1])
    return values * np.float32(read_factor(tensor))


def read_factor(tensor: Tensor) -> float:
    """The number that multiplies a whole matrix: 1.0 if it has no factor."""
    return float(_read_factors(tensor).item())


def _read_factors(tensor: Tensor) -> Floats:
    if tensor.factor is None:
        return np.ones(1, np.float32)
    stored = decode(read_bytes(tensor.factor.data), tensor.factor.quant_type)
    for bad in stored[~np.isfinite(stored) | (tensor.factor.divides & (stored == 0))]:
        raise ModelError(
            f"The global scale of {shown(tensor.name)} is {bad}. "
            "Download the model again, or use another release of it."
        )
    return np.reciprocal(stored) if tensor.factor.divides else stored


def decode(data: Bytes, quant_type: QuantType) -> Floats:
    """Whole blocks to a flat array. Any separate scales are not applied."""
    data = data.reshape(-1)
    match quant_type:
        case QuantType.F32:
            return data.view(np.float32)
        case QuantType.F16:
            return data.view(np.float16).astype(np.float32)
        case QuantType.BF16:
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        case QuantType.FP8:
            return codebooks.fp8_values()[data]
        case QuantType.E8M0:
            return (data.astype(np.uint32) << 23).view(np.float32)
        case QuantType.Q2_0:
            return _decode_q2_0(data.reshape(-1, quant_type.block_bytes))
        case QuantType.NVFP4 | QuantType.FP4:
            return codebooks.fp4_values()[_nibbles(data)]
        case QuantType.IQ1_XXXS:
            return _decode_iq1_xxxs(data.reshape(-1, quant_type.block_bytes))
    import gguf

    blocks = data.reshape(-1, quant_type.block_bytes)
    decoder = getattr(gguf.quants, gguf.GGMLQuantizationType(quant_type.code).name)
    decoder.init_grid()
    # The package's `dequantize` would go through these blocks sixteen at a time.
    return np.asarray(decoder.dequantize_blocks(blocks), np.float32).reshape(-1)


def _nibbles(data: Bytes) -> Bytes:
    """Each byte as two values, the low half first."""
    return np.stack([data & 15, data >> 4], axis=-1).reshape(-1)


def _decode_q2_0(blocks: Bytes) -> Floats:
    """An F16 scale, then 64 codes of two bits, lowest first, for -1 to 2."""
    scale = decode(blocks[:, :2].copy(), QuantType.F16)[:, None, None]
    codes = blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
    values: Floats = scale * (codes - np.float32(1))
    return values.reshape(-1)


def _decode_iq1_xxxs(blocks: Bytes) -> Floats:
    """An F16 scale, 32 indices of 8 weights each, and a nibble for each 32 weights."""
    scale = decode(blocks[:, :2].copy(), QuantType.F16)[:, None, None]
    levels = codebooks.grid(QuantType.IQ1_XXXS)[blocks[:, 2:34]].reshape(-1, 8, 32)
    nibbles = _nibbles(blocks[:, 34:]).reshape(-1, 8, 1)
    shift = np.where(nibbles < 8, np.float32(0.125), np.float32(-0.125))
    values: Floats = scale * (2 * (nibbles & 7) + 1) * (levels + shift)
    return values.reshape(-1)
