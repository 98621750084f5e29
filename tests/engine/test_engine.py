"""The engine's promises to its callers, over a model that does no arithmetic."""

import threading
from dataclasses import replace
from itertools import count, groupby, takewhile

import numpy as np
import pytest
from support.engines import PATIENCE_SECONDS, NoRepeats, Reply, ask, ask_all
from support.scripted import FakeBackend, FakeStep, ScriptedEngine, hollow_model, small_capacity

from headrace.engine import Engine
from headrace.engine.core import EngineCore
from headrace.engine.model_runner import ModelRunner
from headrace.engine.request_state import RequestState
from headrace.engine.requests import (
    Failed,
    Progress,
    QueueFullError,
    Request,
    SamplingParams,
    Token,
)
from headrace.engine.sampling.sampler import Sampler
from headrace.errors import ContextLengthError, DeviceError, InferenceError, RequestError

VOCABULARY = 1000


def counting(prompt):
    return [(sum(prompt[-1:]) + 1 + index) % VOCABULARY for index in range(600)]


def prompt_of(length, first=0):
    return [(first + index) % VOCABULARY for index in range(length)]


@pytest.fixture
def engine():
    with ScriptedEngine(counting, VOCABULARY, hybrid=True) as engine:
        yield engine


class Gate:
    """Holds the engine inside its nth step or piece."""

    def __init__(self, backend, kind, nth=1):
        self.reached, self._opened = threading.Event(), threading.Event()
        self._kind, self._left = kind, nth
        backend.before = self

    def __call__(self, kind):
        self._left -= kind == self._kind
        if self._left == 0 and not self.reached.is_set():
            self.reached.set()
            assert self._opened.wait(PATIENCE_SECONDS)

    def __enter__(self):
        assert self.reached.wait(PATIENCE_SECONDS)

    def __exit__(self, *exception):
        self._opened.set()


def test_a_reply_ends_at_its_stop_token_or_its_limit(engine):
    stopped = ask(engine, Request([1, 2], stop_ids=frozenset({5})))
    assert isinstance(stopped.events[0], Progress)
    assert (stopped.ids, stopped.ending.reason) == ([3, 4, 5], "stop")
    limited = ask(engine, Request([1, 2], max_tokens=4))
    assert (limited.ids, limited.ending.reason) == ([3, 4, 5, 6], "length")
    assert ask(engine, Request([1, 2], max_tokens=0)).ids == []


def test_the_advertised_context_is_the_real_one():
    with ScriptedEngine(counting, VOCABULARY, context=512) as engine:
        replies = ask_all(engine, [Request(prompt_of(n, n)) for n in (500, 511, 512)])
        assert [len(reply.ids) for reply in replies] == [12, 1, 1]
        for length in (513, 5000):
            with pytest.raises(ContextLengthError, match=f"{length} tokens.*512"):
                engine.submit(Request(prompt_of(length)), Reply())


@pytest.mark.parametrize(
    "request_",
    [
        Request([]),
        Request([VOCABULARY]),
        Request([-1]),
        Request([1.5]),
        Request([1], forced=[VOCABULARY]),
        Request([1], SamplingParams(logit_bias={VOCABULARY: 1.0})),
        Request([1], max_tokens=-1),
        Request([1], logprobs=-1),
    ],
)
def test_a_bad_request_is_refused_with_its_whole_group(engine, request_):
    with pytest.raises(RequestError):
        engine.submit_all([(Request([1]), Reply()), (request_, Reply())])
    assert ask(engine, Request([1], max_tokens=1)).ids == [2]
    assert engine.status().totals.requests == 1


def test_a_pass_goes_through_one_layer_before_the_next(engine):
    ask(engine, Request(prompt_of(1301), max_tokens=1, reuse=False))
    passes = [
        [span for _, span in pieces] for _, pieces in groupby(engine.backend.pieces, lambda p: p[0])
    ]
    covered = [(spans[0].start, sum(span.length for span in spans)) for spans in passes]
    assert covered == [(0, 1024), (0, 1024), (1024, 276), (1024, 276)]


def test_the_passes_of_a_prompt_leave_no_snapshots_behind(engine):
    ask(engine, Request(prompt_of(4000), max_tokens=1))
    assert engine.status().state_slots.cached == 2  # before its last token, and after


