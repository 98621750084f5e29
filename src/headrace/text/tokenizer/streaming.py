"""Turning tokens into text as they arrive."""

import codecs
from collections.abc import Collection

from headrace.text.tokenizer.base import Tokenizer


class IncrementalDecoder:
    """Holds back the bytes of an unfinished character. Special tokens are dropped unless `kept`."""

    def __init__(
        self, tokenizer: Tokenizer, kept: Collection[int] = (), starts_text: bool = False
    ) -> None:
        """`starts_text` drops the space that SentencePiece puts before a text's first word."""
        self._tokenizer = tokenizer
        self._kept = kept
        self._drop_space = starts_text and tokenizer.adds_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        if token in self._tokenizer.special and token not in self._kept:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token))
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
