"""Every kind of cache, on every backend: snapshots, rejected drafts, export and import."""

from contextlib import contextmanager

import numpy as np
import pytest
from support.cpu import cpu_backend
from support.cuda import gpu_runner
from support.emulation import EmulatedDevice
from support.engines import ask
from support.forward import (
    logit_error,
    prefill,
    reference_logits,
    runner_on,
    span_of,
    step,
    whole_placement,
)
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.cpu.loaded import Loaded
from headrace.backends.cuda.devices import open_device
from headrace.backends.cuda.loaded import footprint
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint import open_checkpoint
from headrace.engine import load
from headrace.engine.requests import Request
from headrace.planner import EngineArgs
from headrace.platform.gpus import find_gpu

CONTEXT = 320
NARROW = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
DENSE = {"first_k_dense_replace": 2, "routed_scaling_factor": 1.0, "scoring_func": None}
# Between them, every kind.
MODELS = {
    "window": ("gemma3", {**NARROW, "sliding_window_pattern": 2}),
    "recurrent": ("qwen35", NARROW),
    "latent": ("deepseek2", {**NARROW, "num_key_value_heads": 2, **DENSE}),
    "index keys": ("qwen4exp", NARROW),
}


@pytest.fixture(scope="module", params=MODELS)
def tiny(request, tmp_path_factory):
    architecture, sizes = MODELS[request.param]
    return TinyModel(tmp_path_factory.mktemp("caches"), architecture, **sizes)


def skip_without_a_gpu():
    if not (gpu := find_gpu()) or gpu.problem:
        pytest.skip("no usable GPU")


@contextmanager
def runner_for(backend, model, kv_type="f16"):
    placement = whole_placement(model, CONTEXT, sequences=2, state_slots=6, kv_type=kv_type)
    if backend == "reference":
        yield runner_on(ReferenceBackend(placement), model)
    elif backend == "cpu":
        with cpu_backend(placement) as cpu:
            yield runner_on(cpu, model)
    else:
        if backend == "gpu":
            skip_without_a_gpu()
        device = EmulatedDevice() if backend == "emulated" else open_device(0, is_alone=True)
        sizes = {"context": CONTEXT, "chunk": 150, "sequences": 2, "kv_type": kv_type}
        with gpu_runner(model, device, **sizes) as runner:
            yield runner


def exported(runner, span, slot):
    units = [(runner.pages, page) for page in span.pages] + [(runner.states, slot)]
    saved = [np.empty(group.unit_bytes, np.uint8) for group, _ in units]
    for (group, unit), data in zip(units, saved, strict=True):
        group.export(unit, data)
    return saved


def resumed(runner, saved, position, tokens):
    span = span_of(runner, 1, position, 1)
    for page, data in zip(span.pages, saved, strict=False):
        runner.pages.import_(page, data)
    runner.states.import_(span.state, saved[-1])
    return step(runner, [span], [tokens[position]], [tokens])


@pytest.mark.parametrize(
    ("backend", "kv_type"),
    [
        ("reference", "q8"),
        ("cpu", "f16"),
        ("cpu", "q8"),
        ("emulated", "q8"),
        *(pytest.param("gpu", kv_type, marks=pytest.mark.gpu) for kv_type in ("f16", "q8")),
    ],
)
def test_a_snapshot_goes_to_another_backend_and_back(tiny, backend, kv_type):
    """It is taken in the middle of a chunk, after the window's ring has turned."""
    model, tokens, at = load_model(tiny.gguf), random_tokens(230), 203
    expected = reference_logits(model, tokens, kv_type=kv_type)
    with (
        runner_for(backend, model, kv_type) as own,
        runner_for("reference", model, kv_type) as other,
    ):
        assert logit_error(prefill(own, tokens, snapshots=[(at, 3)]), expected) < 0.01
        saved = exported(own, span_of(own, 0, 0, at), 3)
        assert logit_error(resumed(other, saved, at, tokens), expected[at : at + 1]) < 0.01
        in_ram = own.capacity.state_slots + 1
        own.states.copy(3, in_ram)
        own.states.copy(in_ram, 2)
        for slot in (in_ram, 2):
            assert np.array_equal(exported(own, span_of(own, 0, 0, at), slot)[-1], saved[-1])
        saved = exported(other, span_of(other, 1, 0, at + 1), 1)
        logits = resumed(own, saved, at + 1, tokens)
        assert logit_error(logits, expected[at + 1 : at + 2]) < 0.01


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_prefix_hit_and_rejected_drafts_give_the_logits_of_a_cold_run(tiny, device):
    if device == "cuda":
        skip_without_a_gpu()
    # The reply starts to repeat the prompt again and again, so drafts are made and then rejected.
    prompt = random_tokens(250)
    reply = [token for at in range(0, 200, 20) for token in prompt[at : at + 5]]
    expected = tiny.expected_logits(prompt + reply)[249:-1]
    engine_args = EngineArgs(device, context=1024, chunk=96, speculate="lookup")
    with load(open_checkpoint(tiny.gguf), engine_args) as engine:
        ask(engine, Request([*prompt[:220], *prompt[:90]], max_tokens=1, snapshots=[215]))
        answer = ask(engine, Request(prompt, max_tokens=len(reply), forced=reply, keep_logits=True))
    assert answer.stats.cached_tokens == (220 if tiny.architecture == "deepseek2" else 215)
    assert 0 < answer.stats.accepted_tokens < answer.stats.drafted_tokens
    logits = np.array([token.logits for token in answer.tokens])
    assert np.abs(logits - expected).max() < 0.01 * np.abs(expected).max()


@pytest.mark.parametrize("count", [lambda placement: Loaded(placement, 1).footprint(), footprint])
def test_a_window_layers_memory_does_not_grow_with_the_context(tmp_path, count):
    model = load_model(TinyModel(tmp_path, "gemma3", sliding_window_pattern=9).gguf)
    short, long = (count(whole_placement(model, context)) for context in (512, 65536))
    assert short.kv == long.kv == 0 < short.state == long.state
