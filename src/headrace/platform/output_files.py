"""Files that a command writes. None replaces another; a pipe or a terminal has nothing to lose."""

import os
from pathlib import Path
from typing import TextIO

from headrace.errors import RequestError


def require_new(path: Path, option: str) -> None:
    if os.path.lexists(path) and not _is_stream(path):
        raise RequestError(f"{path} exists already. Give {option} a new file, or delete that one.")


def create_text(path: Path, option: str) -> TextIO:
    require_new(path, option)
    try:
        return path.open("w" if _is_stream(path) else "x", encoding="utf-8")
    except OSError as fault:
        raise RequestError(
            f"Cannot write {path}: {fault.strerror}. Give {option} another file."
        ) from fault


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()
