"""The images in a conversation: where they may come from, and whether the model can see them."""

import binascii
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from headrace.errors import RequestError
from headrace.frontend.history import Messages
from headrace.models import Model
from headrace.planner import Plan
from headrace.planner.engine_args import IMAGE_TOKENS
from headrace.sizes import MIB
from headrace.text import TextKit
from headrace.text.templates.images import IMAGE_CONTROLS
from headrace.vision.decoding import ImageDecoder
from headrace.vision.images import Image

_MOST_FILE_BYTES = 32 * MIB


class ImageReader:
    """Without a `decoder`, it refuses every image and gives `problem` as the reason."""

    def __init__(
        self,
        decoder: ImageDecoder | None = None,
        problem: str = "This model reads only text.",
        *,
        opens_files: bool = False,
    ) -> None:
        self._decoder = decoder
        self._opens_files = opens_files
        self.problem = None if decoder else problem

    @classmethod
    def of(
        cls, model: Model, plan: Plan | None, text: TextKit, *, opens_files: bool = False
    ) -> Self:
        if not model.tower:
            return cls(problem=model.tower_problem)
        if not (plan and plan.image_tokens):
            return cls(problem=f"They have no memory; start with --image-tokens {IMAGE_TOKENS}.")
        if not (text.has_tokenizer and text.tokenizer.controls.keys() >= {*IMAGE_CONTROLS}):
            return cls(problem=f"The model's tokenizer lacks {', '.join(IMAGE_CONTROLS)}.")
        decoder = ImageDecoder(model.tower.token_pixels, plan.image_tokens)
        return cls(decoder, opens_files=opens_files)

    def read(self, source: object, caller: str = "") -> Image:
        """From a `data:` URL, a file's bytes, or if it `opens_files` a path."""
        if not self._decoder:
            raise RequestError(f"Images are refused. {self.problem}")
        match source:
            case bytes():
                return self._decoder.read(source, caller)
            case str() if source[:5].lower() == "data:":
                return self.read_base64(source[source.find(",") + 1 :], caller)
            case str() | os.PathLike() if self._opens_files and "://" not in str(source):
                return self._decoder.read(_read_file(Path(os.path.expanduser(source))), caller)
        ways = "a data: URL, a local path or bytes" if self._opens_files else "a data: URL"
        raise RequestError(f"Give an image as {ways}; nothing is fetched.")

    def read_base64(self, text: str, caller: str = "") -> Image:
        try:
            data = binascii.a2b_base64(text if text.endswith("=") else text + "==")
        except ValueError:
            raise RequestError("The image cannot be read: it is not valid base64.") from None
        return self.read(data, caller)

    def read_all(self, messages: Messages) -> Messages:
        """With an `Image` in place of each part that names one."""
        return [
            {**message, "content": [*map(self._part, message["content"])]}
            if isinstance(message, Mapping) and isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    def _part(self, part: Any) -> Any:
        match part:  # OpenAI's form, and transformers'
            case {"type": "image_url", "image_url": {"url": source} | source}:
                return self.read(source)
            case {"type": "image"}:
                return self.read(part.get("image") or part.get("path") or part.get("url"))
        return part


def as_part(image: Image) -> dict[str, str]:
    """In JSON, as `read_all` takes it."""
    encoded = binascii.b2a_base64(image.data, newline=False).decode()
    return {"type": "image", "image": f"data:;base64,{encoded}"}


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise RequestError(f"Cannot read the image {str(path)[:200]!r}: {cause}.") from None
    if len(data) > _MOST_FILE_BYTES:
        raise RequestError(f"{path} is larger than {_MOST_FILE_BYTES // MIB} MiB; scale it down.")
    return data
