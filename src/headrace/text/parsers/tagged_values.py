"""Arguments that stand between tags: strings raw, and anything else as JSON."""

import json
from collections.abc import Mapping

from headrace.text.parsers.scanner import Markers, Reading, Scanner


def read_tagged_value(
    scanner: Scanner, closer: str, followers: tuple[str, ...], unclosed: str | None = None
) -> Reading[str | None]:
    """A value may hold its own closing tag, which counts only where one of `followers` is next.

    `unclosed` is the end of the call, for a model that forgets the tag. It is left unread.
    """
    pieces: list[str] = []
    ends = Markers(closer, *filter(None, [unclosed]))
    while (ending := (yield from scanner.until(ends, pieces.append))) is not None:
        if ending != closer:
            scanner.put_back(ending)
            return "".join(pieces)
        space = yield from scanner.span()
        if (yield from scanner.sees(*followers)):
            return "".join(pieces)
        pieces += (closer, space)
    return None


def json_object(values: Mapping[str, str]) -> str:
    """From values that are JSON already."""
    pairs = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in values.items())
    return f"{{{', '.join(pairs)}}}"
