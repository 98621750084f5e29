"""How a model's own files say that it should be sampled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headrace.errors import ModelError

GGUF, MODELFILE = "the GGUF file", "the Modelfile"

# Our name (and generation_config.json's): GGUF's name, and the values that make sense.
_SAMPLING = {
    "temperature": ("temp", 0, 100),
    "top_k": ("top_k", 0, 2**31),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("penalty_repeat", 0, 100),
    "typical_p": ("typical_p", 0, 1),
    "xtc_probability": ("xtc_probability", 0, 1),
    "xtc_threshold": ("xtc_threshold", 0, 1),
    "repeat_last_n": ("penalty_last_n", 0, 2**31),
    "presence_penalty": ("penalty_present", -2, 2),
    "frequency_penalty": ("penalty_freq", -2, 2),
}
# What else would change the output, with the value at which it does not.
_UNSUPPORTED = {
    "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 0, "penalty_alpha": 0,
    "num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0,
    "guidance_scale": 1, "begin_suppress_tokens": 0, "sequence_bias": 0,
    "exponential_decay_length_penalty": 0, "forced_bos_token_id": 0, "forced_eos_token_id": 0,
    "general.sampling.mirostat": 0, "mirostat": 0,
}  # fmt: skip


@dataclass(frozen=True)
class GenerationConfig:
    sampling: Mapping[str, float] = field(default_factory=dict)  # by SamplingParams' names
    max_tokens: int | None = None
    min_tokens: int = 0
    bad_words: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()  # keys that are set, and that we do not implement

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> "GenerationConfig":
        return cls(
            _sampling(metadata, lambda name: f"general.sampling.{_SAMPLING[name][0]}", GGUF),
            suppress_tokens=frozenset(token_ids(metadata, "tokenizer.ggml.suppress_tokens", GGUF)),
            unsupported=_unsupported(metadata),
        )

    @classmethod
    def from_json(cls, stated: Mapping[str, Any], path: Path) -> "GenerationConfig":
        sampling = _sampling(stated, lambda name: name, path)
        if (samples := stated.get("do_sample")) not in (None, True, False):
            raise _misstated(path, "do_sample", samples, "true or false")
        if samples is not None:
            sampling["temperature"] = sampling.get("temperature", 1.0) if samples else 0
        most = _number(stated, "max_new_tokens", 1, 2**31, path)
        words = stated.get("bad_words_ids") or []
        if not isinstance(words, list):
            raise _misstated(path, "bad_words_ids", words, "a list of lists of token ids")
        bad_words = (token_ids({"bad_words_ids": word}, "bad_words_ids", path) for word in words)
        return cls(
            sampling,
            min_tokens=int(_number(stated, "min_new_tokens", 0, 2**31, path) or 0),
            bad_words=tuple(tuple(word) for word in bad_words if word),
            max_tokens=None if most is None else int(most),
            suppress_tokens=frozenset(token_ids(stated, "suppress_tokens", path)),
            stop=_strings(stated, "stop_strings", path),
            unsupported=_unsupported(stated),
        )

    def with_modelfile(self, stated: Mapping[str, Any]) -> "GenerationConfig":
        """Its parameters come first, as in Ollama."""
        names = {"repetition_penalty": "repeat_penalty"}
        most = (
            None
            if stated.get("num_predict") == -2
            else _number(stated, "num_predict", 0, 2**31, MODELFILE)
        )
        return replace(
            self,
            sampling={
                **self.sampling,
                **_sampling(stated, lambda name: names.get(name, name), MODELFILE),
            },
            max_tokens=int(most) if most else self.max_tokens,
            stop=(*self.stop, *_strings(stated, "stop", MODELFILE)),
            unsupported=(
                *self.unsupported,
                *_unsupported(stated),
                *["seed"] * bool(stated.get("seed")),
            ),
        )


def token_ids(stated: Mapping[str, Any], key: str, source: Path | str) -> list[int]:
    """Converters write -1, signed or not, for "none"."""
    value = stated.get(key)
    value = value.tolist() if value is not None and hasattr(value, "tolist") else value
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(isinstance(token, int | float) and token % 1 == 0 for token in values):
        raise _misstated(source, key, value, "a token id, or a list of them")
    return [int(token) for token in values if 0 <= token < 2**31]


def _sampling(
    stated: Mapping[str, Any], key_of: Callable[[str], str], source: Path | str
) -> dict[str, float]:
    defaults = {}
    for name, (_, least, most) in _SAMPLING.items():
        if (value := _number(stated, key_of(name), least, most, source)) is not None:
            # GGUF stores 0.95 as the nearest float32.
            defaults[name] = int(value) if most == 2**31 else round(value, 6)
    return defaults


def _strings(stated: Mapping[str, Any], key: str, source: Path | str) -> tuple[str, ...]:
    strings = stated.get(key) or []
    strings = [strings] if isinstance(strings, str) else strings
    if not (isinstance(strings, list) and all(isinstance(string, str) for string in strings)):
        raise _misstated(source, key, strings, "a string, or a list of them")
    return tuple(strings)


def _number(
    stated: Mapping[str, Any], key: str, least: int, most: int, source: Path | str
) -> float | None:
    value = stated.get(key)
    if value is None or (value == -1 and most == 2**31):  # a count's "no limit"
        return None
    if not (isinstance(value, int | float) and least <= value <= most):
        raise _misstated(source, key, value, f"a number from {least} to {most}")
    return float(value)


def _unsupported(stated: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(key for key, off in _UNSUPPORTED.items() if (stated.get(key) or off) != off)


def _misstated(source: Path | str, key: str, value: Any, wanted: str) -> ModelError:
    return ModelError(f"In {source}, {key} is {value!r:.40}, but must be {wanted}. Correct it.")
