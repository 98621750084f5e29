"""Opening files that may be damaged, and saying what is wrong with them in one line."""

import os
import reprlib
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

from headrace.errors import ModelError

LFS_POINTER = b"version https://git-lfs"
DOWNLOAD_AGAIN = "Delete it and download it again."


class Truncated(ModelError):
    """A file ends before what its header describes."""


def shown(value: object) -> str:
    """A value from a file, short enough and safe to put in a one-line message."""
    brief = reprlib.Repr()
    brief.maxstring = 120
    return brief.repr(value)


def damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path} is damaged: {fault}. {_remedy(path)}")


def truncated(path: Path, size: int, needed: int) -> ModelError:
    return Truncated(
        f"{path} is truncated: it has {size:,} bytes and needs at least {needed:,}. {_remedy(path)}"
    )


def _remedy(path: Path) -> str:
    # The hub's cache would only restore a deleted link to the same damaged file.
    if os.path.islink(path):
        return f"Delete {os.path.realpath(path)} and download it again."
    return DOWNLOAD_AGAIN


@contextmanager
def open_weights(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """Yield the file and its size, unless it is a placeholder for the real thing."""
    try:
        # Opening a named pipe would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ModelError(f"{path} is not a regular file. Give the path of a model's file.")
        with path.open("rb") as file:
            start = file.read(64)
            if start.startswith(LFS_POINTER):
                raise ModelError(
                    f"{path} is a Git LFS pointer, not the weights. "
                    "Run `git lfs pull` in its folder, or give the model's hub id instead."
                )
            if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
                raise ModelError(
                    f"{path} is a web page, not the weights. "
                    "Download it from its /resolve/ link, or give the model's hub id instead."
                )
            file.seek(0)
            yield file, os.fstat(file.fileno()).st_size
    except OSError as error:
        raise ModelError(
            f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions."
        ) from error


def check_ranges(path: Path, size: int, ranges: Iterable[tuple[int, int]], base: int = 0) -> None:
    """The ranges must lie inside the file, and apart, so that a small file is a small model.

    Each is a start and an end, counted from `base`.
    """
    reached = 0
    for start, end in sorted(ranges, key=itemgetter(0)):
        if start < reached and start < end:
            raise damaged(path, f"two tensors overlap at byte {base + start:,}")
        if end > reached:
            reached = end
    if base + reached > size:
        raise truncated(path, size, base + reached)
