"""The GPU's sampler against the plain one."""

from contextlib import closing

import numpy as np
import pytest
from support.cuda import put
from support.emulation import EmulatedDevice

from headrace.backends.cuda.ops.sampling.launch import DRAW, DeviceSampler, SamplerBuffers
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.sampling import (
    EDIT,
    MOST_LOGPROBS,
    NOT_FINITE,
    Adjustment,
    HostSampler,
    LogprobsQuery,
    SamplingMetadata,
    draw_token,
)

FILTERS = [
    {"temperature": 0.0},
    {"temperature": 1.0},
    {"temperature": 1e-5},
    {"temperature": 1e30, "top_k": 4},
    {"temperature": 0.7, "top_k": 1},
    {"temperature": 2.0, "top_k": 4, "top_p": 0.7, "min_p": 0.5},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.5, "top_k": 400, "top_p": 0.8},
    {"temperature": 0.8, "top_p": 0.5},
    {"temperature": 1.0, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 1.2, "min_p": 0.05},
    {"temperature": 1.0, "top_k": 900_000, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 3.0, "top_n_sigma": 1.0},
    {"temperature": 1.0, "typical_p": 0.3},
    {"temperature": 1.0, "top_k": 40, "typical_p": 0.5, "top_p": 0.9, "min_p": 0.3},
    {"temperature": 0.8, "top_k": 40, "xtc_threshold": 0.03},
    {"temperature": 1.0, "xtc_threshold": 0.99},
    {"temperature": 1.0, "top_k": 4, "top_p": 0.95, "last_temperature": 3.0},
    {"temperature": 1.0, "xtc_threshold": 0.03, "last_temperature": 1e-5},
    {"temperature": 1.3, "top_p": 0.9, "min_p": 0.002},
    {"temperature": 0.7, "top_p": 0.9, "xtc_threshold": 0.03},
    {"temperature": 1e-5, "top_p": 0.9},
    {"temperature": 1.0, "top_p": 0.8, "last_temperature": 0.6},
]


@pytest.fixture(
    params=[
        ("emulated", 5001),
        pytest.param(("emulated", 248320), marks=pytest.mark.slow),
        pytest.param(("gpu", 5001), marks=pytest.mark.gpu),
        pytest.param(("gpu", 248320), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def case(request):
    kind, vocabulary = request.param
    new_device = EmulatedDevice if kind == "emulated" else request.getfixturevalue("real_gpu")
    with closing(new_device()) as device:
        yield device, vocabulary


def check(device, logits, draws, adjustments=(), queries=()):
    rows, vocabulary = logits.shape
    arena, launcher = Arena(device, 3 * logits.nbytes + (8 << 20)), Launcher(device, print)
    packed = put(arena, np.frombuffer(b"".join(DRAW.pack(*draw) for draw in draws), np.uint8))
    sampler, address = (
        DeviceSampler(launcher, SamplerBuffers(arena, vocabulary, rows), packed),
        put(arena, logits),
    )
    plain = HostSampler(logits, draws, draw_token)
    sampler.draw(address, rows)
    sampler.follow(address, draws)
    if adjustments:
        sampler.adjust(address, adjustments)
        plain.adjust(adjustments)
    if queries:
        sampler.score(address, queries)
        plain.score(queries)
    device.synchronize()
    assert sampler.tokens(rows) == plain.tokens
    for query in queries:
        found, expected = sampler.logprobs(query.row), plain.logprobs(query.row)
        assert found.logprob == pytest.approx(expected.logprob, abs=1e-4)
        np.testing.assert_allclose(found.top, expected.top, rtol=0, atol=1e-4)
    return plain.tokens


def random_logits(rows, vocabulary):
    spread = 2 if vocabulary < 10_000 else 4
    return np.random.default_rng(0).normal(0, spread, (rows, vocabulary)).astype(np.float32)


def test_draws_the_same_tokens(case):
    device, vocabulary = case
    draws = [SamplingMetadata(**chosen, uniform=at) for chosen in FILTERS for at in (0.31, 0.98)]
    logits = random_logits(len(draws), vocabulary)
    logits[:, 2000:3100] = -np.inf
    logits[1, [17, 4000]] = 30  # a tie goes to the lower id
    check(device, logits, draws)


def test_ties_with_a_filters_last_survivor_survive(case):
    device, vocabulary = case
    filters = {"top_k": 3}, {"top_k": 300}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.5}
    draws = [SamplingMetadata(1.0, **chosen, uniform=0.77) for chosen in filters * 2]
    logits = random_logits(len(draws), vocabulary).round() + np.float32(0.5)
    logits[len(filters) :].clip(max=1.5, out=logits[len(filters) :])  # more than a block's threads
    check(device, logits, draws)


def test_top_p_over_many_blocks_leaves_the_other_rows_alone(new_device):
    """The logits are so flat that most of them are in the nucleus."""
    top_p = SamplingMetadata(1.0, top_p=0.95, uniform=0.6)
    draws = [top_p, SamplingMetadata(), top_p._replace(adjusted=True), top_p._replace(top_p=0.3)]
    logits = random_logits(len(draws), 34_000) / 6
    mask = np.full(1100, 0x0F0F0F0F, np.uint32)
    with closing(new_device()) as device:
        check(device, logits, draws, [Adjustment(2, np.empty(0, EDIT), mask)])


def test_applies_edits_and_masks_and_reports_the_models_own_logprobs(case):
    """The edits outgrow their buffer, so they go in several rounds."""
    device, vocabulary = case
    rng, adjustments = np.random.default_rng(1), []
    words = vocabulary // 32 + 1
    shapes = [(0, words), (700, None), (vocabulary, words), (vocabulary, 40), (3, words + 5)]
    for row, (count, length) in enumerate(shapes, start=1):
        edits = np.empty(count, EDIT)
        edits["id"] = rng.permutation(vocabulary)[:count]
        edits["penalty"] = rng.choice([1, 0.75, 2], count)
        edits["offset"] = rng.choice([-np.inf, -2, 0, 6], count)
        mask = length and rng.integers(0, 2**32, length, np.uint32)
        adjustments.append(Adjustment(row, edits, mask))
    filters = [FILTERS[index] for index in (6, 0, 6, 8, 1, 9)]
    draws = [
        SamplingMetadata(**chosen, uniform=0.4, adjusted=row > 0)
        for row, chosen in enumerate(filters)
    ]
    logits = random_logits(len(draws), vocabulary)
    logits[0, [5, 6, 3000]], logits[3, 1024:2048] = 25, -np.inf
    queries = [(3, 20), (0, 5, 77), (2, 0), (5, MOST_LOGPROBS)]
    check(device, logits, draws, adjustments, [LogprobsQuery(*query) for query in queries])


def test_reports_logits_that_are_not_finite_even_under_a_mask(case):
    device, vocabulary = case
    logits = np.zeros((5, vocabulary), np.float32)
    logits[0, -1], logits[1, 7], logits[2], logits[3, 40] = np.nan, np.inf, -np.inf, np.nan
    draws = [SamplingMetadata(row % 2, top_p=0.9, adjusted=row > 2) for row in range(5)]
    masks = [Adjustment(row, np.empty(0, EDIT), np.array([4 - row], np.uint32)) for row in (3, 4)]
    assert check(device, logits, draws, masks) == [NOT_FINITE] * 5
