"""From a step's logits to its tokens: the plain definition that the fast samplers follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats

NOT_FINITE = -1
MOST_LOGPROBS = 128
# The logit of token `id` is moved away from the likely by `penalty`, and then gets `offset`.
EDIT = np.dtype([("id", np.int32), ("penalty", np.float32), ("offset", np.float32)])

_BLOCK = 256


class SamplingMetadata(NamedTuple):
    """One draw. The engine supplies the random numbers, so backends hold no random state."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0
    top_n_sigma: float = 0.0
    typical_p: float = 1.0
    xtc_threshold: float = 1.0
    last_temperature: float = 1.0  # for what the filters leave
    adjusted: bool = False  # the draw waits for the row's `Adjustment`


GREEDY = SamplingMetadata()


class Adjustment(NamedTuple):
    row: int
    edits: NDArray[np.void]  # of EDIT, at most one for each token
    mask: NDArray[np.uint32] | None  # a bit for each token that may be drawn


class LogprobsQuery(NamedTuple):
    row: int
    alternatives: int  # at most MOST_LOGPROBS
    token: int = -1  # whose logprob is wanted, if not the drawn one's


@dataclass(frozen=True, slots=True)
class Logprobs:
    """From the model's own distribution, before penalties, masks and temperature."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first


class StepSampler(Protocol):
    """Takes what the host works out while a step's layers run: `adjust`, then `score`, each at
    most once, before the step's tokens are read. Neither waits for the device."""

    def adjust(self, adjustments: Sequence[Adjustment]) -> None:
        """Draw the `adjusted` rows. The step's own logits stay as they are."""

    def score(self, queries: Sequence[LogprobsQuery]) -> None: ...

    def logprobs(self, row: int) -> Logprobs:
        """Ready with the step's tokens, and kept until the next `score`."""


class HostSampler:
    """For logits in RAM."""

    def __init__(
        self,
        logits: Floats,
        draws: Sequence[SamplingMetadata],
        draw: Callable[[Floats, SamplingMetadata], int],
    ) -> None:
        self._logits = logits
        self._draws = draws
        self._draw = draw
        self._logprobs: dict[int, Logprobs] = {}
        self.tokens = [
            NOT_FINITE if each.adjusted else draw(row, each)
            for row, each in zip(logits, draws, strict=True)
        ]

    def adjust(self, adjustments: Sequence[Adjustment]) -> None:
        for each in adjustments:
            logits = adjusted_logits(self._logits[each.row], each)
            self.tokens[each.row] = self._draw(logits, self._draws[each.row])

    def score(self, queries: Sequence[LogprobsQuery]) -> None:
        for row, alternatives, token in queries:
            if self.tokens[row] != NOT_FINITE:
                chosen = self.tokens[row] if token < 0 else token
                self._logprobs[row] = logprobs_of(self._logits[row], chosen, alternatives)

    def logprobs(self, row: int) -> Logprobs:
        return self._logprobs[row]


def adjusted_logits(logits: Floats, adjustment: Adjustment) -> Floats:
    """A ban adds minus infinity, so that it hides no NaN."""
    ids, penalties, offsets = (adjustment.edits[name] for name in ("id", "penalty", "offset"))
    adjusted, values = logits.copy(), logits[ids]
    with np.errstate(invalid="ignore"):
        adjusted[ids] = np.where(values > 0, values / penalties, values * penalties) + offsets
        if adjustment.mask is not None:
            allowed = np.unpackbits(
                adjustment.mask.view(np.uint8), count=len(logits), bitorder="little"
            )
            adjusted += np.array([-np.inf, 0], np.float32).take(allowed)
    return adjusted


def draw_token(logits: Floats, draw: SamplingMetadata) -> int:
    """Apply temperature, top-n-sigma, top-k, typical-p, top-p, min-p, XTC and the last temperature
    in that order, then draw in order of id.

    Ties with a filter's last survivor also survive. Minus infinity bans a token.
    """
    peak = logits.max()
    if not np.isfinite(peak):
        return NOT_FINITE
    if draw.temperature == 0:
        return int(logits.argmax())
    floor = np.finfo(np.float32).min
    if draw.top_n_sigma > 0:
        floor = peak - draw.top_n_sigma * logits[logits >= floor].std(dtype=np.float64)
    if 0 < draw.top_k < len(logits):
        floor = max(floor, np.partition(logits, -draw.top_k)[-draw.top_k])
    ids = np.flatnonzero(logits >= floor)
    depth = (peak - logits[ids]).astype(np.float64) / draw.temperature
    mass = np.exp(-depth)
    if draw.typical_p < 1:
        surprise = np.abs(depth - np.average(depth, weights=mass))
        mass *= _nucleus(-surprise, mass, draw.typical_p)
    if draw.top_p < 1:
        mass *= _nucleus(mass, mass, draw.top_p)
    mass *= mass >= draw.min_p * mass.max()
    if draw.xtc_threshold < 1:
        likely = mass[(mass >= draw.xtc_threshold * mass.sum()) & (mass > 0)]
        mass *= mass <= likely.min(initial=1)
    if draw.last_temperature != 1:
        mass = (mass / mass.max()) ** (1 / draw.last_temperature) * (mass > 0)
    running = np.cumsum(mass)
    return int(ids[np.searchsorted(running, draw.uniform * running[-1], side="right")])


def _nucleus(
    rank: NDArray[np.float64], mass: NDArray[np.float64], share: float
) -> NDArray[np.bool_]:
    """The fewest tokens of the highest ranks that have this share of the mass."""
    order = np.argsort(-rank)
    running = np.cumsum(mass[order])
    kept: NDArray[np.bool_] = rank >= rank[order[np.searchsorted(running, share * running[-1])]]
    return kept


def logprobs_of(logits: Floats, token: int, alternatives: int) -> Logprobs:
    peak = logits.max()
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
