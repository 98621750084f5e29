"""Joining safetensors entries into tensors: quantised codes with their scales.

Each module's format follows from the names, types and shapes of its own entries, since one
checkpoint mixes formats and exporters describe them in different ways.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from headrace.checkpoint.damage import shown
from headrace.checkpoint.grouped import join_rows, join_transposed
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.recipe import Recipe
from headrace.checkpoint.safetensors_header import FLOAT_TYPES, Entry, UnknownFormat
from headrace.checkpoint.tensor import Factor, Scales, Tensor

SHARD = re.compile(r"(.*)\.shard_\d+\.weight")  # of a table, with one scale for them all
POWER_TYPES = "F8_E8M0", "U8"  # how E8M0 scales are declared
FP8_GROUPS = 32, 64, 128
# What goes with a weight's codes either adds to its name, or ends differently from theirs.
SUFFIXES = "_scale", "_scale_inv", "_scale_2", "_global_scale", "_zero_point", "_g_idx"
SIBLINGS = {
    ".scales": ".qweight",
    ".qzeros": ".qweight",
    ".g_idx": ".qweight",
    "_scales": "_blocks",
}
COMPANIONS = *SUFFIXES, *SIBLINGS, "_shape"
# These quantise activations and the KV cache, which a weight-only engine does not do.
IGNORED = (
    "_activation_scale",
    ".input_global_scale",
    *(
        f".{values}_{kind}"
        for values in ("input", "q", "k", "v", "kv", "prob")
        for kind in ("scale", "zero_point")
    ),
    *(f".{values}_proj.output_scale" for values in "qkv"),
)


def join_entries(
    entries: Mapping[str, Entry], recipe: Recipe
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the usable tensors, and why each of the others is not."""
    tensors, unreadable = {}, {}
    for stored_name, entry in entries.items():
        name = stored_name.removesuffix("_packed")
        if name.endswith(IGNORED) or _describes_codes(name, entries):
            continue
        try:
            if name.endswith(".qweight"):
                module = name.removesuffix("qweight")
                scale, zeros = entries.get(f"{module}scales"), entries.get(f"{module}qzeros")
                name = f"{module}weight"
                tensors[name] = join_transposed(name, entry, scale, zeros, recipe)
            elif name.endswith("_blocks") and entry.dtype == "U8":
                name = name.removesuffix("_blocks")
                tensors[name] = _mxfp4_blocks(name, entry, entries.get(f"{name}_scales"))
            else:
                scales = {end: entries[name + end] for end in SUFFIXES if name + end in entries}
                if (shard := SHARD.fullmatch(name)) and f"{shard[1]}.weight_scale" in entries:
                    scales.setdefault("_scale", entries[f"{shard[1]}.weight_scale"])
                tensors[name] = _join(name, entry, scales, recipe)
        except UnknownFormat as reason:
            unreadable[name] = str(reason)
    return tensors, unreadable


def _describes_codes(name: str, entries: Mapping[str, Entry]) -> bool:
    """Anywhere but beside a weight or its codes, such a name is a parameter of the model."""
    if not name.endswith(COMPANIONS):
        return False
    if name.endswith(".weight_scale") and name.replace("weight_scale", "shard_0.weight") in entries:
        return True
    for end, codes_end in SIBLINGS.items():
        if name.endswith(end):
            return name.removesuffix(end) + codes_end in entries
    for end in (*SUFFIXES, "_shape"):
        if name.endswith(end):
            owner = name.removesuffix(end)
            codes = entries.get(owner) or entries.get(f"{owner}_packed")
            if codes and (codes.dtype not in FLOAT_TYPES or owner.endswith(".weight")):
                return True
    return False


