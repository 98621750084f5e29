"""How far one prediction of the next token is from another."""

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats

LogProbs = NDArray[np.float64]


def log_softmax(logits: Floats) -> LogProbs:
    shifted: LogProbs = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def kl_divergence(reference: Floats, logits: Floats) -> float:
    return kl_of_logprobs(log_softmax(reference), log_softmax(logits))


def kl_of_logprobs(expected: LogProbs, found: LogProbs) -> float:
    return max(0.0, float((np.exp(expected) * (expected - found)).sum()))
