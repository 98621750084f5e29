"""The parts of a message, in any protocol, as text and images for the prompt."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.errors import RequestError
from headrace.server.fields import Generation, Items
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.service import Service
from headrace.server.settings import MAX_IMAGES
from headrace.vision.images import Image

Part = dict[str, Any]
# Parts stay unvalidated, since nothing in an old turn may be a reason to refuse a request.
MessageContent = str | Items[Part | str]

IMAGE_NOTE = "[An image or a file was left out here: this model reads only text.]"
_IMAGE_TYPES = "image", "image_url", "input_image"
_MEDIA = re.compile("image|audio|video|media|file|document|screenshot|upload")


class Images:
    """Reads those of one request."""

    def __init__(self, body: Generation, service: Service) -> None:
        self._reader, self._caller = service.processor.images, body._caller
        self._count = 0

    def read(self, part: Part, newest: bool) -> Part | Image:
        """One that cannot be read is refused if its sender can take it out, and else noted."""
        if problem := self._reader.problem:
            if newest:
                raise unsupported(f"content of type {part['type']!r}", f"send text. {problem}")
            return {"text": IMAGE_NOTE}
        self._count += 1
        if self._count > MAX_IMAGES:
            raise ApiError(400, f"a conversation may have at most {MAX_IMAGES} images")
        try:
            match part:
                case {"source": {"type": "base64", "data": str(encoded)}}:
                    return self._reader.read_base64(encoded, self._caller)
                case {"image_url": {"url": url} | url} | {"source": {"url": url}}:
                    return self._reader.read(url, self._caller)
            return self._reader.read(None)
        except RequestError as error:
            if newest:
                raise
            return {"text": f"[An image was left out here. {error}]"}


def newest_question(roles: Sequence[str | None]) -> int | None:
    """The index of the only message whose sender can still take out what we cannot read.

    Clients resend all the others for ever, as agents do an image that follows a tool's result.
    """
    spoken = [
        index for index, role in enumerate(roles) if role not in ("system", "developer", None)
    ]
    last = [roles[index] for index in spoken[-2:]]
    return spoken[-1] if last[-1:] == ["user"] and last != ["tool", "user"] else None


def read_content(content: Any, images: Images, newest: bool = False) -> str | list[Part | Image]:
    """Text, unless a part is an image or refers to a deferred tool."""
    parts = [
        images.read(part, newest) if part.get("type") in _IMAGE_TYPES else part
        for part in _parts(content, newest)
    ]
    texts = [part["text"] for part in parts if isinstance(part, dict) and "text" in part]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def read_text(content: Any) -> str:
    parts = (part for part in _parts(content, False) if part.get("type") != "tool_reference")
    return "\n".join(part.get("text", IMAGE_NOTE) for part in parts)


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
        case {"type": kind} if kind in _IMAGE_TYPES:
            yield {key: content[key] for key in ("type", "source", "image_url") if key in content}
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
                raise unsupported(f"content of type {kind[:40]!r}", "send text or images")
            media = _MEDIA.search(kind)
            yield {"text": IMAGE_NOTE if media else json.dumps(content, ensure_ascii=False)}
