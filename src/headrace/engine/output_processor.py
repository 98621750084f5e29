"""Turning a step's rows into the tokens of replies."""

import numpy as np

from headrace.backends.protocol import Step
from headrace.backends.sampling import NOT_FINITE
from headrace.engine.cache.manager import KVCacheManager
from headrace.engine.queues import Queues, as_user_error
from headrace.engine.request_state import RequestState
from headrace.engine.requests import Token
from headrace.engine.sampling.sampler import not_finite_error
from headrace.engine.status import Totals
from headrace.engine.step_plan import StepPlan
from headrace.errors import HeadraceError, RequestError


class OutputProcessor:
    def __init__(self, memory: KVCacheManager, queues: Queues, totals: Totals) -> None:
        self._memory = memory
        self._queues = queues
        self._totals = totals

    def record(self, plan: StepPlan, step: Step, drawn: list[int], now: float) -> None:
        """Afterwards each sequence has advanced, or has an outcome.

        A draft stands only if it is the very token that was drawn at its place, so the reply is
        the one that plain decoding gives, at any temperature.
        """
        for generation, span, row in zip(plan.generations, plan.spans, plan.next_rows, strict=True):
            drafts = plan.drafts.get(generation, ())
            generation.computed += span.length - len(drafts)
            if row is None or isinstance(generation.outcome, HeadraceError):
                continue
            self._take(generation, step, row, drawn[row], now)
            accepted = 0
            for draft in drafts:
                if generation.outcome or generation.tokens[-1] != draft:
                    break
                accepted += 1
                generation.computed += 1
                self._take(generation, step, row + accepted, drawn[row + accepted], now)
            if drafts:
                self._memory.settle_trail(generation, accepted)
                for tally in (generation, self._totals):
                    tally.drafted_tokens += len(drafts)
                    tally.accepted_tokens += accepted

    def _take(self, generation: RequestState, step: Step, row: int, drawn: int, now: float) -> None:
        request, index = generation.request, generation.generated_tokens
        if drawn == NOT_FINITE:
            generation.outcome = _why_nothing_was_drawn(step, row)
            return
        if not generation.max_tokens:
            generation.outcome = "length"
            return
        token = Token(
            int(request.forced[index]) if index < len(request.forced) else drawn, drawn, now
        )
        if request.logprobs is not None:
            token.logprobs = step.sampler.logprobs(row)
        if request.keep_logits:
            token.logits = step.logits(row)
        try:
            generation.sampler.advance(token.id)
        except Exception as error:
            generation.outcome = as_user_error(error)
            return
        generation.tokens.append(token.id)
        generation.last_token_time = now
        self._totals.generated_tokens += 1
        self._queues.post(generation, token)
        if token.id in request.stop_ids:
            generation.outcome = "stop"
        elif index + 1 == generation.max_tokens:
            generation.outcome = "length"


def _why_nothing_was_drawn(step: Step, row: int) -> HeadraceError:
    if not np.isfinite(step.logits(row).max()):
        return not_finite_error()
    return RequestError(
        "The output format, logit_bias, bad_words and min_tokens leave no token to choose."
    )
