"""Random traffic through the step loop, turn by turn, with the books audited after each.

The fake model's logits are a hash of the whole history as read from its pages and state slots, so
any wrong page, slot or position changes a reply.
"""

import random
from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.engines import NoRepeats
from support.scripted import FakeBackend, hollow_model, small_capacity

from headrace.backends.sampling import adjusted_logits, draw_token, logprobs_of
from headrace.engine.core import EngineCore
from headrace.engine.model_runner import ModelRunner
from headrace.engine.request_state import RequestState
from headrace.engine.requests import Failed, Finished, PromptScores, Request, SamplingParams, Token
from headrace.engine.sampling.sampler import Sampler
from headrace.engine.speculative.speculator import Speculator

VOCABULARY = 3  # so that replies repeat themselves, and lookup drafts are often right
CONTEXT = 256
STEMS = [random.Random(seed).choices(range(VOCABULARY), k=CONTEXT) for seed in range(3)]


def logits_after(history):
    code = hash(tuple(history))
    return np.array([(code >> 8 * token) % 256 / 64 for token in range(VOCABULARY)], np.float32)


def expected_reply(request, length):
    """Each token, and its logprobs if they are wanted."""
    request = replace(request, constraint=request.constraint and NoRepeats())
    history, sampler = list(request.prompt), Sampler(request, request.prompt)
    for index in range(length):
        logits = logits_after(history)
        (adjustment,) = sampler.adjustments(0, ())
        token = draw_token(adjusted_logits(logits, adjustment), sampler.draw(index))
        token = request.forced[index] if index < len(request.forced) else token
        yield token, request.logprobs and logprobs_of(logits, token, request.logprobs)
        history.append(token)
        sampler.advance(token)


LENGTHS = [1, 2, 9, 40, 55, 60, 63, 64, 65, 120, 128, 129, 190, 255, 256]


class Traffic:
    def __init__(self, capacity, hybrid, speculate, on_gpu):
        self.calls_until_fault = 0
        self.most_jobs = 1 if on_gpu else 2
        self.backend = FakeBackend(capacity, logits_after, self.maybe_fail)
        runner = ModelRunner(
            hollow_model(VOCABULARY, hybrid),
            capacity,
            self.backend,
            *[self.backend] * on_gpu,
        )
        speculator = Speculator(speculate, 3) if speculate else None
        # With no time allowed, a job's turn is about one piece.
        self.loop = EngineCore(runner, speculator, job_turn_seconds=0)
        self.events = {}
        self.cancelled = set()

    def maybe_fail(self, kind):
        self.calls_until_fault -= 1
        if self.calls_until_fault == 0:
            raise MemoryError("injected")

    def submit(self, rng, lengths):
        """A prompt that shares a stem with others, or goes on from an earlier reply."""
        if self.events and rng.random() < 0.3:
            base = rng.choice(list(self.events)).tokens
        else:
            base = rng.choice(STEMS)[: rng.choice(lengths)]
        prompt = (base + rng.choices(range(VOCABULARY), k=rng.choice([0, 3, 20])))[:CONTEXT]
        constraint = NoRepeats() if rng.random() < 0.3 else None
        penalty = {"frequency_penalty": rng.choice([0, 0.3]), "repeat_last_n": 9}
        request = Request(
            prompt,
            SamplingParams(rng.choice([0.0, 1.0]), seed=rng.randrange(2), **penalty),
            constraint=constraint,
            logprobs=rng.choice([None, 2]),
            forced=() if constraint else rng.choice(STEMS)[: rng.choice([0, 0, 8])],
            snapshots=rng.sample(LENGTHS, rng.randrange(4)),
            reuse=rng.random() < 0.85,
            keep_prompt_logits=rng.random() < 0.1,
        )
        max_tokens, in_step = rng.choice([0, 1, 10, 70, 130]), rng.random() < 0.3
        events = []
        max_tokens = min(max_tokens, max(1, CONTEXT - len(prompt)))
        sampler = Sampler(request, prompt)
        generation = RequestState(
            request, events.append, sampler, list(prompt), len(prompt), max_tokens, in_step
        )
        self.events[generation] = events
        self.loop.queues.send([generation])

    def cancel(self, rng):
        if self.events:
            generation = rng.choice(list(self.events))
            self.cancelled.add(generation)
            self.loop.queues.end(generation, "cancelled")

    def turn(self):
        self.loop.turn()
        self.loop.queues.deliver()
        scheduler = self.loop.scheduler
        scheduler.memory.audit(scheduler.running)
        assert not self.cancelled & {*scheduler.running, *scheduler.waiting}
        assert len(self.backend.prefills) <= len(scheduler.jobs) <= self.most_jobs

    def check(self, generation, events):
        *body, ending = events
        assert not any(isinstance(each, Finished | Failed) for each in body)
        request = generation.request
        reply = [(each.id, each.logprobs) for each in body if isinstance(each, Token)]
        assert reply == list(expected_reply(request, len(reply)))
        scores = [row for e in body if isinstance(e, PromptScores) for row in e.logits]
        for position, row in enumerate(scores):
            assert np.array_equal(row, logits_after(request.prompt[: position + 1]))
        if isinstance(ending, Failed):
            assert "injected" in str(ending.error)
        elif generation not in self.cancelled:
            assert len(reply) == generation.max_tokens == ending.stats.generated_tokens
            assert len(scores) == (len(request.prompt) - 1) * request.keep_prompt_logits

    def play(self, rng):
        # Short prompts get in together, and then outgrow the pages.
        lengths = rng.choice([LENGTHS, LENGTHS[:4]])
        for _ in range(30):
            match rng.choices(["submit", "turns", "cancel", "break"], [10, 10, 2, 1])[0]:
                case "submit":
                    self.submit(rng, lengths)
                case "cancel":
                    self.cancel(rng)
                case "break":
                    self.calls_until_fault = rng.randrange(1, 20)
                case "turns":
                    for _ in range(rng.choice([1, 3, 30])):
                        self.turn()
        for _ in range(10_000):
            if not self.loop.busy:
                return
            self.turn()
        raise AssertionError("the loop is stuck")


@pytest.mark.parametrize("examples", [30, pytest.param(500, marks=pytest.mark.slow)])
def test_any_traffic_gets_the_replies_of_a_fresh_engine(examples):
    exercised = Counter()

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(
        rng=st.randoms(use_true_random=True),
        hybrid=st.booleans(),
        on_gpu=st.booleans(),
        speculate=st.sampled_from([None, "lookup"]),
        pages=st.sampled_from([4, 5, 7, 20]),
        sequences=st.sampled_from([4, 3, 2, 1]),
        spare_states=st.sampled_from([4, 0, 1, 12]),
        ram_slots=st.sampled_from([0, 1, 6]),
        step_rows=st.sampled_from([4, 32]),
    )
    def check(rng, hybrid, on_gpu, speculate, pages, sequences, spare_states, ram_slots, step_rows):
        sizes = {"pages": pages, "state_slots": sequences + spare_states, "step_rows": step_rows}
        sizes["ram_state_slots"] = ram_slots
        capacity = small_capacity(CONTEXT, sequences, chunk=50, pass_tokens=100, **sizes)
        traffic = Traffic(capacity, hybrid, speculate, on_gpu)
        traffic.play(rng)
        scheduler = traffic.loop.scheduler
        assert scheduler.memory.page_usage().active == scheduler.memory.slot_usage().active == 0
        for generation, events in traffic.events.items():
            traffic.check(generation, events)
        exercised.update(asdict(traffic.loop.totals) | {"preemptions": scheduler.preemptions})

    check()
    assert min(exercised.values()) > 0, exercised
