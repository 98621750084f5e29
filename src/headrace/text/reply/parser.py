"""Splitting a reply, token by token, into reasoning, content and tool calls."""

from collections.abc import Collection

from headrace.text.formats.reply import TextParser
from headrace.text.reply.parts import Part
from headrace.text.tokenizer.base import Tokenizer
from headrace.text.tokenizer.streaming import IncrementalDecoder


class ReplyParser:
    def __init__(
        self, tokenizer: Tokenizer | None, parser: TextParser, kept: Collection[int], starts: bool
    ) -> None:
        self._decoder = IncrementalDecoder(tokenizer, kept) if tokenizer else None
        self._parser = parser
        self._drop_space = starts and tokenizer is not None and tokenizer.adds_space

    @property
    def done(self) -> bool:
        return self._parser.done

    @property
    def thinking(self) -> bool:
        return self._parser.thinking

    @property
    def calls(self) -> int:
        return self._parser.calls

    @property
    def stop_string(self) -> str | None:
        return self._parser.stop_string

    def push(self, token: int) -> list[Part]:
        text = self._decoder.push(token) if self._decoder else ""
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        return self._parser.push(text)

    def finish(self, cut_short: bool = False) -> list[Part]:
        rest = self._parser.push(self._decoder.flush() if self._decoder else "")
        return rest + self._parser.finish(cut_short)
