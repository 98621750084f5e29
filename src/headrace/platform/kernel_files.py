"""Reading /proc and /sys. A file that is missing reads as empty."""

import re
from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdigit() else None


def read_fields(path: Path) -> dict[str, int]:
    """A file of `name value` or `name: value kB` lines, with sizes in bytes."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", read_text(path), re.MULTILINE)
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in lines}
