"""A request's side of sampling: its random numbers, penalties, bias, mask and logprobs."""

import secrets
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats
from headrace.backends.sampling import GREEDY, NOT_FINITE, DrawToken, SamplingMetadata
from headrace.engine.requests import Logprobs, Request
from headrace.errors import InferenceError, RequestError

_MASK_64 = 2**64 - 1
_UNIFORM_BITS = 24  # exact in float32, so that every backend sees the same number
# Beyond these a setting would overflow a backend's 32 bits, and changes nothing more.
_COLDEST = 1e-5
_HOTTEST = 1e30
_WIDEST_TOP_K = 2**31 - 1
_BLOCK = 256


def not_finite_error() -> InferenceError:
    return InferenceError(
        "The model's logits are not finite. Its files may be damaged: download them again."
    )


def _mix(value: int) -> int:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK_64
    return value ^ value >> 31


def logprobs_of(logits: Floats, token: int, alternatives: int) -> Logprobs:
    peak = logits.max()
    if not np.isfinite(peak):
        raise not_finite_error()
    normaliser = float(peak + np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    likeliest = _likeliest(logits, alternatives).tolist() if alternatives else []
    top = tuple((other, float(logits[other]) - normaliser) for other in likeliest)
    return Logprobs(float(logits[token]) - normaliser, top)


def _likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """Ties go to the lower id. The peaks of `count` blocks bound the rest, so few are sorted."""
    peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), _BLOCK))
    floor = np.sort(peaks)[-count] if count <= len(peaks) else -np.inf
    ids = np.flatnonzero(logits >= floor)
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


class Sampler:
    """The random number for a token depends only on the seed and the token's place in the reply,
    so batching, preemption and speculation cannot change it."""

    def __init__(self, request: Request, prompt: Sequence[int]) -> None:
        sampling = self._sampling = request.sampling
        self._constraint = request.constraint
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._stream = _mix(seed & _MASK_64)
        self._temperature = min(sampling.temperature, _HOTTEST)
        self._top_k = min(sampling.top_k, _WIDEST_TOP_K)
        self._prompt, self._reply = prompt[:], list[int]()
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float64)
        self._adjusts = bool(
            sampling.logit_bias
            or sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        )
        # A plain request's token is whatever the backend drew.
        self.plain = not (
            self._adjusts
            or request.constraint is not None
            or request.forced
            or request.keep_logits
            or request.logprobs is not None
        )

    def draw(self, index: int) -> SamplingMetadata:
        sampling = self._sampling
        if self._temperature < _COLDEST:
            return GREEDY
        bits = _mix(self._stream + (index + 1) * 0x9E3779B97F4A7C15 & _MASK_64)
        uniform = (bits >> 64 - _UNIFORM_BITS) / 2**_UNIFORM_BITS
        return SamplingMetadata(
            self._temperature, self._top_k, sampling.top_p, sampling.min_p, uniform
        )

    def redraw(
        self, read_logits: Callable[[], Floats], index: int, drawn: int, draw_token: DrawToken
    ) -> int:
        """Draw from the adjusted logits, unless the backend's own draw stands."""
        allowed = None if self._constraint is None else self._constraint.allowed()
        if allowed is not None:
            allowed = np.unpackbits(allowed.view(np.uint8), bitorder="little").view(np.bool_)
        greedy = self._temperature < _COLDEST
        unmasked = allowed is None or (greedy and drawn < len(allowed) and allowed[drawn])
        if unmasked and not self._adjusts:
            return drawn
        logits = read_logits().copy()
        if self._adjusts:
            self._adjust(logits)
        if allowed is not None:
            logits[: len(allowed)][~allowed[: len(logits)]] = -np.inf
            logits[len(allowed) :] = -np.inf
        token = draw_token(logits, self.draw(index))
        if token == NOT_FINITE:
            raise RequestError("The output format and logit_bias leave no token to choose.")
        return token

    def _adjust(self, logits: Floats) -> None:
        sampling, tokens = self._sampling, np.array([*self._prompt, *self._reply])
        first = max(0, len(tokens) - sampling.repeat_last_n) if sampling.repeat_last_n >= 0 else 0
        seen = np.unique(tokens[first:])
        counts = np.bincount(tokens[max(first, len(self._prompt)) :], minlength=len(logits))[seen]
        values = logits[seen].astype(np.float64)
        if (penalty := sampling.repetition_penalty) != 1:
            values = _saturate(np.where(values > 0, values / penalty, values * penalty))
        values -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
        logits[seen] = _saturate(values)
        logits[self._biased] = _saturate(logits[self._biased] + self._biases)

    def advance(self, token: int) -> None:
        if self._adjusts:
            self._reply.append(token)
        if self._constraint is not None:
            self._constraint.advance(token)


def _saturate(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keep extreme settings from overflowing float32, but let minus infinity ban a token."""
    return np.where(np.isneginf(values), values, values.clip(-1e30, 1e30))
