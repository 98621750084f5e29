"""Reading tensors into NumPy. The decoders here define what each encoding's bytes mean."""

import math
from collections.abc import Iterable

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.checkpoint import codebooks
from headrace.checkpoint.damage import shown, truncated
from headrace.checkpoint.quant_types import QuantType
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
    values = decode(read_bytes(tensor.data), tensor.quant_type).reshape(tensor.shape)
    if scales := tensor.scales:
        *stack, rows, columns = tensor.shape
        tiles = decode(read_bytes(scales.data), scales.quant_type)
        tiles = tiles.reshape(*stack, -(-rows // scales.tile_rows), -1)
        tiles = tiles.repeat(scales.tile_rows, axis=-2)[..., :rows, :]
        values *= tiles.repeat(scales.tile_columns, axis=-1)[..., :columns]
    if tensor.factor:
        values *= np.float32(read_factor(tensor))
    return values


def read_rows(tensor: Tensor, rows: Iterable[int]) -> Floats:
    """Some rows of a matrix that has no separate scales, such as an embedding table."""
    data = np.concatenate([read_bytes(row_range(tensor, int(row), 1).data) for row in rows])
    return decode(data, tensor.quant_type).reshape(-1, tensor.shape[-1])


def read_factor(tensor: Tensor) -> float:
    """The number that multiplies the whole tensor: 1.0 if it has no factor."""
    if tensor.factor is None:
        return 1.0
    stored = float(decode(read_bytes(tensor.factor.data), tensor.factor.quant_type)[0])
    if not math.isfinite(stored) or (tensor.factor.divides and stored == 0):
        raise ModelError(
            f"The global scale of {shown(tensor.name)} is {stored}. "
            "Download the model again, or use another release of it."
        )
    return 1 / stored if tensor.factor.divides else stored


def decode(data: Bytes, quant_type: QuantType) -> Floats:
    """Whole blocks to a flat array. FP8 and NVFP4 codes come out before any scaling."""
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
        case QuantType.NVFP4:
            return codebooks.fp4_values()[_nibbles(data)]
        case QuantType.IQ1_XXXS:
            return _decode_iq1_xxxs(data.reshape(-1, quant_type.block_bytes))
    import gguf

    blocks = data.reshape(-1, quant_type.block_bytes)
    decoder = getattr(gguf.quants, quant_type.name)
    decoder.init_grid()
    # The package's `dequantize` would go through these blocks sixteen at a time.
    return np.asarray(decoder.dequantize_blocks(blocks), np.float32).reshape(-1)


def _nibbles(data: Bytes) -> Bytes:
    """Each byte as two values, the low half first."""
    return np.stack([data & 15, data >> 4], axis=-1).reshape(-1)


def _decode_iq1_xxxs(blocks: Bytes) -> Floats:
    """An F16 scale, 32 indices of 8 weights each, and a nibble for each 32 weights."""
    scale = decode(blocks[:, :2].copy(), QuantType.F16)[:, None, None]
    levels = codebooks.grid(QuantType.IQ1_XXXS)[blocks[:, 2:34]].reshape(-1, 8, 32)
    nibbles = _nibbles(blocks[:, 34:]).reshape(-1, 8, 1)
    shift = np.where(nibbles < 8, np.float32(0.125), np.float32(-0.125))
    values: Floats = scale * (2 * (nibbles & 7) + 1) * (levels + shift)
    return values.reshape(-1)
