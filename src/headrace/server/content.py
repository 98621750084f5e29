"""The parts of a message, in any protocol, as text for the prompt."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.server.fields import Items
from headrace.server.http.errors import unsupported

Part = dict[str, Any]
# Parts stay unvalidated, since nothing in an old turn may be a reason to refuse a request.
MessageContent = str | Items[Part | str]

IMAGE_NOTE = "[An image or a file was left out here: this model reads only text.]"
_MEDIA = re.compile("image|audio|video|media|file|document|screenshot|upload")


def newest_question(roles: Sequence[str | None]) -> int | None:
    """The index of the only message whose sender can still take out what we cannot read.

    Clients resend all the others for ever, as agents do an image that follows a tool's result.
    """
    spoken = [
        index for index, role in enumerate(roles) if role not in ("system", "developer", None)
    ]
    last = [roles[index] for index in spoken[-2:]]
    return spoken[-1] if last[-1:] == ["user"] and last != ["tool", "user"] else None


def read_content(content: Any, newest: bool = False) -> str | list[Part]:
    """Text, unless a part refers to a deferred tool."""
    parts = list(_parts(content, newest))
    return "\n".join(part["text"] for part in parts) if all("text" in p for p in parts) else parts


def read_text(content: Any) -> str:
    return "\n".join(part["text"] for part in _parts(content, False) if "text" in part)


def tool_reference(name: str) -> Part:
    return {"type": "tool_reference", "tool_name": name}


def _parts(content: Any, newest: bool) -> Iterator[Part]:
    match content:
        case None:
            pass
        case list():
            for part in content:
                yield from _parts(part, newest)
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            yield {"text": text}
        case {"type": "tool_reference", "tool_name": str(name)}:
            yield tool_reference(name)
        case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
            yield tool_reference(name)
        case (
            {"type": "document", "source": {"type": "text", "data": inner}}
            | {"type": "document", "source": {"type": "content", "content": inner}}
            | {"type": "search_result" | "compaction", "content": inner}
        ):
            headings = (content.get(key) for key in ("title", "source", "context"))
            yield from ({"text": heading} for heading in headings if isinstance(heading, str))
            yield from _parts(inner, newest)
        case _:
            kind = str(content.get("type", "")) if isinstance(content, dict) else ""
            if newest:
                raise unsupported(f"content of type {kind[:40]!r}", "this server reads only text")
            media = _MEDIA.search(kind)
            yield {"text": IMAGE_NOTE if media else json.dumps(content, ensure_ascii=False)}
