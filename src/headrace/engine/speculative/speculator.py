"""Choosing the drafts for a step. The step loop verifies them."""

from collections.abc import Mapping, Sequence
from typing import Literal

from headrace.arrays import Floats
from headrace.engine.request_state import RequestState
from headrace.engine.speculative.draft_length import Batch, DraftLength
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.engine.step_plan import Drafts, StepPlan

Mode = Literal["auto", "lookup", "mtp"]

_LEAST_MATCH = 3
_MOST_DRAFTS = {"mtp": 2, "auto": 3}


class Speculator:
    """`lookup` and `mtp` draft whenever they can, and `auto` as much as is measured to pay.

    A wider step rounds differently. So that timing cannot change a seeded reply, `auto` gives
    such a request no drafts.
    """

    def __init__(self, mode: Mode, most_drafts: int, mtp: MtpDrafter | None = None) -> None:
        assert (mode == "lookup") == (mtp is None)
        self.mtp = mtp
        self._most = min(most_drafts, _MOST_DRAFTS.get(mode, most_drafts))
        self._lengths = DraftLength(self._most) if mode == "auto" else None
        self.length = 0 if self._lengths else self._most  # the most drafts in the next step
        self._running_length = 0

    def drafts_for(self, generation: RequestState) -> bool:
        has_rows = bool(generation.undrafted) or not self.mtp
        return generation.decoding and has_rows and self._is_allowed(generation)

    def propose(self, room: Mapping[RequestState, int]) -> Drafts:
        """Each within its room. The lists have their lengths now, and after `complete` their
        tokens, so the step can be planned while a GPU drafts."""
        if self.mtp:
            return self.mtp.start(room)
        drafts = {}
        for generation, most in room.items():
            found, matched = generation.lookup.continuation(generation.tokens, most)
            if matched >= _LEAST_MATCH:
                drafts[generation] = found[:matched]
        return drafts

    def complete(self) -> None:
        if self.mtp:
            self.mtp.finish()

    def look_ahead(self, generations: Sequence[RequestState]) -> None:
        """Once a step is planned, choose the length for the one after it."""
        self._running_length = self.length
        if self._lengths:
            batch = self._batch(generations)
            self.length = self._lengths.choose(batch) if batch.drafting else 0
        if self.mtp:
            self.mtp.keep_up(generations, drafts_next=self.length > 0)

    def read_step(self, plan: StepPlan, hidden: Floats | None, seconds: float | None) -> None:
        """Once its tokens are recorded. `seconds` is None if it shared the device with a job."""
        if self.mtp:
            assert hidden is not None
            self.mtp.read_step(plan.generations, plan.spans, hidden)
        if self._lengths:
            self._learn(self._lengths, plan, seconds)

    def _learn(self, lengths: DraftLength, plan: StepPlan, seconds: float | None) -> None:
        chosen, all_accepted, is_typical = self._running_length, 0, True
        for generation, span in zip(plan.generations, plan.spans, strict=True):
            drafted = len(plan.drafts.get(generation, ()))
            if drafted and not generation.outcome:
                accepted = generation.computed - span.start - 1
                lengths.record_drafts(drafted, accepted)
                all_accepted += accepted
            # Neither a reply's first two steps nor its last have every draft.
            is_typical &= generation.prompt_tokens < span.start and (
                span.start + chosen < generation.prompt_tokens + generation.max_tokens - 1
            )
            is_typical &= span.length == 1 + drafted
        if seconds and is_typical:
            counts = [*map(len, plan.drafts.values())]
            batch = self._batch(plan.generations)
            lengths.record_step(batch, chosen, counts, all_accepted, seconds)

    def _batch(self, generations: Sequence[RequestState]) -> Batch:
        return Batch(len(generations), sum(map(self._is_allowed, generations)))

    def _is_allowed(self, generation: RequestState) -> bool:
        return not self._lengths or generation.request.sampling.seed is None
