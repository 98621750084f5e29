"""The header of one safetensors file."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from headrace.checkpoint.damage import check_ranges, damaged, open_weights, shown, truncated
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Extent
from headrace.checkpoint.textfiles import parsed_bytes
from headrace.errors import ModelError

# A 35B model with NVFP4 experts has 124,000 tensors. Parsed JSON can take many times its size, so
# the header may have no more of each mark than the most tensors need.
MAX_HEADER_BYTES = 24 << 20
MAX_TENSORS = 150_000
MARKS_PER_TENSOR = {b"{": 1, b"[": 2, b":": 4, b",": 6}
MAX_DIMENSIONS = 8

DTYPE_BYTES = {
    "F64": 8, "I64": 8, "U64": 8, "F32": 4, "I32": 4, "U32": 4, "F16": 2, "BF16": 2, "I16": 2,
    "U16": 2, "I8": 1, "U8": 1, "BOOL": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1,
}  # fmt: skip
FLOAT_TYPES = {"F32": QuantType.F32, "F16": QuantType.F16, "BF16": QuantType.BF16}


class UnknownFormat(Exception):
    """Of a weight's entries. Its message completes the sentence "The tensor X ..."."""


@dataclass(frozen=True, slots=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    data: Extent


_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _Fields(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[_Count, _Count]


def header_bytes(path: Path) -> int:
    with open_weights(path) as (file, _):
        return min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)


def read_safetensors_header(path: Path) -> dict[str, Entry]:
    header, data_start = _checked_fields(path)
    entries = {}
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # experts repeat a few, so keep each once
    for name in list(header):
        fields = header.pop(name)
        start, end = fields.data_offsets
        data = Extent(path, data_start + start, end - start)
        shape = shapes.setdefault(fields.shape, fields.shape)
        entries[name] = Entry(sys.intern(fields.dtype), shape, data)
    return entries


def _checked_fields(path: Path) -> tuple[dict[str, _Fields], int]:
    """Each tensor's fields, and the offset that theirs start from."""
    with open_weights(path) as (file, size):
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise damaged(path, f"it claims a safetensors header of {length:,} bytes")
        if 8 + length > size:
            raise truncated(path, size, 8 + length)
        header = _parse(path, file.read(length))
    for name, fields in header.items():
        start, end = fields.data_offsets
        item_bytes = DTYPE_BYTES.get(fields.dtype)
        if end < start or (item_bytes and end - start != math.prod(fields.shape) * item_bytes):
            raise damaged(path, f"the size of {shown(name)} does not match its shape")
    check_ranges(path, size, [fields.data_offsets for fields in header.values()], 8 + length)
    return header, 8 + length


def _parse(path: Path, text: bytes) -> dict[str, _Fields]:
    if parsed_bytes(text) > MAX_HEADER_BYTES:
        raise damaged(path, f"its header has {len(text):,} bytes, and not all are ASCII")
    if any(text.count(mark) > share * MAX_TENSORS for mark, share in MARKS_PER_TENSOR.items()):
        raise ModelError(
            f"{path} claims too many tensors: over {MAX_TENSORS:,}. "
            "Use a release of the model that is split into shards."
        )
    try:
        header: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise damaged(path, "its header is not a JSON object") from None
    header.pop("__metadata__", None)
    decode = msgspec.json.Decoder(_Fields).decode
    try:
        for name, raw in header.items():
            header[name] = decode(raw)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise damaged(path, f"the entry for {shown(name)} is malformed") from None
    return header
