"""One timed pass through the engine: prefill every prompt, then decode them in step."""

import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from headrace.arrays import Floats
from headrace.engine import Engine
from headrace.engine.requests import (
    Constraint,
    Event,
    Failed,
    Finished,
    Request,
    SamplingParams,
    Token,
)
from headrace.errors import InferenceError, RequestError
from headrace.experts.counters import TierCounters
from headrace.measure.records import Record
from headrace.measure.workload import Workload
from headrace.platform.processors import process_age_seconds

# Called on the engine's thread with the sequence, the step and that step's logits.
LogitsReader = Callable[[int, int, Floats], None]

# With a seed, no timing decides how the logits are rounded.
SEEDED_GREEDY = SamplingParams(seed=0)
_FIRST_PROMPT = range(8)


@dataclass(frozen=True)
class Timing(Record):
    """Times and counters run from the start of the pass. Step 0 is the prompt's own token."""

    step_ends_s: list[float]
    counters_at_decode_start: TierCounters
    counters_at_decode_end: TierCounters

    @property
    def prefill_s(self) -> float:
        return self.step_ends_s[0]

    @property
    def decode_s(self) -> float:
        return self.step_ends_s[-1] - self.step_ends_s[0]

    @property
    def decode_counters(self) -> TierCounters:
        return self.counters_at_decode_end - self.counters_at_decode_start


@dataclass(frozen=True)
class Pass:
    started: float  # `time.perf_counter()`
    timing: Timing
    drawn: list[list[int]]  # by sequence, then token
    decode_steps: int  # fewer than the tokens, where drafts were accepted
    drafted_tokens: int
    accepted_tokens: int


@dataclass
class _Reply:
    sequence: int
    read_logits: LogitsReader | None
    tokens: list[Token] = field(default_factory=list)
    ending: Finished | Failed | None = None
    done: threading.Event = field(default_factory=threading.Event)

    def listen(self, event: Event) -> None:
        # No queue: a thread woken for every token would compete with the engine for the GIL.
        if isinstance(event, Token):
            if self.read_logits and event.logits is not None:
                self.read_logits(self.sequence, len(self.tokens), event.logits)
                event.logits = None
            self.tokens.append(event)
        elif isinstance(event, Finished | Failed):
            self.ending = event
            self.done.set()

    def wait(self, tokens: int) -> Finished:
        self.done.wait()
        if isinstance(self.ending, Failed):
            raise self.ending.error
        if self.ending is None or len(self.tokens) != tokens:
            raise InferenceError(f"a measured reply ended at {len(self.tokens)} of {tokens} tokens")
        return self.ending


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """As in the server. Collecting all that was loaded would stall one pass by some 50 ms."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_frozen_heap()
def run_pass(
    engine: Engine,
    workload: Workload,
    ids: Sequence[Sequence[int]],
    *,
    sampling: SamplingParams = SEEDED_GREEDY,
    logprobs: int | None = None,
    constraint: Constraint | None = None,
    read_logits: LogitsReader | None = None,
) -> Pass:
    """Decode after each row's prompt. Without a `constraint`, the rest of the row is fed whatever
    is drawn: left alone, a real model repeats a few tokens, whose experts are always cached."""
    workload.require_room(engine.capacity.context)
    engine.require_room(workload.prompt + workload.decode)
    replies = [_Reply(sequence, read_logits) for sequence in range(len(ids))]
    requests = [
        Request(
            row[: workload.prompt],
            sampling,
            max_tokens=workload.decode + 1,
            constraint=constraint and constraint.fork(),
            logprobs=logprobs,
            forced=() if constraint else row[workload.prompt :],
            keep_logits=read_logits is not None,
            reuse=False,
        )
        for row in ids
    ]
    listeners = [reply.listen for reply in replies]
    started = time.perf_counter()
    engine.submit_all(list(zip(requests, listeners, strict=True)), in_step=True)
    stats = [reply.wait(workload.decode + 1).stats for reply in replies]

    steps = list(zip(*([token.time for token in reply.tokens] for reply in replies), strict=True))
    if workload.decode and min(steps[1]) < max(steps[0]):
        raise RequestError(f"{workload} tokens did not fit all at once; give a larger --context")
    step_ends = [round(max(step) - started, 7) for step in steps]
    # The first request spans the whole pass, and the last to be prefilled sees only decoding.
    whole = stats[0].prefill_counters + stats[0].decode_counters
    decode = min(stats, key=lambda one: one.decode_seconds).decode_counters
    drawn = [[token.drawn for token in reply.tokens] for reply in replies]
    decoding_from = max(steps[0])
    return Pass(
        started,
        Timing(step_ends, whole - decode, whole),
        drawn,
        decode_steps=len({moment for step in steps for moment in step if moment > decoding_from}),
        drafted_tokens=sum(one.drafted_tokens for one in stats),
        accepted_tokens=sum(one.accepted_tokens for one in stats),
    )


@_frozen_heap()
def seconds_to_append(engine: Engine, cached: Sequence[int], appended: Sequence[int]) -> float:
    """From sending a cached prompt with more tokens after it, to the reply's first token."""
    for prompt in (cached, [*cached, *appended]):
        reply, started = _Reply(0, None), time.perf_counter()
        engine.submit(Request(prompt, max_tokens=1), reply.listen)
        reply.wait(1)
    return round(reply.tokens[0].time - started, 7)


def seconds_to_first_token(engine: Engine) -> float:
    """Answer a very short prompt, and say how old the process then is."""
    run_pass(engine, Workload(len(_FIRST_PROMPT), decode=0), [list(_FIRST_PROMPT)])
    return round(process_age_seconds(), 2)