def test_a_short_append_is_an_ordinary_step(engine):
    first = ask(engine, Request(prompt_of(100), max_tokens=3))
    engine.backend.pieces.clear()
    second = ask(engine, Request(prompt_of(100) + first.ids + [7, 8], max_tokens=1))
    assert second.stats.cached_tokens == 102
    assert engine.backend.pieces == []
    assert engine.backend.steps[-1][0].length == 3


def test_other_streams_go_on_during_a_long_prefill():
    with ScriptedEngine(counting, VOCABULARY, delay=0.01, pass_tokens=4096) as engine:
        streaming, long = Reply(), Reply()
        ticket = engine.submit(Request([1]), streaming)
        engine.submit(Request(prompt_of(3000), max_tokens=1), long)
        first_token = long.tokens[0].time
        ticket.cancel()
    prefill_began = first_token - long.stats.prefill_seconds
    assert sum(prefill_began < token.time < first_token for token in streaming.tokens) >= 8
    fractions = [event.fraction for event in long.events if isinstance(event, Progress)]
    assert len(fractions) > 1 and fractions == sorted(fractions)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_short_prompt_overtakes_long_ones(on_gpu):
    capacity = small_capacity()
    backend = FakeBackend(capacity, lambda past: np.eye(1, VOCABULARY, past[-1], np.float32)[0])
    runner = ModelRunner(hollow_model(VOCABULARY), capacity, backend, *[backend] * on_gpu)
    long, longer, short = Reply(), Reply(), Reply()
    with Engine(runner) as engine:
        gate = Gate(backend, "piece", nth=2)
        engine.submit(Request(prompt_of(3000), max_tokens=1), long)
        with gate:
            engine.submit(Request(prompt_of(900, 1), max_tokens=1), longer)
            engine.submit(Request(prompt_of(37, 500), max_tokens=1), short)
        assert short.ids == [536]
        assert short.tokens[0].time < long.tokens[0].time < longer.tokens[0].time
    steps_of_the_short = [8, 8, 8, 8, 5] if on_gpu else [1]
    assert [spans[0].length for spans in backend.steps] == [*steps_of_the_short, 1, 1]


def work_on_a_cpu(requests, arrivals=()):
    """Each step's and piece's kind and lengths. The `arrivals` come during the second."""
    capacity, work = small_capacity(8192, chunk=512, pass_tokens=2048), []

    def note(kind):
        work.append((kind, [backend.pieces[-1][1]] if kind == "piece" else None))
        if len(work) == 2:
            loop.queues.send([*map(engine_state, arrivals)])

    backend = FakeBackend(capacity, lambda past: np.zeros(VOCABULARY, np.float32), note)
    runner = ModelRunner(hollow_model(VOCABULARY, hybrid=True, layers=4), capacity, backend)
    loop = EngineCore(runner, job_turn_seconds=0)
    loop.queues.send([*map(engine_state, requests)])
    while loop.busy:
        loop.turn()
    steps = iter(backend.steps)
    return [(kind, [span.length for span in spans or next(steps)]) for kind, spans in work]


def engine_state(request):
    prompt = list(request.prompt)
    sampler = Sampler(request, prompt)
    return RequestState(request, [].append, sampler, prompt, len(prompt), request.max_tokens)


@pytest.mark.parametrize("tokens", [5, 37, 400])
def test_on_a_cpu_a_short_prompt_beside_a_long_one_takes_the_work_that_it_takes_alone(tokens):
    long, short = Request(prompt_of(3000), max_tokens=1), Request([7] * tokens, max_tokens=9)

    def until_first_token(work):
        pieces = [*takewhile(lambda each: each[0] == "piece", work)]
        return sum(length for _, (length,) in pieces), work[len(pieces)]

    beside = work_on_a_cpu([long], [short])[2:]
    assert until_first_token(beside) == until_first_token(work_on_a_cpu([short]))


def test_on_a_cpu_a_stream_waits_only_for_short_chunks():
    work = work_on_a_cpu([Request([7], max_tokens=200)], [Request(prompt_of(1025), max_tokens=1)])
    assert [lengths for kind, lengths in work if kind == "piece"] == [[128]] * 8 * 4


