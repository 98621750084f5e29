"""Building a tokenizer from GGUF metadata."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from threading import RLock
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from headrace.errors import ModelError
from headrace.text.tokenizer.base import CACHED_WORDS, Tokenizer, any_of, byte_alphabet

_PARTIAL_TABLES = 8
_SHORT_TEXT = 16_000  # characters
_START = 6  # characters of a token that are looked for in the text


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


@dataclass(frozen=True)
class _Family:
    """How a byte-level family cuts text into words before merging."""

    pattern: str | None = None  # None is GPT-2's, which the byte-level step has built in
    single_digits: bool = False
    composes: bool = False  # Unicode NFC
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # for files that do not say


def _pattern(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_QWEN2 = _Family(_pattern(r"\p{L}", r"\p{N}"), composes=True)
_GPT4 = _Family(_pattern(r"\p{L}", r"\p{N}{1,3}"))
_LLAMA3 = _Family(_GPT4.pattern, whole_words=True, adds_bos=True)
_STARCODER = _Family(single_digits=True)

# Keyed by the names that llama.cpp's converter writes to tokenizer.ggml.pre.
_FAMILIES = {
    "qwen35": _Family(_pattern(r"\p{L}\p{M}", r"\p{N}"), composes=True),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "dbrx": _GPT4,
    "smaug-bpe": _GPT4,
    "refact": _STARCODER,
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "gpt-2": _Family(),
}


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    kind = metadata.get("tokenizer.ggml.model")
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = np.asarray(metadata.get("tokenizer.ggml.token_type", [_Kind.NORMAL] * len(tokens)))
    indices = np.flatnonzero(np.isin(kinds, (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)))
    added = [
        tokenizers.AddedToken(
            tokens[index], special=bool(kinds[index] != _Kind.USER_DEFINED), normalized=False
        )
        for index in indices.tolist()
    ]

    def bos(default: bool) -> int | None:
        wanted = metadata.get("tokenizer.ggml.add_bos_token", default)
        return metadata.get("tokenizer.ggml.bos_token_id") if wanted else None

    if kind == "gpt2":
        family = _family(metadata.get("tokenizer.ggml.pre"), metadata.get("general.architecture"))
        merges = metadata["tokenizer.ggml.merges"]
        return _ByteLevelTokenizer(tokens, merges, added, family, bos(family.adds_bos))
    if kind == "llama":
        backend = _sentencepiece(tokens, kinds, metadata)
        backend.add_tokens(added)
        return Tokenizer(backend, bos(True))
    raise ModelError(
        f"the tokenizer kind {kind!r} is not supported; use a model with a byte-level BPE "
        "('gpt2') or SentencePiece ('llama') tokenizer"
    )


def _family(name: Any, architecture: Any) -> _Family:
    # The converter files Granite 3.1 under StarCoder's family, but its own tokenizer.json has no
    # rule for digits.
    if name == "refact" and architecture in ("granite", "granitemoe"):
        return _FAMILIES["gpt-2"]
    if name not in _FAMILIES:
        raise ModelError(
            f"the pre-tokenizer {name!r} is not supported (known: {', '.join(_FAMILIES)}); "
            "use the model's safetensors folder, which brings its own tokenizer.json"
        )
    return _FAMILIES[name]


class _ByteLevelTokenizer(Tokenizer):
    """Puts off building the whole merge table, which for Qwen takes seconds and 200 MB.

    A merge can apply only if its result occurs in the text. So the first few short texts each get
    a table of just those merges, which gives the same tokens.
    """

    def __init__(
        self,
        tokens: Sequence[str],
        merges: Sequence[str],
        added: list[tokenizers.AddedToken],
        family: _Family,
        bos: int | None,
    ) -> None:
        self._tokens, self._merges, self._family = tokens, merges, family
        self._always = {*byte_alphabet(), *(token.content for token in added)}
        self._added_pattern = any_of(token.content for token in added)
        self._partial_tables_left = _PARTIAL_TABLES
        self._whole = False
        self._changing = RLock()
        backend = _word_cutter(family)
        least = {token: index for index, token in enumerate(tokens) if token in self._always}
        backend.model = models.BPE(least, [])
        backend.add_tokens(added)
        super().__init__(backend, bos)
        self.size = len(tokens)

    def prepare(self) -> None:
        with self._changing:
            if not self._whole:
                vocabulary = {token: index for index, token in enumerate(self._tokens)}
                self._use(vocabulary, self._merges)
                self._whole, self._merges = True, ()

    def encode_guarded(self, text: str, limit: int | None = None) -> list[int]:
        with self._changing:
            if not self._whole and self._partial_tables_left and len(text) <= _SHORT_TEXT:
                self._partial_tables_left -= 1
                self._use_table_for(text)
                return super().encode_guarded(text, limit)
            self.prepare()
        return super().encode_guarded(text, limit)

    def _use_table_for(self, text: str) -> None:
        alphabet, normalize = byte_alphabet(), self._backend.normalizer.normalize_str
        normal = " ".join(map(normalize, self._added_pattern.split(text)))
        spelt = "".join(alphabet[byte] for byte in normal.encode())
        starts = {spelt[at : at + n] for at in range(len(spelt)) for n in range(1, _START + 1)}
        vocabulary = {
            token: index
            for index, token in enumerate(self._tokens)
            if token[:_START] in starts or token in self._always
        }
        merges = (merge for merge in self._merges if merge.replace(" ", "") in vocabulary)
        self._use(vocabulary, merges)

    def _use(self, vocabulary: dict[str, int], merges: Iterable[str]) -> None:
        pairs = [
            (left, right)
            for left, _, right in (merge.partition(" ") for merge in merges)
            if left in vocabulary and right in vocabulary and left + right in vocabulary
        ]
        self._backend.model = models.BPE(
            vocabulary, pairs, cache_capacity=CACHED_WORDS, ignore_merges=self._family.whole_words
        )

    def _piece(self, token: int) -> str:
        return self._tokens[token] if token < len(self._tokens) else ""


def _word_cutter(family: _Family) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    steps: list[pre_tokenizers.PreTokenizer] = []
    if family.single_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if family.pattern:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(family.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not family.pattern))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if family.composes:
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(
    tokens: Sequence[str], kinds: Sequence[int] | np.ndarray, metadata: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the best-scoring piece: BPE, ranked by score."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    scores = np.asarray(metadata["tokenizer.ggml.scores"])
    ranked = (tokens[i] for i in np.argsort(-scores, kind="stable") if kinds[i] == _Kind.NORMAL)
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        steps.append(normalizers.Prepend("▁"))
    backend.normalizer = normalizers.Sequence(steps)
    return backend
