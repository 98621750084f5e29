"""The header of one safetensors file."""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.checkpoint.damage import check_ranges, damaged, open_weights, shown, truncated
from headrace.checkpoint.tensor import Extent
from headrace.checkpoint.textfiles import parsed_bytes
from headrace.errors import ModelError

# A 35B model with NVFP4 experts has 124,000 tensors. Parsed JSON can take 25 times its size, so
# the header may have no more of each mark than the most tensors need.
MAX_HEADER_BYTES = 24 << 20
MAX_TENSORS = 150_000
MARKS_PER_TENSOR = {b"{": 1, b"[": 2, b":": 4, b",": 6}
MAX_DIMENSIONS = 8

DTYPE_BYTES = {
    "F64": 8, "I64": 8, "U64": 8, "F32": 4, "I32": 4, "U32": 4, "F16": 2, "BF16": 2, "I16": 2,
    "U16": 2, "I8": 1, "U8": 1, "BOOL": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    data: Extent


def header_bytes(path: Path) -> int:
    with open_weights(path) as (file, _):
        return min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)


def read_safetensors_header(path: Path) -> dict[str, Entry]:
    with open_weights(path) as (file, size):
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise damaged(path, f"it claims a safetensors header of {length:,} bytes")
        if 8 + length > size:
            raise truncated(path, size, 8 + length)
        text = file.read(length)
    if parsed_bytes(text) > MAX_HEADER_BYTES:
        raise damaged(path, f"its header has {length:,} bytes, and not all are ASCII")
    if any(text.count(mark) > share * MAX_TENSORS for mark, share in MARKS_PER_TENSOR.items()):
        raise ModelError(
            f"{path} claims too many tensors: over {MAX_TENSORS:,}. "
            "Use a release of the model that is split into shards."
        )
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    del text
    header.pop("__metadata__", None)
    entries = {name: _entry(path, name, header.pop(name), 8 + length) for name in list(header)}
    check_ranges(path, size, (entry.data for entry in entries.values()))
    return entries


def _entry(path: Path, name: str, fields: Any, data_start: int) -> Entry:
    try:
        dtype, shape = sys.intern(fields["dtype"]), tuple(fields["shape"])
        start, end = fields["data_offsets"]
        numbers = (*shape, start, end)
        sound = len(shape) <= MAX_DIMENSIONS and set(map(type, numbers)) == {int}
        sound = sound and min(numbers) >= 0 and max(numbers) < 1 << 63 and start <= end
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise damaged(path, f"the entry for {shown(name)} is malformed")
    if dtype in DTYPE_BYTES and end - start != math.prod(shape) * DTYPE_BYTES[dtype]:
        raise damaged(path, f"the size of {shown(name)} does not match its shape")
    return Entry(dtype, shape, Extent(path, data_start + start, end - start))
