"""The planner, the CUDA backend and the step loop together, against the same loop on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
from support.engines import ask, ask_all
from support.forward import median_error
from support.predictor import reference_predictor_logits
from support.tiny_models import quick_model, random_tokens

from headrace.backends.cuda.probe import Gpu, find_gpu
from headrace.checkpoint import open_checkpoint
from headrace.engine import load, loading
from headrace.engine.requests import Request, SamplingParams
from headrace.planner import EngineArgs, probe_machine
from headrace.sizes import GIB

BOUND = 0.03
TOKENS = random_tokens(140)
ON_CPU = EngineArgs(device="cpu", threads=1, context=192, chunk=32, sequences=2)
ON_GPU = replace(ON_CPU, device="cuda", cpu_share=0.0)


@pytest.fixture(
    autouse=True,
    params=[
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("emulated", marks=pytest.mark.slow),
    ],
)
def device(request, monkeypatch):
    if request.param == "emulated":
        from support.emulation import EmulatedDevice

        gpu = Gpu("an emulated GPU", 8 * GIB, 8 * GIB, (9, 0), None)
        machine = replace(probe_machine(ON_CPU), gpu=gpu)
        monkeypatch.setattr(loading, "probe_machine", lambda engine_args: machine)
        monkeypatch.setattr("headrace.backends.cuda.runtime.driver.Device", EmulatedDevice)
    elif (gpu := find_gpu()) is None or gpu.problem:
        pytest.skip(f"no usable GPU: {gpu.problem}" if gpu else "no GPU")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    return open_checkpoint(quick_model(folder, num_hidden_layers=2, mtp_num_hidden_layers=1))


@pytest.fixture(scope="module")
def expected(checkpoint):
    with load(checkpoint, ON_CPU) as engine:
        return engine.logits(TOKENS)


def forced(start, end, **options):
    reply = TOKENS[start:end]
    return Request(TOKENS[:start], max_tokens=len(reply), forced=reply, keep_logits=True, **options)


def error(reply, expected):
    logits = np.stack([token.logits for token in reply.tokens])
    return median_error(logits, expected[reply.stats.prompt_tokens - 1 :][: len(logits)])


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_prefix_reuse_and_preemption(checkpoint, expected, kv_type):
    with load(checkpoint, replace(ON_GPU, kv_type=kv_type)) as engine:
        replies = [ask(engine, forced(50, 54, snapshots=[41])), ask(engine, forced(46, 50))]
        replies += ask_all(engine, [forced(58, 68, reuse=False), forced(60, 70)])
        assert engine.status().totals.preemptions > 0
    assert replies[1].stats.cached_tokens == 41
    assert max(error(reply, expected) for reply in replies) < BOUND


def test_steps_planned_ahead_draw_what_the_host_would(checkpoint):
    request = Request(
        TOKENS[:60], SamplingParams(0.8, top_k=20, seed=1), max_tokens=10, reuse=False
    )
    with load(checkpoint, ON_GPU) as engine:
        on_host = replace(request, sampling=replace(request.sampling, logit_bias={0: 0.0}))
        assert ask(engine, request).ids == ask(engine, on_host).ids


def test_rejected_drafts_leave_no_trace(checkpoint, expected):
    with load(checkpoint, replace(ON_GPU, speculate="mtp")) as engine:
        drafter, drafted = engine.speculator.mtp.draft, {}

        def partly_right(generation, count):
            position = len(generation.tokens)
            if drafts := drafter(generation, count):
                drafted[position] = drafts[0]
            return [TOKENS[position + i] ^ (i == len(drafted) % 3) for i in range(count)]

        engine.speculator.mtp.draft = partly_right
        reply = ask(engine, forced(55, 75))
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert error(reply, expected) < BOUND
    guesses = reference_predictor_logits(engine.model, TOKENS[:75]).argmax(axis=1)
    assert np.mean([guesses[at - 2] == token for at, token in drafted.items()]) > 0.7
