"""Putting off the whole merge table, which for Qwen takes seconds and 200 MB to build."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from threading import RLock

import tokenizers
from tokenizers import models

from headrace.text.tokenizer.base import CACHED_WORDS, Tokenizer, any_of, byte_alphabet
from headrace.text.tokenizer.pieces import PIECE

_PARTIAL_TABLES = 8
_START = 6  # characters of a token that are looked for in the text
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]

# The merges, best first, that make and use only the tokens of a vocabulary.
Merges = Callable[[Mapping[str, int]], Iterable[tuple[str, str]]]


class LazyTokenizer(Tokenizer):
    """A merge can apply only if its result occurs in the text. So the first few short texts each
    get a table of just those merges, which gives the same tokens.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        tokens: Sequence[str],
        merges: Merges,
        added: list[tokenizers.AddedToken],
        bos: int | None,
        whole_words: bool = False,
    ) -> None:
        """`backend` has no model yet. Without a pre-tokenizer, it falls back on byte tokens."""
        self._tokens, self._whole_words = tokens, whole_words
        self._merges: Merges | None = merges
        self._in_bytes = backend.pre_tokenizer is not None
        alphabet = byte_alphabet() if self._in_bytes else [*_BYTE_TOKENS, "▁"]
        self._always = {*alphabet, *(token.content for token in added)}
        self._added_pattern = any_of(token.content for token in added)
        self._partial_tables_left = _PARTIAL_TABLES
        self._changing = RLock()
        least = {token: index for index, token in enumerate(tokens) if token in self._always}
        backend.model = models.BPE(least, [], byte_fallback=not self._in_bytes)
        backend.add_tokens(added)
        super().__init__(backend, bos)
        self.size = len(tokens)

    def prepare(self) -> None:
        with self._changing:
            if self._merges:
                self._use({token: index for index, token in enumerate(self._tokens)}, self._merges)
                self._merges = None

    def encode_guarded(self, text: str, limit: int | None = None) -> list[int]:
        with self._changing:
            if self._merges and self._partial_tables_left and len(text) <= PIECE:
                self._partial_tables_left -= 1
                self._use(self._vocabulary_for(text), self._merges)
                return super().encode_guarded(text, limit)
            self.prepare()
        return super().encode_guarded(text, limit)

    def _vocabulary_for(self, text: str) -> dict[str, int]:
        normalize = self._backend.normalizer.normalize_str
        spelt = " ".join(map(normalize, self._added_pattern.split(text)))
        if self._in_bytes:
            alphabet = byte_alphabet()
            spelt = "".join(alphabet[byte] for byte in spelt.encode())
        starts = {spelt[at : at + n] for at in range(len(spelt)) for n in range(1, _START + 1)}
        return {
            token: index
            for index, token in enumerate(self._tokens)
            if token[:_START] in starts or token in self._always
        }

    def _use(self, vocabulary: dict[str, int], merges: Merges) -> None:
        self._backend.model = models.BPE(
            vocabulary,
            list(merges(vocabulary)),
            cache_capacity=CACHED_WORDS,
            ignore_merges=self._whole_words,
            byte_fallback=not self._in_bytes,
        )

    def _piece(self, token: int) -> str:
        return self._tokens[token] if token < len(self._tokens) else ""
