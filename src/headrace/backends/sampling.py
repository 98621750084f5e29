"""Drawing a token from logits: the plain definition that the fast samplers follow."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headrace.arrays import Floats

NOT_FINITE = -1


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """One draw. The engine supplies the random number, so backends hold no random state."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0


GREEDY = SamplingMetadata()

DrawToken = Callable[[Floats, SamplingMetadata], int]


def draw_token(logits: Floats, draw: SamplingMetadata) -> int:
    """Apply temperature, top-k, top-p and min-p in that order, then draw in order of id.

    Ties with a filter's last survivor also survive. Minus infinity bans a token.
    """
    peak = logits.max()
    if not np.isfinite(peak):
        return NOT_FINITE
    if draw.temperature == 0:
        return int(logits.argmax())
    floor = np.partition(logits, -draw.top_k)[-draw.top_k] if 0 < draw.top_k < len(logits) else None
    ids = np.arange(len(logits)) if floor is None else np.flatnonzero(logits >= floor)
    mass = np.exp((logits[ids] - peak).astype(np.float64) / draw.temperature)
    least = draw.min_p
    if draw.top_p < 1:
        descending = np.sort(mass)[::-1]
        running = np.cumsum(descending)
        least = max(least, descending[np.searchsorted(running, draw.top_p * running[-1])])
    running = np.cumsum(np.where(mass >= least, mass, 0))
    return int(ids[np.searchsorted(running, draw.uniform * running[-1], side="right")])
