"""Joining safetensors entries into tensors: FP8 and NVFP4 codes with their scales.

Each module's format follows from the names, types and shapes of its own entries, since one
checkpoint mixes formats and exporters describe them in different ways.
"""

import math
from collections.abc import Mapping

from headrace.checkpoint.damage import shown
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.safetensors_header import Entry
from headrace.checkpoint.tensor import Factor, Scales, Tensor

FLOAT_TYPES = {"F32": QuantType.F32, "F16": QuantType.F16, "BF16": QuantType.BF16}
FP8_TILE = 128
SCALE_SUFFIXES = ("_scale", "_scale_inv", "_scale_2", "_global_scale")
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


class UnknownFormat(Exception):
    """Its message completes the sentence "The tensor X ..."."""


def join_entries(entries: Mapping[str, Entry]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the usable tensors, and why each of the others is not."""
    tensors, unreadable = {}, {}
    for stored_name, entry in entries.items():
        name = stored_name.removesuffix("_packed")
        if name.endswith(IGNORED) or _scales_codes(name, entries):
            continue
        scales = {end: entries[name + end] for end in SCALE_SUFFIXES if name + end in entries}
        if entry.dtype in FLOAT_TYPES and not (scales and name.endswith(".weight")):
            tensors[name] = Tensor(name, entry.shape or (1,), FLOAT_TYPES[entry.dtype], entry.data)
            continue
        try:
            tensors[name] = _join(name, entry, scales)
        except UnknownFormat as reason:
            unreadable[name] = str(reason)
    return tensors, unreadable


def _scales_codes(name: str, entries: Mapping[str, Entry]) -> bool:
    """Anywhere but beside a weight or its codes, such a name is a parameter of the model."""
    for end in SCALE_SUFFIXES:
        if name.endswith(end):
            owner = name.removesuffix(end)
            codes = entries.get(owner) or entries.get(f"{owner}_packed")
            if codes and (codes.dtype not in FLOAT_TYPES or owner.endswith(".weight")):
                return True
    return False


def _join(name: str, codes: Entry, scales: dict[str, Entry]) -> Tensor:
    if len(codes.shape) >= 2 and all(codes.shape):
        if codes.dtype == "F8_E4M3" and set(scales) in ({"_scale"}, {"_scale_inv"}):
            # In spite of its name, `weight_scale_inv` multiplies too.
            return _fp8(name, codes, *scales.values())
        if codes.dtype == "U8" and set(scales) == {"_scale", "_scale_2"}:  # ModelOpt
            return _nvfp4(name, codes, scales["_scale"], _factor(scales["_scale_2"]))
        if codes.dtype == "U8" and set(scales) == {"_scale", "_global_scale"}:  # compressed-tensors
            factor = _factor(scales["_global_scale"], divides=True)
            return _nvfp4(name, codes, scales["_scale"], factor)
    found = " and ".join(f"weight{end}" for end in scales) or "no scale"
    raise UnknownFormat(f"has type {shown(codes.dtype)} with {found}, for which there is no kernel")


def _float_type(scale: Entry) -> QuantType:
    if scale.dtype not in FLOAT_TYPES:
        raise UnknownFormat(
            f"has scales of type {shown(scale.dtype)}, for which there is no kernel"
        )
    return FLOAT_TYPES[scale.dtype]


def _factor(scale: Entry, divides: bool = False) -> Factor:
    if math.prod(scale.shape) != 1:
        raise UnknownFormat(f"has a global scale of shape {list(scale.shape)}, not one number")
    return Factor(scale.data, _float_type(scale), divides)


def _fp8(name: str, codes: Entry, scale: Entry) -> Tensor:
    if math.prod(scale.shape) == 1:
        return Tensor(name, codes.shape, QuantType.FP8, codes.data, factor=_factor(scale))
    *stack, rows, columns = codes.shape
    down, across = -(-rows // FP8_TILE), -(-columns // FP8_TILE)
    if scale.shape in ((*stack, rows), (*stack, rows, 1)):
        tile = 1, columns
    elif scale.shape in ((*stack, down, across), (*stack, down, 1, across, 1)):
        tile = FP8_TILE, FP8_TILE
    else:
        raise UnknownFormat(
            f"has FP8 scales of shape {list(scale.shape)}, which are not one per tensor, "
            f"per row or per {FP8_TILE} x {FP8_TILE} block"
        )
    scales = Scales(scale.data, _float_type(scale), *tile)
    return Tensor(name, codes.shape, QuantType.FP8, codes.data, scales)


def _nvfp4(name: str, codes: Entry, scale: Entry, factor: Factor) -> Tensor:
    *rows, row_bytes = codes.shape
    groups, spare = divmod(row_bytes, QuantType.NVFP4.block_bytes)
    if spare or scale.dtype != "F8_E4M3" or scale.shape != (*rows, groups):
        raise UnknownFormat("has 4-bit codes without NVFP4's one FP8 scale per 16 weights")
    scales = Scales(scale.data, QuantType.FP8, 1, QuantType.NVFP4.block_weights)
    return Tensor(name, (*rows, 2 * row_bytes), QuantType.NVFP4, codes.data, scales, factor)
