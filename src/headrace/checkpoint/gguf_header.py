"""The header of one GGUF file. No count or size in it is trusted before it is checked."""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.checkpoint.damage import (
    Truncated,
    check_ranges,
    damaged,
    open_weights,
    shown,
    truncated,
)
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.checkpoint.values import read_bytes
from headrace.errors import ModelError

# Several times what the largest published models need: 11 MB, 800,000 items, 2,000 tensors.
MAX_HEADER_BYTES = 64 << 20
MAX_TEXT_BYTES = 16 << 20  # outside arrays
MAX_ARRAY_ITEMS = 2_000_000
MAX_ENTRIES = 1 << 14  # tensors, keys, or items of an array that is not the vocabulary's
MAX_DIMENSIONS = 4

VOCABULARY = {f"tokenizer.ggml.{name}" for name in ("tokens", "token_type", "scores", "merges")}

STRING, ARRAY = 8, 9
NUMBER_FORMATS = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
ENCODINGS = {quant_type.code: quant_type for quant_type in QuantType if quant_type.code < 1000}
LENGTH = struct.Struct("<Q")

Entries = dict[str, tuple[tuple[int, ...], int, int]]  # each tensor's shape, type and offset


@dataclass(frozen=True, slots=True)
class StoredArray:
    kind: int
    count: int
    data: Extent

    def read(self) -> list[Any]:
        data = read_bytes(self.data).tobytes()
        if self.kind != STRING:
            return list(struct.unpack(f"<{self.count}{NUMBER_FORMATS[self.kind]}", data))
        texts, end, unpack = [], 0, LENGTH.unpack_from
        try:
            for _ in range(self.count):
                start = end + 8
                end = start + unpack(data, end)[0]
                texts.append(data[start:end].decode("utf-8", "replace"))
        except (struct.error, OverflowError):
            raise damaged(self.data.path, "it changed after it was opened") from None
        return texts


class Metadata(Mapping[str, Any]):
    """GGUF's keys. An array is read from the file, as a list, each time it is asked for."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if not isinstance(value, StoredArray):
            return value
        too_large = value.count > MAX_ENTRIES or value.data.nbytes > MAX_TEXT_BYTES
        if too_large and key not in VOCABULARY:
            raise damaged(value.data.path, f"{shown(key)} is an array of absurd size")
        return value.read()

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def vocabulary_span(self) -> range:
        """The bytes of the file that hold the longest run of the vocabulary's arrays."""
        runs, previous = [range(0)], None
        for key, value in self._values.items():
            if key in VOCABULARY and isinstance(value, StoredArray):
                start = runs[-1].start if previous in VOCABULARY else value.data.offset
                runs.append(range(start, value.data.offset + value.data.nbytes))
            previous = key
        return max(runs, key=len)


@dataclass(frozen=True)
class GgufHeader:
    metadata: Metadata
    tensors: dict[str, Tensor]
    unreadable: dict[str, str]


class Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.data = data
        self.position = 0
        self.items = 0
        self.text_bytes = 0

    def skip(self, nbytes: int) -> int:
        """Step over some bytes and return where they start."""
        start, self.position = self.position, self.position + nbytes
        if self.position > MAX_HEADER_BYTES:
            raise damaged(self.path, f"its header claims to be over {MAX_HEADER_BYTES >> 20} MiB")
        if self.position > len(self.data):
            raise truncated(self.path, len(self.data), self.position)
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize(code)))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.number(code)
        if count > limit:
            raise damaged(self.path, f"its header claims {count:,} {what}")
        return count

    def text(self) -> str:
        length = self.count("Q", MAX_TEXT_BYTES - self.text_bytes, "bytes in one string")
        self.text_bytes += length
        start = self.skip(length)
        return self.data[start : self.position].decode("utf-8", "replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == STRING:
            return self.text()
        if kind == ARRAY:
            return self.array()
        return self.number(self.number_format(kind))

    def number_format(self, kind: int) -> str:
        if kind not in NUMBER_FORMATS:
            what = "nested arrays" if kind == ARRAY else f"a value of unknown type {kind}"
            raise damaged(self.path, f"its header holds {what}")
        return NUMBER_FORMATS[kind]

    def array(self) -> StoredArray:
        kind = self.number("I")
        count = self.count("Q", MAX_ARRAY_ITEMS - self.items, "more array items")
        self.items += count
        if kind == STRING:
            nbytes = self.measure_strings(count)
        else:
            nbytes = count * struct.calcsize(self.number_format(kind))
        return StoredArray(kind, count, Extent(self.path, self.skip(nbytes), nbytes))

    def measure_strings(self, count: int) -> int:
        """The one hot loop: a large vocabulary has half a million strings."""
        data, end, unpack = self.data, self.position, LENGTH.unpack_from
        try:
            for _ in range(count):
                end += unpack(data, end)[0] + 8
                if end > MAX_HEADER_BYTES:
                    break
        except struct.error:
            end += 8  # past the end of the file, which `skip` reports
        return end - self.position


def read_gguf_header(path: Path) -> GgufHeader:
    with _opened(path) as cursor:
        return _place_tensors(cursor, *_parse(cursor))


def holds_header(path: Path) -> bool:
    """Whether the start of a file, which is all that `path` has, reaches the header's end."""
    try:
        with _opened(path) as cursor:
            _parse(cursor)
    except Truncated:
        return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[Cursor]:
    with open_weights(path) as (file, size):
        magic = file.read(4)
        if not b"GGUF".startswith(magic):
            raise ModelError(
                f"{path} is not a GGUF file: it starts with {magic!r}. "
                "Give a GGUF file, a safetensors folder or a hub id."
            )
        if size < 24:
            raise truncated(path, size, 24)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Cursor(path, data)


def _parse(cursor: Cursor) -> tuple[dict[str, Any], Entries]:
    path = cursor.path
    cursor.skip(4)
    version = cursor.number("I")
    if version not in (2, 3):
        kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise ModelError(f"{path} is {kind}. Use a little-endian file of version 2 or 3.")
    tensor_count = cursor.count("Q", MAX_ENTRIES, "tensors")
    key_count = cursor.count("Q", MAX_ENTRIES, "keys")

    values: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.text()
        if key in values:
            raise damaged(path, f"the key {shown(key)} appears twice")
        values[key] = cursor.value()

    entries: Entries = {}
    for _ in range(tensor_count):
        name = cursor.text()
        if name in entries:
            raise damaged(path, f"the tensor {shown(name)} appears twice")
        rank = cursor.count("I", MAX_DIMENSIONS, "dimensions in one tensor")
        shape = tuple(cursor.count("Q", 1 << 40, "weights on one axis") for _ in range(rank))
        entries[name] = shape[::-1] or (1,), cursor.number("I"), cursor.number("Q")
    return values, entries


def _place_tensors(cursor: Cursor, values: dict[str, Any], entries: Entries) -> GgufHeader:
    path, size = cursor.path, len(cursor.data)
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(path, "its alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment

    tensors, unreadable = {}, {}
    for name, (shape, code, offset) in entries.items():
        quant_type = ENCODINGS.get(code)
        if quant_type is None:
            unreadable[name] = f"has type {_type_name(code)}, for which there is no kernel"
            continue
        if shape[-1] % quant_type.block_weights or offset % alignment:
            raise damaged(path, f"the tensor {shown(name)} is misaligned")
        extent = Extent(path, data_start + offset, quant_type.nbytes(math.prod(shape)))
        tensors[name] = Tensor(name, shape, quant_type, extent)
    extents = (tensor.data for tensor in tensors.values())
    check_ranges(path, size, ((data.offset, data.offset + data.nbytes) for data in extents))
    return GgufHeader(Metadata(values), tensors, unreadable)


def _type_name(code: int) -> str:
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return f"{names[code]} ({code})" if code in names else str(code)