def test_short_prompts_at_most_double_a_long_ones_work():
    shorts = [Request([n] * 101, max_tokens=1) for n in range(1, 16)]
    work = work_on_a_cpu([Request(prompt_of(1025, 20), max_tokens=1)], shorts)
    pieces = [length for kind, (length, *_) in work if kind == "piece"]
    last_of_the_long = max(index for index, length in enumerate(pieces) if length != 100)
    assert pieces[:last_of_the_long].count(100) == 10 * 4


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("longest_pass", [128, 4096])
def test_a_client_that_keeps_giving_up_still_gets_its_answer(hybrid, longest_pass):
    """Each try has time for a third of the prompt."""
    with ScriptedEngine(counting, VOCABULARY, hybrid=hybrid, pass_tokens=longest_pass) as engine:
        tickets, pieces, cached = [], count(1), []

        def time_out(kind):
            if kind == "piece" and next(pieces) % 16 == 0:
                tickets[-1].cancel()

        engine.backend.before = time_out
        for _ in range(8):
            with engine._queues.lock:
                tickets.append(
                    engine.submit(Request(prompt_of(3000), max_tokens=1), reply := Reply())
                )
            cached.append(reply.stats.cached_tokens)
            if reply.ids:
                break
    assert reply.ids == [0]
    assert cached[1:] == sorted(set(cached[1:])) and (cached[1] > 0) == (longest_pass == 128)


def test_requests_in_step_get_their_first_tokens_together(engine):
    requests = [Request(prompt_of(n, n), max_tokens=5, reuse=False) for n in (3, 300, 1, 200)]
    replies = ask_all(engine, requests, in_step=True)
    assert len({reply.tokens[0].time for reply in replies}) == 1
    assert [len(spans) for spans in engine.backend.steps] == [4] * 5


def test_preempted_requests_finish_with_the_same_replies():
    with ScriptedEngine(counting, VOCABULARY, context=512, hybrid=True) as engine:
        prompts = [prompt_of(20, 100 * index) for index in range(4)]
        replies = ask_all(engine, [Request(prompt, max_tokens=300) for prompt in prompts])
        assert [reply.ids for reply in replies] == [counting(prompt)[:300] for prompt in prompts]
        assert 0 < engine.status().totals.preemptions < 10


@pytest.mark.parametrize("phase", ["piece", "step"])
def test_cancelling_stops_work_at_once_and_frees_memory(phase):
    with ScriptedEngine(counting, VOCABULARY, sequences=1, hybrid=True) as engine:
        running, queued, gate = Reply(), Reply(), Gate(engine.backend, phase, nth=3)
        tickets = [engine.submit(Request(prompt_of(900)), reply) for reply in (running, queued)]
        with gate:
            work = len(engine.backend.pieces) + len(engine.backend.steps)
            for ticket in tickets:
                ticket.cancel()
        assert running.ending.reason == queued.ending.reason == "cancelled"
        assert len(engine.backend.pieces) + len(engine.backend.steps) <= work + 1
        status = engine.status()
        assert (status.running, status.pages.active, status.state_slots.active) == (0, 0, 0)
        assert not engine.backend.prefills
        assert ask(engine, Request([1], max_tokens=2)).ids == [2, 3]


def test_the_queue_is_bounded_only_for_those_who_shed_load():
    with ScriptedEngine(counting, VOCABULARY, sequences=1) as engine:
        engine.max_waiting = 2
        replies, gate = [Reply() for _ in range(3)], Gate(engine.backend, "step")
        engine.submit_all((Request([1], max_tokens=1), reply) for reply in replies)
        with gate, pytest.raises(QueueFullError):
            assert (engine.status().running, engine.status().waiting) == (1, 2)
            engine.submit_all([(Request([1]), Reply())], shed_load=True)
        assert [reply.ids for reply in replies] == [[2]] * 3
        unbounded = ask_all(engine, [Request([1], max_tokens=1)] * 300)
        assert [reply.ids for reply in unbounded] == [[2]] * 300


def test_a_full_context_is_told_from_max_tokens():
    with ScriptedEngine(counting, VOCABULARY, context=64) as engine:
        endings = [ask(engine, Request(prompt_of(60), max_tokens=n)).ending for n in (4, 5, None)]
    assert {ending.reason for ending in endings} == {"length"}
    assert [ending.context_full for ending in endings] == [False, True, True]


