from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.engines import ask, ask_all, in_pairs
from support.forward import logit_error
from support.scripted import FakeBackend, hollow_model, small_capacity
from support.tiny_models import quick_model, random_tokens

from headrace.checkpoint import open_checkpoint
from headrace.engine import Engine, load
from headrace.engine.model_runner import ModelRunner
from headrace.engine.requests import Request, SamplingParams
from headrace.engine.speculative.lookup import Lookup
from headrace.engine.speculative.speculator import Speculator
from headrace.planner import EngineArgs


def test_lookup_prefers_the_longest_match_and_then_the_latest():
    assert Lookup().continuation([1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], 2) == ([4, 5], 3)
    assert Lookup().continuation([2, 3, 4, 2, 3, 6, 7, 2, 3], 2) == ([6, 7], 2)
    assert Lookup().continuation([7, 8, 7, 8], 5) == ([7, 8, 7, 8, 7], 2)
    assert Lookup().continuation([1, 2, 3, 2], 2) == ([], 0)
    assert Lookup().continuation([1], 2) == ([], 0)


def drafts_wrong_at(truth, place):
    """A `propose` that knows the future, and spoils one place of each draft."""

    def spoiled(generation, most):
        drafts = truth[generation.generated_tokens :][:most]
        return [token ^ (index == place) for index, token in enumerate(drafts)]

    def propose(self, room):
        return {generation: spoiled(generation, most) for generation, most in room.items()}

    return propose


@pytest.mark.parametrize("architecture", ["qwen35moe", "granitemoe"])
def test_rejection_at_any_place_leaves_no_trace(tmp_path, monkeypatch, architecture):
    checkpoint = open_checkpoint(quick_model(tmp_path, architecture))
    request = Request(random_tokens(50), max_tokens=33, keep_logits=True, reuse=False)
    with load(checkpoint, EngineArgs(device="cpu", threads=1, context=256)) as engine:
        plain = ask(engine, request)
    engine_args = EngineArgs(device="cpu", threads=1, context=256, speculate="lookup")
    with load(checkpoint, engine_args) as engine:
        most = 3 if engine.runner.states.unit_bytes else 7
        for place in range(most + 1):
            monkeypatch.setattr(Speculator, "propose", drafts_wrong_at(plain.ids, place))
            reply = ask(engine, request)
            assert reply.ids == plain.ids
            logits = [np.stack([token.logits for token in each.tokens]) for each in (reply, plain)]
            assert logit_error(*logits) < 1e-3
            assert reply.stats.accepted_tokens == 32 - -(-32 // (place + 1))


@pytest.mark.parametrize("architecture", ["qwen35moe", "granitemoe"])
def test_a_batch_of_penalties_grammars_logprobs_and_drafts_gives_each_its_own_reply(
    tmp_path, architecture
):
    def requests():
        few = dict.fromkeys(range(4, 7), 30.0)
        penalised = SamplingParams(1.0, 20, 0.95, presence_penalty=1.5, logit_bias=few, seed=1)
        kinds = [
            {"sampling": penalised},
            {"sampling": SamplingParams(logit_bias=few), "constraint": in_pairs(checkpoint)},
            {"sampling": SamplingParams(0.7, logit_bias=few, seed=2)},
        ]
        return [Request([4, 5, 6] * 4, max_tokens=60, logprobs=2, **kind) for kind in kinds]

    checkpoint = open_checkpoint(quick_model(tmp_path, architecture))
    engine_args = EngineArgs(device="cpu", threads=1, context=512, sequences=3, spare_states=12)
    with load(checkpoint, engine_args) as engine:
        alone = [ask(engine, request) for request in requests()]
    with load(checkpoint, replace(engine_args, speculate="lookup")) as engine:
        together = ask_all(engine, requests())
    assert together[1].ids[::2] == [4] * 30
    assert any(each.stats.accepted_tokens < each.stats.drafted_tokens for each in together)
    for reply, expected in zip(together, alone, strict=True):
        assert reply.ids == expected.ids
        assert reply.stats.accepted_tokens > 0
        logprobs = ([token.logprobs.logprob for token in each.tokens] for each in (reply, expected))
        np.testing.assert_allclose(*logprobs, atol=0.02)


def test_sampling_keeps_its_distribution():
    """Three-token replies of a Markov chain, against their exact probabilities."""
    chain = np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.5, 0.25, 0.25]])
    prompt = [token for triple in product(range(3), repeat=3) for token in (*triple, 0)]
    capacity = small_capacity(context=128, sequences=1)
    backend = FakeBackend(capacity, lambda past: np.log(chain[past[-1]], dtype=np.float32))
    runner = ModelRunner(hollow_model(3, layers=1), capacity, backend)
    with Engine(runner, speculator=Speculator("lookup", 3)) as engine:
        samples = 1500
        replies = ask_all(
            engine, [Request(prompt, SamplingParams(1.0, seed=s), 3) for s in range(samples)]
        )
        totals = engine.status().totals
    assert samples / 10 < totals.accepted_tokens < totals.drafted_tokens - samples / 10
    seen = Counter(tuple(reply.ids) for reply in replies)
    expected = {
        (a, b, c): samples * chain[0, a] * chain[a, b] * chain[b, c]
        for a, b, c in product(range(3), repeat=3)
    }
    chi_square = sum((seen[reply] - count) ** 2 / count for reply, count in expected.items())
    assert chi_square < 54.05  # the 99.9th percentile with 26 degrees of freedom
