"""Writing a model as a safetensors folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.files import divided, fill, unfinished
from benchmarks.synthetic.tensors import Tensor
from benchmarks.synthetic.vocabulary import tokenizer_files


@dataclass(frozen=True)
class Entry(Tensor):
    """`type` gives only the size of an element."""

    dtype: str = field(kw_only=True)


@dataclass(frozen=True)
class Safetensors:
    config: dict[str, Any]
    vocabulary: int
    tensors: Sequence[Entry]

    def write(self, folder: Path, shards: int) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        files = {}
        for number, entries in enumerate(divided(self.tensors, shards)):
            path = folder / f"model-{number + 1:05}-of-{shards:05}.safetensors"
            # Widest elements first, as the safetensors package lays them out.
            files[path] = sorted(entries, key=lambda e: (e.type != Type.F32, e.type == Type.I8))
            unfinished(path).write_bytes(header(files[path]))
        fill(files, alignment=1)
        homes = {entry.name: path.name for path, entries in files.items() for entry in entries}
        for name, content in {
            **tokenizer_files(self.vocabulary),
            "model.safetensors.index.json": {"weight_map": homes},
            "config.json": self.config,
        }.items():
            (folder / name).write_text(json.dumps(content))
        return folder


def header(entries: Sequence[Entry]) -> bytes:
    fields, end = {}, 0
    for entry in entries:
        offsets = [end, end := end + entry.nbytes]
        fields[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
