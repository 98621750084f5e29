"""Tables for a terminal or a pipe. A name is never wrapped or cut, so that it can be copied."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first and last columns are text, and those between are figures."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join([first.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), last]).rstrip()
        for first, *figures, last in cells
    )
    return "\n".join(lines)


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{int(100 * share)}%"
