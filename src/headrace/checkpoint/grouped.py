"""Integer codes with a scale for each group of a row: compressed-tensors, GPTQ and AWQ."""

from collections.abc import Mapping

from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.recipe import Recipe
from headrace.checkpoint.safetensors_header import FLOAT_TYPES, Entry, UnknownFormat
from headrace.checkpoint.tensor import Scales, Tensor, ZeroPoints

PACKED_ROWS = {4: QuantType.INT4, 8: QuantType.UINT8}
TRANSPOSED = {
    ("awq", 4): QuantType.AWQ4,
    ("gptq", 4): QuantType.GPTQ4,
    ("gptq", 8): QuantType.GPTQ8,
}


def join_rows(name: str, codes: Entry, others: Mapping[str, Entry], recipe: Recipe) -> Tensor:
    """compressed-tensors' layouts. `others` are by the suffix that they add to `name`."""
    if "_g_idx" in others:
        raise UnknownFormat("has act-order groups (weight_g_idx), for which there is no kernel")
    scale, zeros = others["_scale"], others.get("_zero_point")
    *stack, rows, stored = codes.shape
    if scale.shape[:-1] != codes.shape[:-1]:
        raise UnknownFormat(f"has scales of shape {list(scale.shape)}, which are not by row")
    groups = scale.shape[-1]
    if codes.dtype == "I8":
        quant_type, columns = QuantType.INT8, stored
    else:
        bits = _packed_bits(stored, groups, recipe)
        quant_type, columns = PACKED_ROWS[bits], 32 * stored // bits
    scales = _scales(scale, columns, groups)
    if zeros:
        shape = (*stack, -(-rows * quant_type.bits // 32), groups)
        if quant_type is QuantType.INT8 or (zeros.dtype, zeros.shape) != ("I32", shape):
            raise UnknownFormat("has zero points that are not packed as its codes are")
    points = ZeroPoints(zeros.data) if zeros else None
    return Tensor(name, (*stack, rows, columns), quant_type, codes.data, scales, zeros=points)


def _packed_bits(words: int, groups: int, recipe: Recipe) -> int:
    """A header gives a row's words but not its weights, so only the recipe can say."""
    fitting = {
        bits
        for bits, size in recipe.schemes
        if (groups * size * bits == 32 * words if size else groups == 1)
    }
    if len(fitting) != 1:
        found = "schemes of several widths fit" if fitting else "no scheme fits"
        raise UnknownFormat(f"has packed integers that {found} in quantization_config")
    (bits,) = fitting
    if bits not in PACKED_ROWS:
        raise UnknownFormat(f"has {bits}-bit integers, for which there is no kernel")
    return bits


def join_transposed(
    name: str, codes: Entry, scale: Entry | None, zeros: Entry | None, recipe: Recipe
) -> Tensor:
    """GPTQ's and AWQ's `qweight`, `scales` and `qzeros`."""
    if not recipe.packing:
        raise UnknownFormat("is packed, but no quantization_config says whether by GPTQ or AWQ")
    if not scale or not zeros:
        raise UnknownFormat("is packed, but lacks its scales or its qzeros")
    misfit = UnknownFormat(f"has a qweight, scales and qzeros that do not fit {recipe.packing}")
    shapes = codes.shape, scale.shape, zeros.shape
    if {codes.dtype, zeros.dtype} != {"I32"} or not all(len(s) == 2 and all(s) for s in shapes):
        raise misfit
    (lines, words), (groups, rows), (zero_groups, zero_words) = shapes
    bits, spare = divmod(32 * zero_words, rows)
    if spare or zero_groups != groups:
        raise misfit
    quant_type = TRANSPOSED.get((recipe.packing.removesuffix("_v2"), bits))
    if not quant_type:
        raise UnknownFormat(f"has {bits}-bit {recipe.packing} codes, for which there is no kernel")
    is_awq = quant_type is QuantType.AWQ4
    if rows % 8 or words != (zero_words if is_awq else rows):
        raise misfit
    columns = lines if is_awq else 32 * lines // bits
    scales, points = (
        _scales(scale, columns, groups),
        ZeroPoints(zeros.data, recipe.packing == "gptq"),
    )
    return Tensor(name, (rows, columns), quant_type, codes.data, scales, zeros=points)


def _scales(scale: Entry, columns: int, groups: int) -> Scales:
    if scale.dtype not in FLOAT_TYPES:
        raise UnknownFormat("has integer codes with scales that are not F32, F16 or BF16")
    size = columns // groups if groups else 0
    if size * groups != columns or size % 32 or (groups > 1 and size.bit_count() != 1):
        raise UnknownFormat(
            f"has {groups} scales for a row of {columns} weights, and a group must be a whole row "
            "or a power of two, and a multiple of 32"
        )
    return Scales(scale.data, FLOAT_TYPES[scale.dtype], 1, size)
