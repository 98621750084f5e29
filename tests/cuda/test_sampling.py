"""The GPU's sampler against the plain one."""

import struct
from contextlib import closing

import numpy as np
import pytest

from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.kernel import CudaKernel, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.scratch import VOCABULARY_SLICE
from headrace.backends.cuda.steps import DRAW
from headrace.backends.sampling import NOT_FINITE, SamplingMetadata, draw_token

VOCABULARY = 5000
FILTERS = [
    {"temperature": 0.0},
    {"temperature": 1.0},
    {"temperature": 1e-6},
    {"temperature": 0.7, "top_k": 1},
    {"temperature": 2.0, "top_k": 3},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.8},
    {"temperature": 0.8, "top_p": 0.5},
    {"temperature": 1.2, "min_p": 0.05},
    {"temperature": 1.0, "top_k": 9000, "top_p": 0.9, "min_p": 0.01},
]


def drawn_on(device, logits, draws):
    arena, launcher = Arena(device, logits.nbytes + (1 << 20)), Launcher(device, print)
    vocabulary, slices = logits.shape[1], -(-logits.shape[1] // VOCABULARY_SLICE)
    fields = [DRAW.pack(d.temperature, d.top_k, d.top_p, d.min_p, d.uniform) for d in draws]
    tokens = arena.take(4 * len(draws))
    packed = arena.put(np.frombuffer(b"".join(fields), np.uint8))
    arguments = arena.put(logits), arena.take(8 * slices * len(draws)), packed, tokens
    for name, grid in ("FindPeaks", (slices, len(draws), 1)), ("DrawToken", (len(draws), 1, 1)):
        launcher.launch(
            name, CudaKernel("sampling.cuh", template(name, vocabulary)), grid, arguments
        )
    return list(struct.dequantize(f"{len(draws)}i", device.download(tokens, 4 * len(draws))))


def test_draws_the_same_tokens(new_device):
    rng = np.random.default_rng(0)
    uniforms = 0.0, 0.31, 0.77, 0.98
    draws = [
        SamplingMetadata(**chosen, uniform=uniform) for chosen in FILTERS for uniform in uniforms
    ]
    logits = rng.normal(0, 2, (len(draws), VOCABULARY)).astype(np.float32)
    logits[:, 2000:3100] = -np.inf
    logits[1, [17, 4000]] = 30  # a tie goes to the lower id
    with closing(new_device()) as device:
        drawn = drawn_on(device, logits, draws)
    expected = [draw_token(*row) for row in zip(logits, draws, strict=True)]
    assert drawn == expected


@pytest.mark.gpu
def test_draws_the_same_tokens_from_a_real_vocabulary(real_gpu):
    draws = [
        SamplingMetadata(**chosen, uniform=uniform)
        for chosen in FILTERS
        for uniform in (0.31, 0.77)
    ]
    logits = np.random.default_rng(0).normal(0, 5, (len(draws), 248320)).astype(np.float32)
    with closing(real_gpu()) as device:
        drawn = drawn_on(device, logits, draws)
    assert drawn == [draw_token(*row) for row in zip(logits, draws, strict=True)]


def test_reports_logits_that_are_not_finite(new_device):
    logits = np.zeros((3, VOCABULARY), np.float32)
    logits[0, 4999], logits[1, 7], logits[2] = np.nan, np.inf, -np.inf
    with closing(new_device()) as device:
        assert (
            drawn_on(
                device, logits, [SamplingMetadata(), SamplingMetadata(1.0), SamplingMetadata()]
            )
            == [NOT_FINITE] * 3
        )
