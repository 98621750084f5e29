from functools import partial

import numpy as np
import pytest

from headrace.backends.cpu import sampler
from headrace.backends.cpu.memory import Scratch, start_runner
from headrace.backends.sampling import GREEDY, NOT_FINITE, SamplingMetadata, draw_token

VOCABULARY = 3001


@pytest.fixture
def fast_draw(variant):
    return partial(sampler.draw_token, start_runner(Scratch(router=8 * VOCABULARY), 1))


@pytest.mark.parametrize(
    "draw",
    [
        GREEDY,
        SamplingMetadata(1.0),
        SamplingMetadata(1e-50),
        SamplingMetadata(1e50),
        SamplingMetadata(0.7, top_k=1),
        SamplingMetadata(0.7, top_k=20, top_p=0.95),
        SamplingMetadata(1.3, top_k=VOCABULARY - 5),
        SamplingMetadata(1.0, top_k=10**30, top_p=0.8),
        SamplingMetadata(1.0, top_p=1e-9),
        SamplingMetadata(2.0, min_p=0.05),
        SamplingMetadata(1.0, min_p=1.0),
        SamplingMetadata(1.5, top_k=300, top_p=0.9, min_p=0.1),
    ],
    ids=str,
)
def test_draws_follow_the_plain_definition(fast_draw, draw):
    rng = np.random.default_rng(0)
    for trial in range(24):
        logits = 3 * rng.standard_normal(VOCABULARY, np.float32)
        if trial % 2:
            logits = logits.round() - 20  # ties everywhere
        if trial % 3 == 0:
            logits[rng.random(VOCABULARY) < 0.995] = -np.inf
        drawn = draw._replace(uniform=rng.random() if trial > 1 else 0.0)
        assert fast_draw(logits, drawn) == draw_token(logits, drawn), trial


@pytest.mark.parametrize("draw", [GREEDY, SamplingMetadata(1.0, top_k=5)])
def test_logits_that_are_not_finite_draw_nothing(fast_draw, draw):
    for where, value in [(0, np.nan), (-1, np.nan), (1234, np.inf), (slice(None), -np.inf)]:
        logits = np.zeros(VOCABULARY, np.float32)
        logits[where] = value
        assert fast_draw(logits, draw) == NOT_FINITE
