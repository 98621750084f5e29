"""Running a planned step, and turning its rows into tokens."""

from dataclasses import dataclass
from functools import cache, partial
from time import perf_counter

from headrace.backends.protocol import Span, Step
from headrace.backends.sampling import GREEDY, NOT_FINITE, SamplingMetadata
from headrace.engine.model_runner import ModelRunner
from headrace.engine.queues import Queues, as_user_error
from headrace.engine.request_state import Moment, RequestState
from headrace.engine.requests import Token
from headrace.engine.sampling.sampler import logprobs_of, not_finite_error
from headrace.engine.scheduler import Scheduler
from headrace.engine.speculative.speculator import Speculator
from headrace.engine.status import Totals

_MOST_STEPS_AHEAD = 64  # in a row, so that the status is still taken now and then


@dataclass(frozen=True, slots=True)
class _NextStep:
    """The step after the running one, provided that it draws none of `endings`."""

    spans: list[Span]
    draws: list[SamplingMetadata]
    endings: set[int]


class Stepper:
    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        speculator: Speculator | None,
        queues: Queues,
        totals: Totals,
    ) -> None:
        self.seconds = 0.0  # of the latest step
        self.prefilled_tokens = 0
        self._runner = runner
        self._scheduler = scheduler
        self._speculator = speculator
        self._queues = queues
        self._totals = totals

    def run(self, generations: list[RequestState], spans: list[Span]) -> None:
        """Afterwards each generation has advanced, or has an outcome."""
        on_gpu = self._runner.gpu is not None
        if not on_gpu:
            self._queues.deliver()  # a CPU computes inside `start_step`, so listeners go first
        began = perf_counter()
        drafts = self._draft(generations[0], spans)
        step = self._runner.start_step(spans, *_rows(generations, spans, drafts))
        if on_gpu and not self._speculator:
            step, spans = self._keep_gpu_busy(generations, spans, step)
        self._queues.deliver()
        drawn = step.tokens()
        now = perf_counter()
        self.seconds = now - began

        if drafts:
            self._verify(generations[0], drafts, step, drawn, now)
        else:
            self._advance(generations, spans, step, drawn, now)
        if self._speculator:
            self._speculator.read_step(generations, spans, step, self.seconds)
        self._note_prompts(generations, spans, now)

    def _keep_gpu_busy(
        self, generations: list[RequestState], spans: list[Span], step: Step
    ) -> tuple[Step, list[Span]]:
        """The GPU idles from a step's end to the next one's start. So while decoding is
        uneventful, plan each step during the one before, and keep its books during the next.

        Returns the last step started, whose tokens have not been taken.
        """
        for _ in range(_MOST_STEPS_AHEAD):
            self._queues.deliver()
            ahead = self._plan_ahead(generations)
            if ahead is None:
                break
            drawn = step.tokens()
            now = perf_counter()
            if self._queues.news or not ahead.endings.isdisjoint(drawn):
                break
            spans = ahead.spans
            step = self._runner.start_step(spans, drawn, ahead.draws)
            for generation, token in zip(generations, drawn, strict=True):
                generation.computed += 1
                self._append(generation, Token(token, token, now))
        return step, spans

    def _plan_ahead(self, generations: list[RequestState]) -> _NextStep | None:
        if not self._scheduler.steady:
            return None
        ahead = _NextStep([], [], {NOT_FINITE})
        for generation in generations:
            position, index = len(generation.tokens), generation.generated_tokens + 1
            uneventful = (
                generation.decoding and generation.sampler.plain and index < generation.max_tokens
            )
            if not (uneventful and self._scheduler.memory.grow(generation, position + 1)):
                return None
            ahead.spans.append(Span(position, 1, generation.pages, generation.state))
            ahead.draws.append(generation.sampler.draw(index))
            ahead.endings.update(generation.request.stop_ids)
        return ahead

    def _draft(self, generation: RequestState, spans: list[Span]) -> list[int]:
        """Widen a lone sequence's span by some guesses. A batch has no idle time to fill."""
        if not (self._speculator and len(self._scheduler.running) == 1 and generation.decoding):
            return []
        memory = self._scheduler.memory
        most = min(
            self._speculator.most_drafts,
            generation.max_tokens - generation.generated_tokens - 1,
            memory.longest_trail - 1,
        )
        if most < 1 or not memory.grow(generation, len(generation.tokens) + most):
            return []
        drafts = self._speculator.propose(generation, most)
        if drafts:
            length = 1 + len(drafts)
            trail = memory.lend_trail(generation, length)
            spans[0] = Span(generation.computed, length, generation.pages, generation.state, trail)
        return drafts

    def _advance(
        self,
        generations: list[RequestState],
        spans: list[Span],
        step: Step,
        drawn: list[int],
        now: float,
    ) -> None:
        row = -1
        for generation, span in zip(generations, spans, strict=True):
            row += span.length
            generation.computed += span.length
            if generation.computed == len(generation.tokens):
                self._take(generation, step, row, drawn[row], now)

    def _verify(
        self,
        generation: RequestState,
        drafts: list[int],
        step: Step,
        drawn: list[int],
        now: float,
    ) -> None:
        """A draft stands only if it is the very token that was drawn at its place, so the reply
        is the one that plain decoding gives, at any temperature."""
        accepted = 0
        while True:
            generation.computed += 1
            self._take(generation, step, accepted, drawn[accepted], now)
            if generation.outcome or generation.tokens[-1:] != drafts[accepted : accepted + 1]:
                break
            accepted += 1
        self._scheduler.memory.settle_trail(generation, accepted)
        for tally in (generation, self._totals):
            tally.drafted_tokens += len(drafts)
            tally.accepted_tokens += accepted

    def _take(self, generation: RequestState, step: Step, row: int, drawn: int, now: float) -> None:
        """Add one token to a reply, or give the generation its outcome."""
        if drawn == NOT_FINITE:
            generation.outcome = not_finite_error()
            return
        if not generation.max_tokens:
            generation.outcome = "length"
            return
        token = Token(drawn, drawn, now)
        if not generation.sampler.plain:
            try:
                self._refine(generation, token, step, row)
            except Exception as error:
                generation.outcome = as_user_error(error)
                return
        self._append(generation, token)

    def _append(self, generation: RequestState, token: Token) -> None:
        generation.tokens.append(token.id)
        generation.last_token_time = token.time
        self._totals.generated_tokens += 1
        self._queues.post(generation, token)
        if token.id in generation.request.stop_ids:
            generation.outcome = "stop"
        elif generation.generated_tokens == generation.max_tokens:
            generation.outcome = "length"

    def _refine(self, generation: RequestState, token: Token, step: Step, row: int) -> None:
        request, index = generation.request, generation.generated_tokens
        read_logits = cache(partial(step.logits, row))
        draw_token = self._runner.draw_on_host
        token.drawn = generation.sampler.redraw(read_logits, index, token.drawn, draw_token)
        token.id = int(request.forced[index]) if index < len(request.forced) else token.drawn
        if request.logprobs is not None:
            token.logprobs = logprobs_of(read_logits(), token.id, request.logprobs)
        if request.keep_logits:
            token.logits = read_logits().copy()
        generation.sampler.advance(token.id)

    def _note_prompts(self, generations: list[RequestState], spans: list[Span], now: float) -> None:
        """Snapshots and first tokens need the backends, so they wait until the step is read."""
        moment = None
        for generation, span in zip(generations, spans, strict=True):
            if (slot := generation.snapshots.get(generation.computed)) is not None:
                self._runner.copy_state(generation.state, slot)
                self._scheduler.publish(generation)
            if generation.first_token is None:
                self.prefilled_tokens += span.length
                if generation.generated_tokens:
                    moment = moment or Moment(now, self._runner.counters())
                    generation.first_token, generation.in_step = moment, False
                    self._scheduler.publish(generation)


def _rows(
    generations: list[RequestState], spans: list[Span], drafts: list[int]
) -> tuple[list[int], list[SamplingMetadata]]:
    """Each row's input and draw. Drafts follow the last sequence's tokens."""
    inputs: list[int] = []
    draws: list[SamplingMetadata] = []
    for generation, span in zip(generations, spans, strict=True):
        known = generation.tokens[span.start : span.start + span.length]
        inputs += known
        draws += [GREEDY] * (len(known) - 1)
        draws.append(generation.sampler.draw(generation.generated_tokens))
    first = generation.generated_tokens + 1
    draws += map(generation.sampler.draw, range(first, first + len(drafts)))
    return inputs + drafts, draws
