"""What opening a model's files yields, whichever container they use."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from headrace.checkpoint.adapter import Adapter
from headrace.checkpoint.modelfile import Modelfile
from headrace.checkpoint.tensor import Extent, Tensor


class Stamp(NamedTuple):
    identity: tuple[int, int]  # device and inode
    state: tuple[int, int]  # size and time of modification

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls((status.st_dev, status.st_ino), (status.st_size, status.st_mtime_ns))


def stamps_of(paths: Iterable[Path]) -> dict[Path, Stamp]:
    """Of those that exist."""
    stamps = {}
    for path in paths:
        with suppress(OSError):
            stamps[path] = Stamp.of(path.stat())
    return stamps


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's headers. Every tensor's range has been checked against its file's size.

    `unreadable` says why each remaining tensor cannot be used. That is an error only if the
    model needs the tensor.
    """

    name: str
    files: tuple[Path, ...]
    tensors: Mapping[str, Tensor] = field(repr=False)
    unreadable: Mapping[str, str] = field(repr=False)
    metadata: Mapping[str, Any] = field(repr=False)  # GGUF's keys; empty for safetensors
    config: Mapping[str, Any] = field(repr=False)  # config.json; empty for GGUF
    folder: Path | None  # of config.json and the tokenizer's files; None for GGUF
    stamps: Mapping[Path, Stamp] = field(repr=False)  # from before the headers were read
    adapter: Adapter | None = None  # its files come last in `files`
    integers: Mapping[str, Extent] = field(default_factory=dict, repr=False)  # the I64 tensors
    modelfile: Modelfile = field(default_factory=Modelfile, repr=False)

    @property
    def is_gguf(self) -> bool:
        return self.folder is None
