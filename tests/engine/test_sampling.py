import math

import numpy as np
import pytest
from support.engines import ask, ask_all
from support.scripted import FakeBackend, FakeStep, hollow_model, small_capacity

from headrace.backends.cpu.sampler import HostSampler
from headrace.backends.sampling import draw_token
from headrace.engine import Engine
from headrace.engine.model_runner import ModelRunner
from headrace.engine.requests import PromptScores, Request, SamplingParams
from headrace.engine.sampling.sampler import logprobs_of
from headrace.errors import RequestError

LOGITS = np.array([3.0, 2.5, 1.0, -1.0, -1.5], np.float32)
LOGPROBS = LOGITS - np.log(np.exp(LOGITS).sum())


@pytest.fixture
def engine():
    """Its logits are the same after any text."""
    capacity = small_capacity()
    backend = FakeBackend(capacity, lambda history: LOGITS)
    with Engine(ModelRunner(hollow_model(len(LOGITS), layers=1), capacity, backend)) as engine:
        yield engine


def reply(engine, prompt=(4,), max_tokens=6, constraint=None, **sampling):
    return ask(
        engine, Request(prompt, SamplingParams(**sampling), max_tokens, constraint=constraint)
    )


def test_penalties(engine):
    assert reply(engine, presence_penalty=2.1).ids == [0, 1, 2, 0, 0, 0]
    assert reply(engine, frequency_penalty=1.2).ids == [0, 1, 0, 1, 2, 0]
    assert reply(engine, [0], repetition_penalty=4).ids == [1, 2, 0, 0, 0, 0]
    assert reply(engine, [0], presence_penalty=2.1).ids[0] == 0


def test_penalties_look_back_only_as_far_as_asked(engine):
    assert reply(engine, presence_penalty=2.1, repeat_last_n=1).ids == [0, 1, 0, 1, 0, 1]
    assert reply(engine, [0, 1, 4], repetition_penalty=4, repeat_last_n=2).ids == [0, 1, 2] * 2
    assert reply(engine, presence_penalty=2.1, repeat_last_n=0).ids == [0] * 6


def test_the_repetition_penalty_lowers_negative_logits_too(engine):
    bans = dict.fromkeys([0, 1, 2], -math.inf)
    assert reply(engine, [3], 1, repetition_penalty=2, logit_bias=bans).ids == [4]


def test_extreme_settings_neither_overflow_nor_fail(engine):
    assert reply(engine, logit_bias={3: 1e300}, temperature=1).ids == [3] * 6
    assert reply(engine, [2], repetition_penalty=1e-300).ids == [2] * 6
    assert reply(engine, temperature=1e-300).ids == [0] * 6
    assert reply(engine, temperature=1, top_p=0).ids == [0] * 6


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_k": -2},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"presence_penalty": math.inf},
        {"logit_bias": {1: math.nan}},
        {"seed": 0.5},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        SamplingParams(**setting)


class Masks:
    def __init__(self, *masks):
        self.masks, self.seen = masks, []

    def allowed(self):
        mask = self.masks[len(self.seen)]
        return (
            None if mask is None else np.array([sum(b << i for i, b in enumerate(mask))], np.uint32)
        )

    def advance(self, token):
        self.seen.append(token)


def test_a_constraint_masks_each_token_in_turn(engine):
    constraint = Masks([0, 0, 0, 1, 1], None, [0, 0, 1], [0, 1, 0, 0, 0, 1, 1], [1, 1])
    assert reply(engine, max_tokens=5, constraint=constraint).ids == [3, 0, 2, 1, 0]
    assert constraint.seen == [3, 0, 2, 1, 0]
    assert "no token" in str(reply(engine, constraint=Masks([0] * 5)).ending.error)


def test_plain_sampling_never_reads_the_logits(engine, monkeypatch):
    monkeypatch.setattr(FakeStep, "tokens", lambda step: [1] * len(step.draws))
    monkeypatch.delattr(FakeStep, "logits")
    assert reply(engine, temperature=0.7, top_k=3, top_p=0.9, min_p=0.1).ids == [1] * 6


def test_a_seed_gives_one_reply_alone_or_in_a_batch(engine):
    requests = [Request([4], SamplingParams(1.5, seed=seed), 40) for seed in (0, 1, -2, 2**70 + 5)]
    alone = [ask(engine, request).ids for request in requests]
    assert [each.ids for each in ask_all(engine, requests)] == alone
    assert len({tuple(ids) for ids in alone}) == len(requests)
    assert reply(engine, max_tokens=40, temperature=1.5, seed=0, logit_bias={0: 0}).ids == alone[0]
    for seed in None, -1:
        unseeded = [reply(engine, max_tokens=40, temperature=1.5, seed=seed).ids for _ in range(2)]
        assert unseeded[0] != unseeded[1]


def test_logprobs_are_the_models_own(engine):
    sampling = SamplingParams(temperature=0.5, logit_bias={2: 100})
    answer = ask(engine, Request([0, 3, 1], sampling, 1, logprobs=2, prompt_logprobs=9))
    (token,) = answer.tokens
    assert (token.id, token.logprobs.logprob) == (2, pytest.approx(LOGPROBS[2]))
    np.testing.assert_allclose(token.logprobs.top, [(0, LOGPROBS[0]), (1, LOGPROBS[1])], 1e-5)
    (scores,) = [event for event in answer.events if isinstance(event, PromptScores)]
    assert scores.start == 1
    assert [entry.logprob for entry in scores.logprobs] == pytest.approx(LOGPROBS[[3, 1]])
    assert len(scores.logprobs[0].top) == len(LOGITS)


@pytest.mark.parametrize("alternatives", [1, 5, 12, 13, 4000])
def test_the_likeliest_tokens_are_those_of_a_full_sort(alternatives):
    logits = np.random.default_rng(0).standard_normal(3001, np.float32).round(1)
    logits[-3:] = 9
    expected = sorted(range(len(logits)), key=lambda token: -logits[token])[:alternatives]
    assert [token for token, _ in logprobs_of(logits, 0, alternatives).top] == expected


def test_adjusted_logits_give_the_same_reply_with_either_sampler():
    logits = np.random.default_rng(0).standard_normal(3001, np.float32)
    capacity, replies = small_capacity(), []
    for draw in draw_token, HostSampler(len(logits)):
        backend = FakeBackend(capacity, lambda history: logits)
        runner = ModelRunner(
            hollow_model(len(logits), layers=1), capacity, backend, draw_on_host=draw
        )
        with Engine(runner) as engine:
            settings = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.5, "seed": 1}
            replies.append(reply(engine, max_tokens=40, **settings).ids)
    assert replies[0] == replies[1] and len(set(replies[0])) > 30
