"""A request's side of sampling: what it hands the backend's sampler for each of its tokens."""

import secrets
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.sampling import Adjustment, SamplingMetadata
from headrace.engine.requests import Request
from headrace.engine.sampling.penalties import Penalties
from headrace.errors import InferenceError

_MASK_64 = 2**64 - 1
_UNIFORM_BITS = 24  # exact in float32, so that every backend sees the same number
# Beyond these a setting would overflow a backend's 32 bits, and changes nothing more.
_COLDEST = 1e-5
_HOTTEST = 1e30
_WIDEST_TOP_K = 2**31 - 1


def not_finite_error() -> InferenceError:
    return InferenceError(
        "The model's logits are not finite. Its files may be damaged: download them again."
    )


def _mix(value: int) -> int:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK_64
    return value ^ value >> 31


class Sampler:
    """The random numbers for a token depend only on the seed and the token's place in the reply,
    so batching, preemption and speculation cannot change them."""

    def __init__(self, request: Request, prompt: Sequence[int]) -> None:
        sampling = self._sampling = request.sampling
        self._constraint = request.constraint
        self._penalties = Penalties(request, prompt)
        self.adjusts = self._penalties.active or self._constraint is not None
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._stream = _mix(seed & _MASK_64)
        self._temperature = min(sampling.temperature, _HOTTEST)
        self._last_temperature = 1.0
        # Only these two can remove the likeliest token, which a cold draw takes in either order.
        reorders = sampling.typical_p < 1 or sampling.xtc_probability > 0
        if sampling.temperature_last and (self._temperature >= _COLDEST or reorders):
            self._temperature, self._last_temperature = 1.0, max(self._temperature, _COLDEST)
        self._top_k = min(sampling.top_k, _WIDEST_TOP_K)
        self._top_n_sigma = min(max(sampling.top_n_sigma, 0), _HOTTEST)
        self._greedy = SamplingMetadata(adjusted=self.adjusts)

    def draw(self, index: int) -> SamplingMetadata:
        sampling = self._sampling
        if self._temperature < _COLDEST:
            return self._greedy
        bits = _mix(self._stream + (index + 1) * 0x9E3779B97F4A7C15 & _MASK_64)
        excludes = bits % 2**32 < sampling.xtc_probability * 2**32
        return SamplingMetadata(
            self._temperature,
            self._top_k,
            sampling.top_p,
            sampling.min_p,
            (bits >> 64 - _UNIFORM_BITS) / 2**_UNIFORM_BITS,
            self._top_n_sigma,
            sampling.typical_p,
            sampling.xtc_threshold if excludes else 1.0,
            self._last_temperature,
            self.adjusts,
        )

    def adjustments(self, row: int, drafts: Sequence[int]) -> list[Adjustment]:
        """For the next token's row, and for the row after each draft that could be drawn."""
        adjustments = []
        for at, mask in enumerate(self._masks(drafts)):
            if at:
                self._penalties.push(drafts[at - 1])
            adjustments.append(Adjustment(row + at, self._penalties.edits(), mask))
        for _ in adjustments[1:]:
            self._penalties.pop()
        return adjustments

    def advance(self, token: int) -> None:
        if self._penalties.active:
            self._penalties.push(token)
        if self._constraint is not None:
            self._constraint.advance(token)

    def _masks(self, drafts: Sequence[int]) -> Iterator[NDArray[np.uint32] | None]:
        constraint = self._constraint
        yield (mask := constraint.allowed() if constraint else None)
        for draft in drafts:
            if mask is not None and not _has_bit(mask, draft):
                return
            if constraint:
                constraint = constraint.fork() if constraint is self._constraint else constraint
                constraint.advance(draft)
                mask = constraint.allowed()
            yield mask


def _has_bit(mask: NDArray[np.uint32], token: int) -> bool:
    return token // 32 < len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)