def test_a_sequence_ends_at_the_trained_length():
    capacity = small_capacity(context=512)
    model = replace(hollow_model(VOCABULARY), trained_context=100)
    backend = FakeBackend(capacity, lambda past: np.zeros(VOCABULARY, np.float32))
    with Engine(ModelRunner(model, capacity, backend)) as engine:
        assert (engine.context, len(ask(engine, Request(prompt_of(90))).ids)) == (100, 10)
        with pytest.raises(ContextLengthError, match="trained on a context of 100"):
            engine.submit(Request(prompt_of(101)), Reply())


@pytest.mark.parametrize("then", ["resume", "cancel", "close"])
def test_a_paused_reply_gives_way_to_others(then):
    with ScriptedEngine(counting, VOCABULARY, sequences=1, hybrid=True) as engine:
        slow, gate = Reply(), Gate(engine.backend, "step", nth=5)
        ticket = engine.submit(Request([1], max_tokens=50), slow)
        with gate:
            ticket.pause()
        assert ask(engine, Request([7], max_tokens=2)).ids == [8, 9]
        assert engine.status().totals.generated_tokens == 5 + 2
        {"resume": ticket.resume, "cancel": ticket.cancel, "close": engine.close}[then]()
        assert slow.ids == list(range(2, 52 if then == "resume" else 7))


def test_numpy_numbers_are_numbers(engine):
    three = np.int64(3)
    sampling = SamplingParams(np.float32(0.5), top_k=three, seed=three, logit_bias={three: 1})
    reply = ask(engine, Request([1], sampling, max_tokens=three, logprobs=three))
    assert reply.ids == [2, 3, 4] and len(reply.tokens[0].logprobs.top) == 3


@pytest.mark.parametrize("phase", ["piece", "step"])
def test_one_failed_allocation_fails_one_request(engine, phase):
    calls = count()

    def fail_once(kind):
        if kind == phase and next(calls) == 2:
            raise MemoryError("CUDA out of memory.\nAdvice")

    engine.backend.before = fail_once
    request = Request(prompt_of(300), max_tokens=5)
    failure = ask(engine, request).ending
    assert str(failure.error) == "Inference failed with MemoryError: CUDA out of memory."
    assert ask(engine, request).ids == [300, 301, 302, 303, 304]
    assert engine.status().problem is None


def test_a_failed_device_is_reported_until_it_works_again(engine):
    def fail(kind):
        raise DeviceError("The GPU fell off the bus.")

    engine.backend.before = fail
    assert isinstance(ask(engine, Request([1])).ending.error, DeviceError)
    assert engine.status().problem == "The GPU fell off the bus."
    engine.backend.before = lambda kind: None
    ask(engine, Request([1], max_tokens=1))
    assert engine.status().problem is None


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail_only_their_request(engine, poison):
    healthy = engine.backend.logits_after
    engine.backend.logits_after = lambda past: healthy(past) + (poison if past[0] == 13 else 0)
    good, *bad = ask_all(
        engine,
        [
            Request([1], max_tokens=3),
            Request([13], max_tokens=3),
            Request([13, 14, 15], max_tokens=0, prompt_logprobs=0),
        ],
    )
    assert good.ids == [2, 3, 4]
    for reply in bad:
        assert "not finite" in str(reply.ending.error)
        assert not any(isinstance(event, Token) for event in reply.events)


def test_a_listener_that_raises_ends_its_own_request(engine):
    reply = Reply()

    def listener(event):
        reply(event)
        if isinstance(event, Token):
            raise RuntimeError("the event loop is closed")

    engine.submit(Request([1]), listener)
    assert isinstance(reply.ending, Failed)
    assert ask(engine, Request([1], max_tokens=1)).ids == [2]


def test_a_lost_page_is_found_by_the_idle_audit(engine):
    engine._core.scheduler.memory._free_pages.pop()
    ask(engine, Request([1], max_tokens=1))
    engine._thread.join(PATIENCE_SECONDS)
    assert "lost count of its pages" in engine.status().problem
    with pytest.raises(InferenceError):
        engine.submit(Request([1]), Reply())


class Panic(BaseException):
    """As a library written in Rust raises."""


