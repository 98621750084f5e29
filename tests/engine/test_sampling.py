import math
from collections import Counter

import numpy as np
import pytest
from support.engines import ask, ask_all
from support.scripted import FakeBackend, FakeStep, hollow_model, small_capacity

from headrace.backends.sampling import SamplingMetadata, adjusted_logits, draw_token, logprobs_of
from headrace.engine import Engine
from headrace.engine.model_runner import ModelRunner
from headrace.engine.requests import PromptScores, Request, SamplingParams
from headrace.engine.sampling.sampler import Sampler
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
    ending = Request([4], stop_ids=frozenset({1}), constraint=Masks([0, 1]))
    assert ask(engine, ending).ids == [1]
    assert "no token" in str(reply(engine, constraint=Masks([0] * 5)).ending.error)


def test_no_way_of_sampling_reads_the_logits_back(engine, monkeypatch):
    monkeypatch.delattr(FakeStep, "logits")
    sampling = SamplingParams(0.7, top_k=1, presence_penalty=9, logit_bias={0: -50})
    request = Request([4], sampling, 2, constraint=Masks([1, 1, 1], [1, 1, 0, 1]), logprobs=2)
    assert ask(engine, request).ids == [1, 3]


def test_a_failing_constraint_fails_only_its_request(engine):
    requests = [Request([4], max_tokens=3, constraint=each) for each in (Masks([1]), None)]
    broken, plain = ask_all(engine, requests)
    assert "IndexError" in str(broken.ending.error) and plain.ids == [0, 0, 0]


def test_min_tokens_holds_back_the_stop_tokens(engine):
    assert ask(engine, Request([4], stop_ids=frozenset({0, 1}), min_tokens=3)).ids == [2, 2, 2, 0]


def test_bad_words_never_appear(engine):
    assert ask(engine, Request([0], max_tokens=3, bad_words=[[0]])).ids == [1, 1, 1]
    words = [[0, 0], [0, 1, 0]]
    assert ask(engine, Request([0], max_tokens=6, bad_words=words)).ids == [0, 1, 1, 0, 1, 1]


def dry_by_definition(history, sampling, breakers):
    penalties = {}
    history = history[-sampling.dry_penalty_last_n :]
    for at, token in enumerate(history):
        length = 0
        while length < at and history[at - 1 - length] == history[-1 - length] not in breakers:
            length += 1
        if length >= sampling.dry_allowed_length and token not in breakers:
            excess = length - sampling.dry_allowed_length
            penalty = sampling.dry_multiplier * sampling.dry_base**excess
            penalties[token] = max(penalty, penalties.get(token, 0))
    return penalties


@pytest.mark.parametrize("seed", range(8))
def test_edits_are_those_of_the_whole_history_after_any_drafts(seed):
    rng = np.random.default_rng(seed)
    window, breakers = int(rng.integers(1, 40)), frozenset({3})
    sampling = SamplingParams(
        repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={1: 2.0},
        repeat_last_n=window, dry_multiplier=0.8, dry_allowed_length=1 + seed % 3,
        dry_penalty_last_n=2 * window,
    )  # fmt: skip
    tokens = rng.choice(5, 80, p=[0.5, 0.3, 0.1, 0.05, 0.05]).tolist()
    sampler = Sampler(Request(tokens[:20], sampling, dry_breakers=breakers), tokens[:20])
    for end in range(20, 80):
        drafts = rng.integers(0, 5, 2).tolist()
        for count, adjustment in enumerate(sampler.adjustments(0, drafts)):
            history = tokens[:end] + drafts[:count]
            expected = LOGITS.astype(np.float64)
            for token in set(history[-window:]):
                expected[token] *= 1 / 1.5 if LOGITS[token] > 0 else 1.5
            for token, times in Counter(history[20:][-window:]).items():
                expected[token] -= 0.5 + 0.25 * times
            for token, penalty in dry_by_definition(history, sampling, breakers).items():
                expected[token] -= penalty
            expected[1] += 2
            np.testing.assert_allclose(adjusted_logits(LOGITS, adjustment), expected, 1e-5, 1e-5)
        sampler.advance(tokens[end])


@pytest.mark.parametrize(
    ("setting", "survivors"),
    [
        # The entropy is 1.39, and the tokens' surprises are 0.92, 1.20, 1.90, 2.30 and 3.00.
        ({"typical_p": 0.25}, {1}),
        ({"typical_p": 0.4}, {0, 1}),
        ({"typical_p": 0.75}, {0, 1, 2}),
        ({"top_n_sigma": 1.0}, {0, 1}),  # sigma is 0.75
        ({"top_n_sigma": 2.0}, {0, 1, 2, 3}),
        ({"xtc_threshold": 0.12}, {2, 3, 4}),
        ({"xtc_threshold": 0.35}, {0, 1, 2, 3, 4}),
        ({"xtc_threshold": 0.5}, {0, 1, 2, 3, 4}),
    ],
)
def test_a_filter_keeps_what_its_definition_says(setting, survivors):
    logits = np.log([0.4, 0.3, 0.15, 0.1, 0.05], dtype=np.float32)
    draws = (SamplingMetadata(1.0, uniform=step / 100, **setting) for step in range(100))
    assert {draw_token(logits, draw) for draw in draws} == survivors


@pytest.mark.parametrize(("last", "shares"), [(0.5, [64, 36]), (2, [54, 46]), (1e-5, [100])])
def test_the_last_temperature_weighs_only_what_the_filters_leave(last, shares):
    logits = np.log([0.4, 0.3, 0.15, 0.1, 0.05], dtype=np.float32)
    sampling = SamplingParams(last, top_p=0.6, temperature_last=True)
    draw = Sampler(Request([1], sampling), [1]).draw(0)
    drawn = [draw_token(logits, draw._replace(uniform=(step + 0.5) / 100)) for step in range(100)]
    assert np.bincount(drawn).tolist() == shares


def test_xtc_excludes_as_often_as_asked(engine):
    """Of two tokens that are left, it then takes the less likely."""
    settings = {"temperature": 1, "top_k": 2, "xtc_threshold": 0.3, "seed": 0}
    shares = [
        reply(engine, max_tokens=400, xtc_probability=chance, **settings).ids.count(0) / 400
        for chance in (0, 0.5, 1)
    ]
    assert shares == pytest.approx([0.62, 0.31, 0], abs=0.07)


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
