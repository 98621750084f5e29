"""Carrying images through a chat template, as Qwen's placeholder tokens."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from headrace.errors import PromptTooLongError, RequestError
from headrace.text.templates.conversation import Message, map_strings
from headrace.vision.images import Image, PlacedImage

IMAGE_CONTROLS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


class ImageMarks:
    """In one prompt, each image travels as a word that nobody can guess. It is spelt in control
    tokens only after the messages' own text has been guarded against them."""

    def __init__(self) -> None:
        self._images: list[Image] = []
        self._secret = secrets.token_hex(16)

    def marked(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """An image joins the texts around it, with no line between."""
        content = message.get("content") if isinstance(message, Mapping) else None
        if not (isinstance(content, list) and any(isinstance(part, Image) for part in content)):
            return message
        parts: list[Any] = []
        after_image = False
        for part in content:
            if is_image := isinstance(part, Image):
                self._images.append(part)
                part = {"text": f"{self._secret}-{len(self._images) - 1}-"}
            if (is_image or after_image) and parts and _is_text(parts[-1]) and _is_text(part):
                part = {"text": parts.pop()["text"] + part["text"]}
            parts.append(part)
            after_image = is_image
        return {**message, "content": parts}

    def spelt(self, text: str) -> str:
        return self._mark.sub("".join(IMAGE_CONTROLS), text) if self._images else text

    def spelt_in(self, conversation: list[Message]) -> list[Message]:
        return list(map_strings(self.spelt, conversation)) if self._images else conversation

    def widen(
        self,
        text: str,
        token_ids: list[int],
        snapshots: Sequence[int],
        controls: Mapping[str, int],
        limit: int | None,
    ) -> tuple[list[int], tuple[int, ...], tuple[PlacedImage, ...]]:
        """Give each image that `text` marks all of its tokens, in place of one."""
        if not self._images:
            return token_ids, tuple(snapshots), ()
        images = [self._images[int(number)] for number in self._mark.findall(text)]
        pad = controls.get(IMAGE_CONTROLS[1])
        places = [place for place, token in enumerate(token_ids) if token == pad]
        if len(places) != len(images):
            raise RequestError("the model's chat template or tokenizer has no place for images")
        added = [*accumulate((image.tokens - 1 for image in images), initial=0)]
        if limit is not None and len(token_ids) + added[-1] > limit:
            raise PromptTooLongError(str(len(token_ids) + added[-1]), limit)
        widened: list[int] = []
        placed, done = [], 0
        for place, image in zip(places, images, strict=True):
            widened += token_ids[done:place]
            placed.append(PlacedImage(len(widened), image))
            widened += [token_ids[place]] * image.tokens
            done = place + 1
        moved = tuple(end + added[bisect_left(places, end)] for end in snapshots)
        return widened + token_ids[done:], moved, tuple(placed)

    @property
    def _mark(self) -> re.Pattern[str]:
        return re.compile(f"{self._secret}-([0-9]+)-")


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
