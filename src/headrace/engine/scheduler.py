"""Which sequences run, and which of their tokens go into the next step. No tensors here."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from time import perf_counter

from headrace.backends.placement import PAGE_TOKENS, Capacity
from headrace.backends.protocol import Span
from headrace.engine.cache.manager import KVCacheManager, Restore
from headrace.engine.request_state import RequestState

_LOOK_PAST = 16  # waiting requests, for a short one, while a long prompt is being read
# Than what is left of that prompt. Steps read a prompt several times more slowly, and one that is
# nearly as long may share a prefix with it, which would be read twice.
_SHORTER_BY = 8


class Scheduler:
    """First come, first served. When pages run out, the latest arrival goes back to the queue.

    A sequence with much to catch up on becomes the `job`, which is prefilled layer by layer up
    to its last token. All others advance together in steps. A much shorter prompt that arrives
    meanwhile goes ahead: as a job of its own if the backend `nests` two, or else in steps.
    """

    def __init__(
        self,
        capacity: Capacity,
        memory: KVCacheManager,
        before_sharing: Callable[[RequestState], None],
        *,
        nests: bool,
        snapshots_in_steps: bool,
    ) -> None:
        self._before_sharing = before_sharing
        self.memory = memory
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []
        self.paused: list[RequestState] = []
        self.jobs: list[RequestState] = []  # the last runs, and has overtaken any before it
        self.preemptions = 0
        self._capacity = capacity
        self._nests = nests
        self._snapshots_in_steps = snapshots_in_steps  # or else a span ends at each
        self._allowance = 0  # tokens that may still overtake the first job
        # Matching a long prompt is not free, so a refusal stands until something changes.
        self._refused: set[RequestState] = set()

    def __contains__(self, generation: RequestState) -> bool:
        return any(generation in group for group in (self.running, self.paused, self.waiting))

    @property
    def job(self) -> RequestState | None:
        return self.jobs[-1] if self.jobs else None

    @property
    def steady(self) -> bool:
        """Whether no sequence will start, until one ends or another arrives."""
        return self.job is None and self._candidate() is None

    def admit_next(self, job_left: int) -> tuple[RequestState, Restore] | None:
        """`job_left` is how many tokens' worth of work the job has yet to do."""
        while generation := self._candidate():
            prefix = self.memory.find(generation)
            behind = len(generation.tokens) - prefix.length
            unseen = any(image.end > prefix.length for image in generation.request.images)
            needs_job = behind > 1 and (
                unseen  # only a job reads images
                or generation.owes_scores
                or generation.in_step
                or behind > self._longest_ride(job_left)
            )
            # A spare page for each running sequence keeps a newcomer from being preempted at once.
            fits = self.memory.fits(generation, prefix, spare_pages=len(self.running))
            waits = self.job and (
                unseen or generation.in_step or behind > self._longest_nested(job_left)
            )
            if not fits or (needs_job and waits):
                self._refused.add(generation)
                continue
            self.waiting.remove(generation)
            self.running.append(generation)
            if needs_job:
                self._allowance = self._allowance - behind if self.jobs else behind
                self.jobs.append(generation)
            return generation, self.memory.admit(generation, prefix)
        return None

    def _candidate(self) -> RequestState | None:
        if self.waiting and len(self.running) < self._capacity.sequences:
            for generation in islice(self.waiting, _LOOK_PAST if self.job else 1):
                if generation not in self._refused:
                    return generation
        return None

    def _longest_ride(self, job_left: int) -> int:
        """The most tokens that a sequence catches up on in steps."""
        return max(self._capacity.step_rows, 0 if self._nests else job_left // _SHORTER_BY)

    def _longest_nested(self, job_left: int) -> int:
        """The most tokens that overtake the job as another. In all they at most double its time."""
        if not self._nests or len(self.jobs) > 1:
            return 0
        return min(job_left, max(self._capacity.chunk, job_left // _SHORTER_BY), self._allowance)

    def start_over(self, generation: RequestState) -> None:
        """Undo an admission."""
        self.remove(generation, failed=True)
        self.waiting.appendleft(generation)

    def publish(self, generation: RequestState) -> None:
        self._before_sharing(generation)
        self.memory.publish(generation)
        self._refused.clear()

    def end_job(self) -> None:
        self._refused.clear()
        self.follow_reader(self.jobs.pop())

    def follow_reader(self, generation: RequestState) -> None:
        """A paused sequence holds nothing, so that a slow reader keeps nobody waiting."""
        if generation in self.paused:
            if not generation.paused:
                self.paused.remove(generation)
                self.waiting.appendleft(generation)
        elif generation.paused and generation not in self.jobs:
            self.remove(generation)
            self.paused.append(generation)

    def ready(self) -> list[RequestState]:
        """The sequences of a step that starts now."""
        able, now = self._ready_beside_jobs() if self.jobs else self.running, perf_counter()
        rested = [each for each in able if each.pacing.rests_until <= now]
        return rested if rested or self.jobs else able.copy()

    def plan_step(self) -> tuple[list[RequestState], list[Span]]:
        self._make_room()
        ready = self.ready()
        spare_rows = self._capacity.step_rows - len(ready)
        spans = []
        for generation in ready:
            spans.append(self._next_span(generation, 1 + spare_rows))
            spare_rows -= spans[-1].length - 1
        return ready, spans

    def _next_span(self, generation: RequestState, longest: int) -> Span:
        start = generation.computed
        span = generation.span(start, min(len(generation.tokens) - start, longest))
        inside = [(at, slot) for at, slot in generation.snapshots.items() if start < at < span.end]
        if not inside:
            return span
        if self._snapshots_in_steps:
            return replace(span, snapshots=inside)
        return replace(span, length=min(at for at, _ in inside) - start)

    def room_for_drafts(
        self, drafting: list[RequestState], spans: list[Span], most: int
    ) -> dict[RequestState, int]:
        """Share out a step's spare rows, and the state slots that let drafts be undone."""
        rows = self._capacity.step_rows - sum(span.length for span in spans)
        slots = self.memory.spare_trail_slots(self._capacity.sequences - len(self.running))
        room = {}
        for left, generation in zip(range(len(drafting), 0, -1), drafting, strict=True):
            tokens_left = generation.max_tokens - generation.generated_tokens - 1
            count = min(most, tokens_left, -(-rows // left), -(-slots // left))
            if count > 0 and self.memory.grow(generation, len(generation.tokens) + count):
                room[generation] = count
                rows, slots = rows - count, slots - count
        return room

    def widen(
        self,
        generations: list[RequestState],
        spans: list[Span],
        drafts: Mapping[RequestState, list[int]],
    ) -> None:
        for index, generation in enumerate(generations):
            if generation in drafts:
                count = len(drafts[generation])
                trail = self.memory.lend_trail(generation, count)
                spans[index] = generation.span(spans[index].start, 1 + count, trail)

    def _ready_beside_jobs(self) -> list[RequestState]:
        in_step = self.jobs[0].in_step
        others = (each for each in self.running if each not in self.jobs)
        return [each for each in others if not (in_step and each.in_step)]

    def _make_room(self) -> None:
        for generation in self.running:  # preemption shortens the list from its end
            tokens = len(generation.tokens)
            while 0 < len(generation.pages) * PAGE_TOKENS < tokens:
                if not self.memory.grow(generation, tokens):
                    self._preempt(self.running[-1])

    def _preempt(self, generation: RequestState) -> None:
        self.remove(generation)
        self.waiting.appendleft(generation)
        self.preemptions += 1

    def remove(self, generation: RequestState, *, failed: bool = False) -> None:
        self._refused.clear()
        if generation not in self.running:
            (self.paused if generation in self.paused else self.waiting).remove(generation)
            return
        self.running.remove(generation)
        # In the middle of a job, each layer's state is at a different position.
        state_valid = not failed and generation not in self.jobs
        if state_valid:
            self._before_sharing(generation)
        self.memory.release(generation, state_valid=state_valid)
        if generation in self.jobs:
            self.jobs.remove(generation)
