"""Whole small models on the CPU backend."""

import threading
from contextlib import closing

import numpy as np
import pytest
from support.cpu import cpu_backend, expert_sets
from support.forward import logit_error, prompt_logits, reference_logits, runner_on, whole_placement
from support.tiny_models import ARCHITECTURES, load_model, quick_model, random_tokens

from headrace.backends.cpu._kernels import Table
from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.protocol import Span
from headrace.backends.sampling import GREEDY
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.values import read_floats
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.experts.store import ExpertStore

TOKENS = random_tokens(70)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model_and_logits(request, tmp_path_factory):
    model = load_model(quick_model(tmp_path_factory.mktemp("cpu"), request.param))
    return model, reference_logits(model, TOKENS)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    return load_model(quick_model(tmp_path_factory.mktemp("cpu"), "qwen35moe", QuantType.Q8_0))


def step(backend, model, spans, tokens):
    draws, texts = [GREEDY] * len(tokens), [TOKENS] * len(spans)
    return runner_on(backend, model).start_step(spans, tokens, draws, texts)


def test_a_prompt_and_then_a_step_of_two_sequences(variant, model_and_logits):
    model, expected = model_and_logits
    with cpu_backend(whole_placement(model, 128, sequences=2)) as backend:
        assert logit_error(prompt_logits(backend, model, TOKENS[:66], 40), expected[:66]) < 1e-3
        spans = [Span(0, 3, [3], 1), Span(66, 4, [2, 0], 0)]
        result = step(backend, model, spans, TOKENS[:3] + TOKENS[66:])
        logits = np.array([result.logits(row) for row in range(7)])
        assert logit_error(logits[:3], expected[:3]) < 1e-3
        assert logit_error(logits[3:], expected[66:]) < 1e-3
        assert result.tokens() == logits.argmax(axis=1).tolist()


def test_logits_are_identical_from_the_smallest_pool_to_all_resident(variant, quantised):
    placement = whole_placement(quantised, 128)
    layers = expert_sets(placement)
    least, full = least_slot_bytes(layers, 1), full_slot_bytes(layers)
    results = set()
    for threads, slot_bytes in [(1, least), (2, full // 2), (3, full)]:
        with (
            closing(ExpertStore(layers, slot_bytes)) as store,
            cpu_backend(placement, threads, store) as backend,
        ):
            prompt = prompt_logits(backend, quantised, TOKENS, 40)
            last = step(backend, quantised, [Span(70, 1, [1, 0], 0)], [5]).logits(0)
            results.add(prompt.tobytes() + last.tobytes())
    assert len(results) == 1
    assert logit_error(prompt, reference_logits(quantised, TOKENS)) < 0.05


def test_a_pool_that_holds_one_layer_reads_each_expert_once_per_prompt(quantised):
    placement = whole_placement(quantised, 128)
    layers = expert_sets(placement)
    count = len(placement.moes[0].experts)
    with (
        closing(ExpertStore(layers, least_slot_bytes(layers, count))) as store,
        cpu_backend(placement, 2, store) as backend,
    ):
        prompt_logits(backend, quantised, random_tokens(128), 16)
        counters = store.counters()
    assert counters.disk_reads <= count * len(layers) < counters.ram_hits


def test_looking_ahead_changes_no_bit(quantised, monkeypatch):
    placement = whole_placement(quantised, 128)
    layers = expert_sets(placement)
    count = len(placement.moes[0].experts)
    guessed, results = [], set()
    original = ExpertStore.prefetch

    def recording(store, layer, experts):
        guessed.append(layer)
        original(store, layer, experts)

    monkeypatch.setattr(ExpertStore, "prefetch", recording)
    for prefetch in False, True:
        with (
            closing(ExpertStore(layers, least_slot_bytes(layers, 2 * count))) as store,
            closing(CpuBackend(placement, store, 2, prefetch=prefetch)) as backend,
        ):
            prompt = prompt_logits(backend, quantised, TOKENS, 40)
            last = step(backend, quantised, [Span(70, 1, [1, 0], 0)], [5]).logits(0)
        results.add(prompt.tobytes() + last.tobytes())
        # Once after the prompt's last chunk, and once in the step.
        assert guessed == (list(layers)[1:] * 2 if prefetch else [])
    assert len(results) == 1


def test_a_guess_is_the_routers_choice_with_the_most_weight_first(quantised):
    (moe,) = quantised.layers[0].moes
    x = np.random.default_rng(0).standard_normal((1, moe.width()), np.float32)
    logits = read_floats(moe.router.gate.weight) @ x[0]
    with cpu_backend(whole_placement(quantised, 128)) as backend:
        dispatch = backend.loaded.context.dispatch()
        guess = dispatch.guess(backend.loaded.moes[0]._moe(), Table(x), None)
    assert guess.tolist() == np.argsort(-logits)[: moe.top_k].tolist()


def test_two_backends_run_at_once(quantised):
    results = []

    def run():
        with cpu_backend(whole_placement(quantised, 128), 3) as backend:
            results.append(prompt_logits(backend, quantised, TOKENS, 7).tobytes())

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results[0] == results[1]