def _join(name: str, codes: Entry, scales: dict[str, Entry], recipe: Recipe) -> Tensor:
    if codes.dtype in FLOAT_TYPES and not (scales and name.endswith(".weight")):
        return Tensor(name, codes.shape or (1,), FLOAT_TYPES[codes.dtype], codes.data)
    ends = set(scales)
    if len(codes.shape) >= 2 and all(codes.shape):
        if codes.dtype == "F8_E4M3" and ends in ({"_scale"}, {"_scale_inv"}):
            # In spite of its name, `weight_scale_inv` multiplies too.
            return _fp8(name, codes, scales[ends.pop()], recipe.fp8_block)
        if codes.dtype == "U8" and ends == {"_scale", "_scale_2"}:  # ModelOpt
            return _nvfp4(name, codes, scales["_scale"], _factor(scales["_scale_2"]))
        if codes.dtype == "U8" and ends == {"_scale", "_global_scale"}:  # compressed-tensors
            factor = _factor(scales["_global_scale"], divides=True)
            return _nvfp4(name, codes, scales["_scale"], factor)
        if codes.dtype == "U8" and ends == {"_scale"} and scales["_scale"].dtype in POWER_TYPES:
            return _mxfp4(name, codes, scales["_scale"])
        if codes.dtype in ("I8", "I32") and ends - {"_zero_point", "_g_idx"} == {"_scale"}:
            return join_rows(name, codes, scales, recipe)
    found = " and ".join(f"weight{end}" for end in scales) or "no scale"
    raise UnknownFormat(f"has type {shown(codes.dtype)} with {found}, for which there is no kernel")


def _scale_type(scale: Entry) -> QuantType:
    if scale.dtype in POWER_TYPES:
        return QuantType.E8M0
    if scale.dtype not in FLOAT_TYPES:
        raise UnknownFormat(
            f"has scales of type {shown(scale.dtype)}, for which there is no kernel"
        )
    return FLOAT_TYPES[scale.dtype]


def _factor(scale: Entry, divides: bool = False) -> Factor:
    if math.prod(scale.shape) != 1:
        raise UnknownFormat(f"has a global scale of shape {list(scale.shape)}, not one number")
    return Factor(scale.data, _scale_type(scale), divides)


def _fp8(name: str, codes: Entry, scale: Entry, block: tuple[int, int]) -> Tensor:
    if math.prod(scale.shape) == 1:
        return Tensor(name, codes.shape, QuantType.FP8, codes.data, factor=_factor(scale))
    *stack, rows, columns = codes.shape
    down, across = -(-rows // block[0]), -(-columns // block[1])
    groups = {(*stack, rows, columns // size): size for size in FP8_GROUPS if columns % size == 0}
    if scale.shape in ((*stack, rows), (*stack, rows, 1)):
        tile = 1, columns
    elif scale.shape in ((*stack, down, across), (*stack, down, 1, across, 1)):
        tile = block
    elif scale.shape in groups:
        tile = 1, groups[scale.shape]
    else:
        raise UnknownFormat(
            f"has FP8 scales of shape {list(scale.shape)}, which are not one per tensor, per row, "
            f"per 32, 64 or 128 weights, or per {block[0]} x {block[1]} block"
        )
    scales = Scales(scale.data, _scale_type(scale), *tile)
    return Tensor(name, codes.shape, QuantType.FP8, codes.data, scales)


def _nvfp4(name: str, codes: Entry, scale: Entry, factor: Factor) -> Tensor:
    *rows, row_bytes = codes.shape
    groups, spare = divmod(row_bytes, QuantType.NVFP4.block_bytes)
    if spare or scale.dtype != "F8_E4M3" or scale.shape != (*rows, groups):
        raise UnknownFormat("has 4-bit codes without NVFP4's one FP8 scale per 16 weights")
    scales = Scales(scale.data, QuantType.FP8, 1, QuantType.NVFP4.block_weights)
    return Tensor(name, (*rows, 2 * row_bytes), QuantType.NVFP4, codes.data, scales, factor)


def _mxfp4_blocks(name: str, codes: Entry, scale: Entry | None) -> Tensor:
    """gpt-oss gives each block of 32 codes an axis of its own."""
    if not scale or len(codes.shape) < 3 or codes.shape[-1] != 16 or not all(codes.shape):
        raise UnknownFormat("has _blocks that are not MXFP4's 16 bytes each, with _scales")
    *rows, blocks, block_bytes = codes.shape
    return _mxfp4(name, replace(codes, shape=(*rows, blocks * block_bytes)), scale)


def _mxfp4(name: str, codes: Entry, scale: Entry) -> Tensor:
    *rows, row_bytes = codes.shape
    groups, spare = divmod(row_bytes, QuantType.FP4.block_bytes)
    if spare or scale.dtype not in POWER_TYPES or scale.shape != (*rows, groups):
        raise UnknownFormat("has 4-bit codes without MXFP4's one E8M0 scale per 32 weights")
    scales = Scales(scale.data, QuantType.E8M0, 1, QuantType.FP4.block_weights)
    return Tensor(name, (*rows, 2 * row_bytes), QuantType.FP4, codes.data, scales)
