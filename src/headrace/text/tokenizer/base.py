"""Text to token ids and back, with a way to keep control-token spellings as plain text."""

import os.path
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

import tokenizers
from tokenizers import models, normalizers

from headrace.errors import PromptTooLongError, RequestError
from headrace.text.tokenizer.pieces import encode_in_pieces

# Control tokens are matched before normalisation. A guard character inside a spelling defeats the
# match, and the normaliser then deletes it. Both characters are Unicode non-characters; one that
# really occurs in the text travels as the pair.
_GUARD, _LITERAL = "\ufdd0", "\ufdd1"
_UNGUARD = f"{_GUARD}(?!{_LITERAL})|(?<={_GUARD}){_LITERAL}"

_MARKUP = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c", re.DOTALL)
# Gemma has tokens for these, which are text like any other.
_HTML = re.compile(
    r"</?([abisu]|h[1-6]|t[dhr]|thead|tbody|tfoot|table|caption|blockquote|strong|em|su[bp]|code"
    r"|html|body|img|span|ul|li|div|iframe|footer)>"
)
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NEVER = "(?!)"
# The library remembers 10,000 words, of up to 8 KB each, which no budget would count.
CACHED_WORDS = 2000


def byte_alphabet() -> list[str]:
    """The printable character that byte-level BPE writes for each byte."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `strings` at the earliest position."""
    return re.compile(_tree(sorted(set(strings))) or _NEVER)


def _tree(strings: list[str]) -> str:
    """Shared beginnings are matched once, since a vocabulary may have thousands of markers."""
    branches = []
    for _, group in groupby(filter(None, strings), lambda string: string[0]):
        stem = os.path.commonprefix(alike := list(group))  # noqa: RUF071 - not paths
        branches.append(re.escape(stem) + _tree([string[len(stem) :] for string in alike]))
    return f"(?:{'|'.join(branches)}){'' if strings[0] else '?'}" if branches else ""


class Tokenizer:
    """A byte-level or SentencePiece-style vocabulary. Safe to share between threads."""

    def __init__(self, backend: tokenizers.Tokenizer, bos: int | None = None) -> None:
        """`bos` starts raw prompts; leave it out for models that want none."""
        added = backend.get_added_tokens_decoder()
        self.bos = bos
        self.appended: int | None = None  # the token that ends an embedding model's input
        self.size: int = max(
            backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1
        )
        # Special tokens are left out of decoded text. Markup such as <think> is shown.
        self.special = frozenset(index for index, token in added.items() if token.special)
        self.controls: dict[str, int] = {
            token.content: index
            for index, token in added.items()
            if len(token.content) > 1 and (token.special or _is_markup(token.content))
        }
        self._added: dict[int, str] = {index: token.content for index, token in added.items()}
        self._names = any_of(self.controls)
        # Without its last character, in case a template supplies that: "<function=" + name + ">".
        self._stems = any_of(name[: max(2, len(name) - 1)] for name in self.controls)
        self._backend = backend
        if isinstance(backend.model, models.BPE):
            backend.model._resize_cache(CACHED_WORDS)
        self._match_controls_first(added.values())

        probe = backend.encode("a b", add_special_tokens=False).tokens
        self._byte_level = any("Ġ" in piece for piece in probe)
        self.adds_space = bool(probe) and probe[0].startswith("▁")
        self._to_latin1 = {ord(char): byte for byte, char in enumerate(byte_alphabet())}

    def _match_controls_first(self, added: Iterable[tokenizers.AddedToken]) -> None:
        backend = self._backend
        backend.no_truncation()
        backend.no_padding()
        unguard = normalizers.Replace(tokenizers.Regex(_UNGUARD), "")
        steps = [unguard] if backend.normalizer is None else [unguard, backend.normalizer]
        backend.normalizer = normalizers.Sequence(steps)
        backend.add_tokens(
            [
                tokenizers.AddedToken(token.content, special=token.special, normalized=False)
                for token in added
                if token.normalized and token.content in self.controls
            ]
        )

    def prepare(self) -> None:
        """Do now whatever would be put off until a long text, or many, need tokenizing."""

    def guard(self, text: str) -> str:
        """Prepare someone's text for `encode_guarded`, so that it yields no control token."""
        return self._stems.sub(lambda stem: stem[0][0] + _GUARD + stem[0][1:], _escape(text))

    def encode_guarded(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenize trusted text, such as a template's, that has guarded text inside."""
        ids: list[int] = []
        for run, last in self._runs(text):
            ids += run
            if limit is not None and len(ids) > limit:
                raise PromptTooLongError(str(len(ids)) if last else f"over {len(ids)}", limit)
        return ids

    def encode(self, text: str, add_special: bool = True, limit: int | None = None) -> list[int]:
        """Tokenize a raw prompt, in which control-token spellings are control tokens."""
        ids = self.encode_guarded(_escape(text), limit)
        return self._begun(ids) if add_special else ids

    def encode_start(self, text: str, count: int) -> list[int]:
        """The first `count` tokens of a raw prompt, without the cost of the rest."""
        ids: list[int] = []
        for run, _ in self._runs(_escape(text)):
            ids += run
            if len(ids) >= count:
                break
        return self._begun(ids)[:count]

    def token_bytes(self, token: int) -> bytes:
        """Empty for the unused rows that pad a model's vocabulary."""
        if token in self._added:
            return self._added[token].encode()
        piece = self._piece(token)
        if self._byte_level:
            return piece.translate(self._to_latin1).encode("latin-1", errors="replace")
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        """The text that `tokens` add to whatever precedes them."""
        if any(not 0 <= token < 2**32 for token in tokens):
            raise RequestError("token ids must be between 0 and the size of the vocabulary")
        shown = (token for token in tokens if keep_special or token not in self.special)
        return b"".join(map(self.token_bytes, shown)).decode(errors="replace")

    def controls_in(self, texts: Iterable[str]) -> set[int]:
        return {self.controls[name] for text in texts for name in self._names.findall(text)}

    def _begun(self, ids: list[int]) -> list[int]:
        if self.bos is not None and ids[:1] != [self.bos]:
            ids.insert(0, self.bos)
        return ids

    def _runs(self, text: str) -> Iterable[tuple[list[int], bool]]:
        return encode_in_pieces(self._encode, text, "\n" if self.adds_space else "")

    def _encode(self, text: str) -> list[int]:
        # Only the batch form releases the GIL, which the engine's thread needs meanwhile.
        (encoded,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoded.ids
        return ids

    def _piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""


def _is_markup(text: str) -> bool:
    return bool(_MARKUP.fullmatch(text)) and not _HTML.fullmatch(text)


def _escape(text: str) -> str:
    # JSON can carry half a surrogate pair, as when a client cuts an emoji in two.
    return _SURROGATE.sub("\ufffd", text).replace(_GUARD, _GUARD + _LITERAL)
