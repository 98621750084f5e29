"""How each family of byte-level vocabularies cuts text into words before merging.

The names are those that llama.cpp's converter writes to `tokenizer.ggml.pre`, and the patterns are
those of the models' own tokenizers.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

from headrace.errors import ModelError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts what the one before it left
    composes: bool = False  # Unicode NFC
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # for files that do not say


_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HAN_AND_KANA = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"
_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_CASED_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c6}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2f}"
    r"\x{a790}-\x{ab6f}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)


def _words(letters: str, digits: str) -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}"


def _cased_words(suffix: str, without: str = "") -> str:
    """A capital letter starts a new word."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


_SUFFIXED = _cased_words(f"{_SUFFIX}?")
_NOT_HAN = _cased_words(f"{_SUFFIX}?", r"&&[^\p{Han}]")
_OTHERS = r" ?[^\s\p{L}\p{N}]+"
_GPT4 = Splitting((_words(r"\p{L}", _THREE_DIGITS),))

_FAMILIES = {
    ("gpt-2", "phi-2", "mpt", "olmo"): Splitting((_GPT2,)),
    ("refact", "smollm", "starcoder", "command-r"): Splitting((_DIGIT, _GPT2)),
    ("default",): Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("falcon",): Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    ("qwen2", "deepseek-r1-qwen", "megrez"): Splitting((_words(r"\p{L}", _DIGIT),), composes=True),
    ("qwen35",): Splitting((_words(r"\p{L}\p{M}", _DIGIT),), composes=True),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): _GPT4,
    ("glm4", "glm5"): replace(_GPT4, whole_words=True),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): replace(_GPT4, whole_words=True, adds_bos=True),
    ("gpt-4o", "llama4"): Splitting(
        (rf"{_SUFFIXED}|{_THREE_DIGITS}|{_OTHERS}[\r\n/]*|{_SPACES}",), whole_words=True
    ),
    ("tekken", "pixtral"): Splitting(
        (rf"{_cased_words('')}|{_DIGIT}|{_OTHERS}[\r\n/]*|{_SPACES}",),
        whole_words=True,
        adds_bos=True,
    ),
    ("kimi-k2",): Splitting(
        (rf"\p{{Han}}+|{_NOT_HAN}|{_THREE_DIGITS}|{_OTHERS}[\r\n]*|{_SPACES}",), whole_words=True
    ),
    ("flint",): Splitting((_THREE_DIGITS, _HAN_AND_KANA, f"{_SUFFIXED}|{_SYMBOLS}|{_SPACES}")),
    ("deepseek-v3",): Splitting(
        (
            _THREE_DIGITS,
            _HAN_AND_KANA,
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"
            f"{_SYMBOLS}|{_SPACES}",
        )
    ),
    ("deepseek-coder",): Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    ("deepseek-llm",): Splitting(
        (
            r"[\r\n]",
            rf"\s?{_CASED_LETTERS}+",
            r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
            r"\s+$",
            _ASIAN,
            r"\p{N}+",
        )
    ),
}
_BY_NAME = {name: splitting for names, splitting in _FAMILIES.items() for name in names}


def splitting_of(name: Any, architecture: Any) -> Splitting:
    # The converter files Granite 3.1 under StarCoder's family, but its own tokenizer.json has no
    # rule for digits.
    if name == "refact" and architecture in ("granite", "granitemoe"):
        name = "gpt-2"
    if name in (None, "", "default"):
        name = "default"
        logger.warning(
            "The GGUF file names no pre-tokenizer, so text is split as llama.cpp does by default. "
            "A newer conversion of the model may answer better."
        )
    if str(name) not in _BY_NAME:
        raise ModelError(
            f"the pre-tokenizer {name!r} is not supported (known: {', '.join(_BY_NAME)}); "
            "use the model's safetensors folder, which brings its own tokenizer.json"
        )
    return _BY_NAME[name]
