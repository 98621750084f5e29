"""What opening a model's files yields, whichever container they use."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.adapter import Adapter
from headrace.checkpoint.modelfile import Modelfile
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.errors import InferenceError, ModelError


class Stamp(NamedTuple):
    identity: tuple[int, int]  # device and inode
    state: tuple[int, int]  # size and time of modification


def stamps_of(paths: Iterable[Path]) -> dict[Path, Stamp]:
    """Of those that exist."""
    stamps = {}
    for path in paths:
        with suppress(OSError):
            now = path.stat()
            stamps[path] = Stamp((now.st_dev, now.st_ino), (now.st_size, now.st_mtime_ns))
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

    def require_same_files(self) -> None:
        """For the end of loading: each reader has opened the file that the headers came from."""
        now = stamps_of(self.stamps)
        for path, then in self.stamps.items():
            if now.get(path) != then:
                raise ModelError(f"{path} changed while it was loading. Load the model again.")

    def require_unchanged(self) -> None:
        """For a loaded model, at one `stat` a file. Its readers hold their files open, so only
        writing in place can harm it: deleting a file, or renaming another over it, does not."""
        for path, then in self.stamps.items():
            try:
                now = os.stat(path)
            except OSError:
                continue
            written = (now.st_size, now.st_mtime_ns) != then.state
            if written and (now.st_dev, now.st_ino) == then.identity:
                raise InferenceError(
                    f"{path} was changed after it was loaded. Load the model again."
                )
