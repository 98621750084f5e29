"""What a caller asks of the engine, and the events it gets back.

A request's events are any number of `Progress` and `PromptScores`, then any number of `Token`,
then exactly one `Finished` or `Failed`.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats
from headrace.backends.sampling import Logprobs as Logprobs
from headrace.errors import HeadraceError, RequestError
from headrace.experts.counters import TierCounters
from headrace.vision.images import PlacedImage

FinishReason = Literal["stop", "length", "cancelled"]


class QueueFullError(HeadraceError):
    """Too many requests are waiting. The same request may succeed later."""


_LARGEST = sys.float_info.max
_RULES: dict[str, tuple[Any, float, float, str]] = {
    "temperature": (Real, 0, _LARGEST, "0 or more"),
    "top_k": (Integral, 0, math.inf, "a whole number, 0 or more"),
    "top_p": (Real, 0, 1, "from 0 to 1"),
    "min_p": (Real, 0, 1, "from 0 to 1"),
    "repetition_penalty": (Real, sys.float_info.min, _LARGEST, "more than 0"),
    "presence_penalty": (Real, -_LARGEST, _LARGEST, "a finite number"),
    "frequency_penalty": (Real, -_LARGEST, _LARGEST, "a finite number"),
    "repeat_last_n": (Integral, -1, math.inf, "a whole number, -1 or more"),
    "top_n_sigma": (Real, -_LARGEST, _LARGEST, "a finite number"),
    "typical_p": (Real, 0, 1, "from 0 to 1"),
    "xtc_probability": (Real, 0, 1, "from 0 to 1"),
    "xtc_threshold": (Real, 0, 1, "from 0 to 1"),
    "dry_multiplier": (Real, 0, _LARGEST, "0 or more"),
    "dry_base": (Real, 1, _LARGEST, "1 or more"),
    "dry_allowed_length": (Integral, 0, 2**31, "a whole number, 0 or more"),
    "dry_penalty_last_n": (Integral, -1, math.inf, "a whole number, -1 or more"),
}


@dataclass(frozen=True)
class SamplingParams:
    """The repetition penalty counts the prompt too; the other two count only the reply.

    All three look back `repeat_last_n` tokens, or with -1 all the way. A seed of -1 is no seed.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    repeat_last_n: int = -1
    top_n_sigma: float = 0.0  # off unless positive
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1
    temperature_last: bool = False  # after the filters, as in llama.cpp

    def __post_init__(self) -> None:
        for name, (kind, least, most, wanted) in _RULES.items():
            if isinstance(value := getattr(self, name), np.generic):
                value = value.item()
            if not (isinstance(value, kind) and least <= value <= most):
                raise RequestError(f"{name} must be {wanted}, not {value!r}.")
            object.__setattr__(self, name, int(value) if kind is Integral else float(value))
        if not isinstance(self.temperature_last, bool):
            raise RequestError("temperature_last must be true or false.")
        if not isinstance(self.seed, Integral | None):
            raise RequestError(f"seed must be a whole number, not {self.seed!r}.")
        object.__setattr__(self, "seed", None if self.seed in (None, -1) else int(self.seed or 0))
        for token, bias in self.logit_bias.items():
            if not (isinstance(bias, Real) and bias < math.inf):
                raise RequestError(f"logit_bias of token {token} must be finite, not {bias}.")


class Constraint(Protocol):
    """Limits what a reply may say. Called on the engine's thread; an error fails the request."""

    def allowed(self) -> NDArray[np.uint32] | None:
        """A bit for each token that may come next, or None for any. Ids past its end may not."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> Self:
        """A copy to try drafts on."""


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None  # None: until the context is full; 0: only read the prompt
    stop_ids: frozenset[int] = frozenset()  # leave empty to ignore the end of the reply
    constraint: Constraint | None = None
    min_tokens: int = 0  # no stop token is drawn before the reply has this many
    bad_words: Sequence[Sequence[int]] = ()  # runs of tokens that the reply may not hold
    dry_breakers: frozenset[int] = frozenset()  # tokens at which DRY's repeats end
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    keep_logits: bool = False  # put each step's raw logits on its `Token`
    keep_prompt_logits: bool = False
    pools: bool = False  # wants only its outputs, so a model that cannot generate will do
    forced: Sequence[int] = ()  # continue with these tokens, whatever is drawn
    snapshots: Sequence[int] = ()  # prefix lengths at which later prompts may diverge
    reuse: bool = True  # read and fill the prefix cache
    cache_salt: str = ""  # only requests with the same salt share prefixes
    images: Sequence[PlacedImage] = ()  # in order, and all before the prompt's last token


@dataclass(frozen=True, slots=True)
class Progress:
    """Sent when a request is admitted, and now and then during a long prefill."""

    prompt_tokens: int
    cached_tokens: int
    fraction: float


@dataclass(frozen=True, slots=True)
class PromptScores:
    """Entry i predicts prompt token `start + i`. Together they cover all but the first token."""

    start: int
    logprobs: tuple[Logprobs, ...] | None
    logits: Floats | None


@dataclass(slots=True)
class Token:
    """One token of the reply. A stop token is sent too, just before `Finished`."""

    id: int
    drawn: int  # differs from `id` only where the request forced another
    time: float  # `time.perf_counter()` when the step's result arrived
    logprobs: Logprobs | None = None
    logits: Floats | None = None


@dataclass(frozen=True)
class Stats:
    """Prefill lasts from admission to the first token, and decode from there to the last.

    The tier counters are the whole engine's over those times, so they include concurrent requests.
    """

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    prefill_counters: TierCounters
    decode_counters: TierCounters
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def prefill_tok_s(self) -> float | None:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prefill_seconds if self.prefill_seconds else None

    @property
    def decode_tok_s(self) -> float | None:
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else None


@dataclass(frozen=True, slots=True)
class Finished:
    reason: FinishReason
    stats: Stats
    context_full: bool = False  # the "length" was the context's, and not `max_tokens`


@dataclass(frozen=True, slots=True)
class Failed:
    error: HeadraceError


Event = Progress | PromptScores | Token | Finished | Failed

# Called on the engine's thread while the next step runs, so it should only hand the event on.
Listener = Callable[[Event], None]
