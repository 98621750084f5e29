"""Writing a model's tensors into its files, on every core."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from benchmarks.synthetic.tensors import Tensor, rng_for
from benchmarks.synthetic.vocabulary import add_tokenizer

VALUE_TYPES = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


@dataclass(frozen=True)
class Gguf:
    """`keys` lack the architecture's prefix. An array among them is stored in 64 bits."""

    name: str
    architecture: str
    keys: Mapping[str, Any]
    vocabulary: int
    tensors: Sequence[Tensor]

    def write(self, path: Path, shards: int) -> Path:
        """Of several shards, the first holds the metadata and no tensors. Returns the first."""
        paths = shard_paths(path, shards)
        held = [[], *divided(self.tensors, shards - 1)] if shards > 1 else [self.tensors]
        for number, tensors in enumerate(held):
            writer = gguf.GGUFWriter(unfinished(paths[number]), self.architecture)
            if number == 0:
                self._describe(writer)
            if shards > 1:
                writer.add_uint16("split.no", number)
                writer.add_uint16("split.count", shards)
                writer.add_int32("split.tensors.count", len(self.tensors))
            for one in tensors:
                writer.add_tensor_info(one.name, one.shape, np.dtype("f4"), one.nbytes, one.type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            writer.close()
        fill(dict(zip(paths, held, strict=True)), alignment=32)
        return paths[0]

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_name(f"synthetic {self.name} shapes")
        for name, value in self.keys.items():
            key = f"{self.architecture}.{name}"
            if isinstance(value, np.ndarray):
                writer.add_key_value(key, value.tolist(), GGUFValueType.ARRAY, GGUFValueType.UINT64)
            elif isinstance(value, list):
                writer.add_array(key, value)
            else:
                writer.add_key_value(key, value, VALUE_TYPES[type(value)])
        add_tokenizer(writer, self.vocabulary)


def shard_paths(path: Path, count: int) -> list[Path]:
    if count == 1:
        return [path]
    return [path.with_name(f"{path.stem}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]


def divided(tensors: Sequence[Tensor], count: int) -> list[Sequence[Tensor]]:
    each = -(-len(tensors) // count)
    return [tensors[number * each : (number + 1) * each] for number in range(count)]


def unfinished(path: Path) -> Path:
    """A file that was cut short would still load, so it takes its name only when it is whole."""
    return path.with_name(f"{path.name}.part")


def fill(files: Mapping[Path, Sequence[Tensor]], alignment: int) -> None:
    """Append each file's tensors to the header in its `unfinished` file."""
    try:
        _append(files, alignment)
        for path in reversed(files):
            unfinished(path).replace(path)
    finally:  # a full disk or Ctrl-C would leave many gigabytes behind
        for path in files:
            unfinished(path).unlink(missing_ok=True)


def _append(files: Mapping[Path, Sequence[Tensor]], alignment: int) -> None:
    by_file = []
    for path, tensors in files.items():
        sizes = [unfinished(path).stat().st_size, *(tensor.nbytes for tensor in tensors)]
        offsets = np.cumsum([-(-size // alignment) * alignment for size in sizes]).tolist()
        os.truncate(unfinished(path), offsets[-1])
        placed = zip(tensors, offsets[:-1], strict=True)
        by_file.append([(path, t, at, n) for t, at in placed if t.make for n in range(t.pieces)])
    # Writes to one file wait for each other, so the files take turns.
    turns = filter(None, chain.from_iterable(zip_longest(*by_file)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda turn: _write_piece(*turn), turns))


def _write_piece(path: Path, tensor: Tensor, offset: int, piece: int) -> None:
    data = tensor.make(rng_for(f"{tensor.name}{piece or ''}"))
    assert data.nbytes * tensor.pieces == tensor.nbytes, tensor.name
    with unfinished(path).open("r+b") as file:
        file.seek(offset + piece * data.nbytes)
        file.write(data.data)