@pytest.mark.parametrize("kind", [RuntimeError, Panic])
@pytest.mark.parametrize("where", ["release", "find_change"])
def test_an_engine_that_stops_answers_every_request(engine, monkeypatch, where, kind):
    """Here the request has left the scheduler, or its events have left the outbox."""

    def fail(*arguments, **options):
        if threading.current_thread() is engine._thread:
            raise kind("out of order")

    owner = engine._core.scheduler.memory if where == "release" else engine._queues
    monkeypatch.setattr(owner, where, fail)
    replies = ask_all(engine, [Request([1], max_tokens=1 + index) for index in range(20)])
    assert all("out of order" in str(reply.ending.error) for reply in replies)
    assert "out of order" in engine.status().problem
    with pytest.raises(InferenceError, match="out of order"):
        engine.submit(Request([1]), Reply())


def test_closing_cancels_what_runs_and_refuses_more():
    with ScriptedEngine(counting, VOCABULARY, delay=0.01) as engine:
        reply = Reply()
        engine.submit(Request([1]), reply)
        reply.until(Token)
    assert reply.ending.reason == "cancelled"
    refusals = []
    for _ in range(2):
        with pytest.raises(InferenceError, match="closed") as refusal:
            engine.submit(Request([1]), Reply())
        refusals.append(refusal.value)
    assert refusals[0] is not refusals[1]


def test_forced_tokens_become_the_history(engine):
    engine.backend.logits_after = lambda past: np.eye(1, VOCABULARY, past[-1] + 1, np.float32)[0]
    reply = ask(engine, Request([1], max_tokens=3, forced=[50, 60], keep_logits=True))
    assert [(token.drawn, token.id) for token in reply.tokens] == [(2, 50), (51, 60), (61, 61)]
    assert [token.logits.argmax() for token in reply.tokens] == [2, 51, 61]


def test_on_a_gpu_a_token_is_delivered_after_the_next_step_has_started():
    capacity = small_capacity()
    gpu = FakeBackend(capacity, lambda past: np.zeros(VOCABULARY, np.float32))
    reply, steps_started = Reply(), []

    def listener(event):
        if isinstance(event, Token):
            steps_started.append(len(gpu.steps))
        reply(event)

    host = FakeBackend(capacity, None)
    with Engine(ModelRunner(hollow_model(VOCABULARY), capacity, host, gpu)) as engine:
        engine.submit(Request([1], max_tokens=4), listener)
        assert len(reply.ids) == 4
    assert steps_started == [2, 3, 4, 4]


def test_on_a_gpu_a_grammar_works_only_while_a_step_runs(monkeypatch):
    capacity, log = small_capacity(), []
    gpu = FakeBackend(capacity, lambda past: np.zeros(VOCABULARY, np.float32), log.append)
    for owner, name in ((FakeStep, "tokens"), (NoRepeats, "allowed"), (NoRepeats, "advance")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *of, m=method: log.append(m.__name__) or m(*of))
    with Engine(ModelRunner(hollow_model(VOCABULARY), capacity, gpu, gpu)) as engine:
        assert ask(engine, Request([1], max_tokens=6, constraint=NoRepeats())).ids == [1, 0] * 3
    first, later = ["step", "allowed", "tokens"], ["step", "advance", "allowed", "tokens"]
    assert log == [*first, "advance", *first, *later * 4, "advance"]


def test_steps_planned_ahead_still_stop_at_once_for_a_stop_token_or_a_cancellation():
    capacity = small_capacity()
    gpu = FakeBackend(capacity, lambda past: np.eye(1, VOCABULARY, past[-1] + 1, np.float32)[0])
    with Engine(ModelRunner(hollow_model(VOCABULARY), capacity, gpu, gpu)) as engine:
        requests = [Request([1], stop_ids=frozenset({150})), Request([100], max_tokens=80)]
        stopped, limited = ask_all(engine, requests)
        assert (stopped.ids, limited.ids) == (list(range(2, 151)), list(range(101, 181)))
        assert len(gpu.steps) == 149

        reply, gate = Reply(), Gate(gpu, "step", nth=10)
        ticket = engine.submit(Request([500]), reply)
        with gate:
            ticket.cancel()
        assert reply.ids == list(range(501, 511))
