"""However a model is laid over backends and a prompt is cut, the logits are the same."""

import numpy as np
import pytest
from support.engines import ask, ask_all, reference_runner
from support.forward import logit_error, reference_logits
from support.tiny_models import load_model, quick_model, random_tokens

from headrace.engine import Engine
from headrace.engine.requests import Request

ROUNDING = 1e-3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(quick_model(tmp_path_factory.mktemp("hybrid"), "qwen35moe"))


@pytest.mark.parametrize("host_layers", [None, 0, 1, 4])
def test_prefill_decode_and_reuse_match_one_plain_pass(model, host_layers):
    tokens = random_tokens(100)
    expected = reference_logits(model, tokens)
    with Engine(
        reference_runner(model, host_layers, context=128, chunk=24, pass_tokens=48)
    ) as engine:
        assert logit_error(engine.logits(tokens), expected) < ROUNDING
        ask(engine, Request([*tokens[:70], 0, 0, 0], max_tokens=1, snapshots=[70]))
        reply = ask(
            engine, Request(tokens[:90], max_tokens=11, forced=tokens[90:], keep_logits=True)
        )
    assert reply.stats.cached_tokens == 70
    assert logit_error(np.stack([token.logits for token in reply.tokens]), expected[89:]) < ROUNDING


def test_sequences_in_one_batch_do_not_affect_each_other(model):
    requests = [
        Request(random_tokens(length, seed=length), max_tokens=6, keep_logits=True, reuse=False)
        for length in (1, 5, 40, 70)
    ]
    with Engine(reference_runner(model, context=512)) as engine:
        for together, request in zip(ask_all(engine, requests), requests, strict=True):
            alone = ask(engine, request)
            logits = [np.stack([token.logits for token in r.tokens]) for r in (together, alone)]
            assert logit_error(*logits) < ROUNDING
