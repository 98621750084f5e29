"""Holding a loaded model's files open, and noticing when one is written to."""

import os
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

from headrace.checkpoint.container import Checkpoint, Stamp
from headrace.errors import ModelError


class OpenFiles:
    """Made once every other reader has opened its files, which are then known to be those that
    the headers came from. Deleting, renaming or replacing one does no harm after that."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stamps = checkpoint.stamps
        self._change: str | None = None
        with ExitStack() as opened:
            try:
                self._files = {
                    path: opened.enter_context(FileIO(path)) for path in checkpoint.files
                }
            except OSError as error:
                raise ModelError(f"Cannot read {error.filename}: {error.strerror}.") from error
            for path, file in self._files.items():
                if Stamp.of(os.fstat(file.fileno())) != self._stamps.get(path):
                    raise ModelError(f"{path} changed while it was loading. Load the model again.")
            self._owned = opened.pop_all()

    def descriptor(self, path: Path) -> int:
        return self._files[path].fileno()

    def find_change(self) -> str | None:
        """Says which file has been written to. That is final, since caches may hold what was
        computed from it."""
        for path, file in self._files.items():
            try:
                now = os.fstat(file.fileno())
            except (OSError, ValueError):  # gone from a network file system, or closed
                continue
            if (now.st_size, now.st_mtime_ns) != self._stamps[path].state:
                self._change = f"{path} was changed after it was loaded. Load the model again."
        return self._change

    def close(self) -> None:
        self._owned.close()
