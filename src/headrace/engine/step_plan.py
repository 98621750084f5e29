"""The rows of one step. Each sequence has a span of them: its unread tokens, then its drafts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace.backends.protocol import Span
from headrace.backends.sampling import GREEDY, NOT_FINITE, SamplingMetadata
from headrace.engine.request_state import RequestState

Drafts = Mapping[RequestState, list[int]]


@dataclass(slots=True)
class StepPlan:
    generations: list[RequestState]
    spans: list[Span]
    drafts: Drafts = field(default_factory=dict)
    inputs: list[int] = field(default_factory=list)
    draws: list[SamplingMetadata] = field(default_factory=list)
    # For each sequence, the row that draws its next token; None while it is behind on its prompt.
    next_rows: list[int | None] = field(default_factory=list)

    @classmethod
    def of(cls, generations: list[RequestState], spans: list[Span], drafts: Drafts) -> "StepPlan":
        plan = cls(generations, spans, drafts)
        for generation, span in zip(generations, spans, strict=True):
            known = generation.tokens[span.start : span.start + span.length]
            plan.inputs += known
            if span.start + len(known) < len(generation.tokens):
                plan.draws += [GREEDY] * len(known)
                plan.next_rows.append(None)
                continue
            plan.draws += [GREEDY] * (len(known) - 1)
            plan.next_rows.append(len(plan.draws))
            plan.inputs += drafts.get(generation, ())
            first = generation.generated_tokens
            indices = range(first, first + 1 + span.length - len(known))
            plan.draws += map(generation.sampler.draw, indices)
        return plan

    def take_drafts(self) -> None:
        """Read their tokens again, since a plan can be made before they are known."""
        for generation, row in zip(self.generations, self.next_rows, strict=True):
            if row is not None and (drafts := self.drafts.get(generation)):
                self.inputs[row + 1 : row + 1 + len(drafts)] = drafts


@dataclass(slots=True)
class NextStep:
    """The step after a running one in which every sequence draws one token. It lacks only those
    tokens, so that next to nothing is left to do between the two."""

    plan: StepPlan
    endings: set[int]
    forced: dict[int, int]  # by row

    @classmethod
    def after(cls, generations: list[RequestState]) -> "NextStep":
        plan = StepPlan(generations, [], next_rows=list(range(len(generations))))
        step = cls(plan, {NOT_FINITE}, {})
        for row, generation in enumerate(generations):
            index, request = generation.generated_tokens, generation.request
            plan.spans.append(generation.span(len(generation.tokens), 1))
            plan.draws.append(generation.sampler.draw(index + 1))
            step.endings.update(request.stop_ids)
            if index < len(request.forced):
                step.forced[row] = int(request.forced[index])
        return step

    def complete(self, drawn: list[int]) -> StepPlan | None:
        """None if a token may have ended a reply."""
        inputs = self.plan.inputs = drawn.copy()
        for row, token in self.forced.items():
            if inputs[row] != NOT_FINITE:
                inputs[row] = token
        return self.plan if self.endings.isdisjoint(inputs) else None
