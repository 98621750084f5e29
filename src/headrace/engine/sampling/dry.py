"""DRY ("don't repeat yourself", by Philipp Emanuel Weidmann): a penalty on each token that would
lengthen a repeat of earlier text, growing exponentially with the repeat."""

import math

import numpy as np
from numpy.typing import NDArray

from headrace.engine.requests import Request

_LONGEST_EXCESS = 64  # a repeat is followed only this far past the allowed length
_LARGEST_EXPONENT = 80.0


def dry_penalties(history: NDArray[np.int32], request: Request) -> dict[int, float]:
    """No repeat reaches back over a breaker, and no breaker is penalised."""
    sampling, breakers = request.sampling, request.dry_breakers
    if sampling.dry_penalty_last_n >= 0:
        history = history[max(0, len(history) - sampling.dry_penalty_last_n) :]
    allowed = max(1, sampling.dry_allowed_length)
    if len(history) <= allowed:
        return {}
    # The places that follow an earlier copy of the history's last `length` tokens.
    follows = np.flatnonzero(history[:-1] == history[-1]) + 1
    lengths = np.zeros(len(history), np.int32)
    for length in range(1, min(len(history), allowed + _LONGEST_EXCESS + 1)):
        if not len(follows) or int(history[-length]) in breakers:
            break
        follows = follows[follows >= length]
        follows = follows[history[follows - length] == history[-length]]
        lengths[follows] = length
    places = np.flatnonzero(lengths >= allowed)
    places = places[np.argsort(lengths[places])]
    longest = dict(zip(history[places].tolist(), lengths[places].tolist(), strict=True))
    growth = math.log(sampling.dry_base)
    return {
        token: sampling.dry_multiplier
        * math.exp(min(growth * (length - sampling.dry_allowed_length), _LARGEST_EXPONENT))
        for token, length in longest.items()
        if token not in breakers
    }
