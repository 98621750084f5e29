"""Building a tokenizer from GGUF metadata."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import models, normalizers, pre_tokenizers

from headrace.errors import ModelError
from headrace.text.tokenizer.base import Tokenizer
from headrace.text.tokenizer.lazy import LazyTokenizer
from headrace.text.tokenizer.splitting import splitting_of

logger = logging.getLogger(__name__)

# Merges never join letters to the punctuation on both sides, so such a token was added by hand.
_MARKER = re.compile(r"<[^<>\s]*[A-Za-z][^<>\s]*>|\[/?[A-Z_]{3,}\]")


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


_ADDED = (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)


def tokenizer_from_gguf(metadata: Mapping[str, Any], template: str = "") -> Tokenizer:
    """The markers that `template` writes are control tokens, whatever type the file gives them."""
    model, tokens = metadata.get("tokenizer.ggml.model"), metadata["tokenizer.ggml.tokens"]
    if model not in ("gpt2", "llama", "gemma4"):
        raise ModelError(
            f"the tokenizer kind {model!r} is not supported; use a model with a byte-level BPE "
            "('gpt2'), SentencePiece ('llama') or 'gemma4' tokenizer"
        )
    kinds = _kinds(metadata, tokens, template)
    added = [
        tokenizers.AddedToken(
            tokens[index], special=bool(kinds[index] != _Kind.USER_DEFINED), normalized=False
        )
        for index in np.flatnonzero(np.isin(kinds, _ADDED)).tolist()
    ]

    def bos(default: bool) -> int | None:
        wanted = metadata.get("tokenizer.ggml.add_bos_token", default)
        return metadata.get("tokenizer.ggml.bos_token_id") if wanted else None

    backend = tokenizers.Tokenizer(models.BPE())
    if model == "llama":
        merges = partial(_by_score, np.asarray(metadata["tokenizer.ggml.scores"]), kinds)
    else:
        merges = partial(_listed, metadata["tokenizer.ggml.merges"])
    if model == "gpt2":
        family = splitting_of(
            metadata.get("tokenizer.ggml.pre"), metadata.get("general.architecture")
        )
        cuts = [pre_tokenizers.Split(tokenizers.Regex(one), "isolated") for one in family.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
        if family.composes:
            backend.normalizer = normalizers.NFC()
        return LazyTokenizer(
            backend, tokens, merges, added, bos(family.adds_bos), family.whole_words
        )
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    if metadata.get("tokenizer.ggml.add_space_prefix", model == "llama"):
        steps.append(normalizers.Prepend("▁"))
    backend.normalizer = normalizers.Sequence(steps)
    return LazyTokenizer(backend, tokens, merges, added, bos(True))


def _kinds(metadata: Mapping[str, Any], tokens: Sequence[str], template: str) -> NDArray[np.int64]:
    kinds = np.array(metadata.get("tokenizer.ggml.token_type", [_Kind.NORMAL] * len(tokens)), int)
    ends = {metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot")}
    written = set(_MARKER.findall(template))
    mistyped = {
        index: token
        for index, token in enumerate(tokens)
        if (token in written or (index in ends and _MARKER.fullmatch(token)))
        and kinds[index] not in _ADDED
    }
    for index, token in mistyped.items():
        special = index in ends or token[1] in "|\uff5c"
        kinds[index] = _Kind.CONTROL if special else _Kind.USER_DEFINED
    if mistyped:
        logger.warning(
            "The GGUF file types these as plain text, but they are control tokens here: %.200r",
            " ".join(mistyped.values()),
        )
    return kinds


def _listed(merges: Sequence[str], vocabulary: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    for merge in merges:
        if merge.replace(" ", "") in vocabulary:
            left, _, right = merge.partition(" ")
            if left in vocabulary and right in vocabulary:
                yield left, right


def _by_score(
    scores: NDArray[Any], kinds: NDArray[np.int64], vocabulary: Mapping[str, int]
) -> Iterator[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring piece: BPE, ranked by score."""
    pieces = {index: piece for piece, index in vocabulary.items()}
    ranked = np.argsort(-scores, kind="stable")
    for index in ranked[kinds[ranked] == _Kind.NORMAL].tolist():
        piece = pieces.get(index, "")
        for cut in range(len(piece) - 1, 0, -1):
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary:
                yield piece[:cut], piece[cut:]
