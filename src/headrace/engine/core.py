"""The step loop: schedule, run, sample, deliver. It lives on one thread."""

from functools import partial
from time import perf_counter, thread_time

from headrace.backends.protocol import Span, Step
from headrace.backends.sampling import Adjustment, LogprobsQuery
from headrace.engine.cache import scores
from headrace.engine.cache.disk import DiskCache
from headrace.engine.cache.manager import KVCacheManager, Restore
from headrace.engine.model_runner import ModelRunner
from headrace.engine.output_processor import OutputProcessor
from headrace.engine.pass_limits import PassLimits
from headrace.engine.prefill import PrefillJob
from headrace.engine.queues import Queues, as_user_error
from headrace.engine.request_state import Moment, RequestState
from headrace.engine.requests import Failed, Finished, Progress, PromptScores
from headrace.engine.scheduler import Scheduler
from headrace.engine.speculative.speculator import Speculator
from headrace.engine.status import Totals
from headrace.engine.step_plan import NextStep, StepPlan
from headrace.errors import DeviceError, HeadraceError

_PROGRESS_SECONDS = 0.25
_FAILURES_UNTIL_UNHEALTHY = 3
_JOB_YIELDS_FOR = 8  # times its last turn, to short prompts that are being read in steps
# On a CPU, others wait for a chunk to pass a layer. One of this many tokens takes about a step.
_CHUNK_BESIDE_OTHERS = 128
_MOST_STEPS_A_TURN = 64  # so that the status is still taken now and then


class EngineCore:
    """Other threads reach it only through `queues`."""

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None = None,
        disk: DiskCache | None = None,
        job_turn_seconds: float = 0.025,
    ) -> None:
        """Between two steps, a job runs as many chunks as fit `job_turn_seconds`, or else one."""
        memory = KVCacheManager(runner.capacity, runner.caches, self._try_copy_state, disk)
        self.scheduler = Scheduler(
            runner.capacity,
            memory,
            self._complete_pages,
            nests=runner.gpu is None,
            snapshots_in_steps=runner.snapshots_in_steps,
        )
        self.totals = Totals()
        self.queues = Queues()
        self.problem: str | None = None
        self.prefill_tok_s = 0.0  # of the latest prompt
        self.decode_seconds = 0.0  # spent so far in turns in which some sequence was decoding
        self._outputs = OutputProcessor(memory, self.queues, self.totals)
        self._speculator = speculator
        self._disk = disk
        self._runner = runner
        self._mtp = speculator.mtp if speculator else None
        self._job_turn_seconds = job_turn_seconds
        self._jobs: dict[RequestState, PrefillJob] = {}
        self._job_due = 0.0
        self._pass_limits = PassLimits(runner.capacity.chunk, runner.longest_pass)
        self._step_seconds = 0.0
        self._failures_in_a_row = 0
        self._progress_due = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.queues.news)

    @property
    def _job(self) -> PrefillJob | None:
        return self._jobs[self.scheduler.jobs[-1]] if self._jobs else None

    def turn(self) -> None:
        """Steps for the sequences that are ready, then some chunks of the prefill job."""
        if self.queues.news:
            self._read_queues()
        while self._admit():
            pass
        generations, spans = self.scheduler.plan_step()
        for preempted in self._jobs.keys() - self.scheduler.jobs:
            self._close_job(preempted)
        began, decoding = perf_counter(), any(each.first_token for each in generations)
        if generations:
            try:
                self._run_steps(generations, spans)
            except Exception as error:
                self._fail(generations, error)
            else:
                self._failures_in_a_row, self.problem = 0, None
                self._retire(generations)
        job = self._job
        if job and not (self._short_prompt_is_read() and perf_counter() < self._job_due):
            self._advance_job(job)
        self.save_some(patient=False)
        self.decode_seconds += decoding * (perf_counter() - began)

    def save_some(self, *, patient: bool) -> bool:
        """Write a little of the prompt cache to disk. False if nothing is left."""
        try:
            return self._disk is not None and self._disk.save_some(patient=patient)
        except Exception as error:  # only the cache is the worse for it
            self._note_failure(as_user_error(error))
            return False

    def _short_prompt_is_read(self) -> bool:
        others = (each for each in self.scheduler.running if each not in self._jobs)
        return any(not (each.first_token or each.in_step) for each in others)

    def _run_steps(self, generations: list[RequestState], spans: list[Span]) -> None:
        """A GPU idles from a step's end to the next one's start. So each step is planned during
        the one before, and its tokens are recorded and delivered during the next."""
        speculator, on_gpu = self._speculator, self._runner.gpu is not None
        if not on_gpu:
            self.queues.deliver()  # a CPU computes inside `start_step`, so listeners go first
        began = perf_counter()
        plan = self._plan(generations, spans)
        if speculator and not on_gpu:
            speculator.look_ahead(generations)
        start_step, texts = self._runner.start_step, [each.tokens for each in generations]
        step = start_step(plan.spans, plan.inputs, plan.draws, texts)
        for steps_left in reversed(range(_MOST_STEPS_A_TURN)):
            self._feed_sampler(plan, step)
            if speculator and on_gpu:
                speculator.look_ahead(generations)
            self.queues.deliver()
            ahead = self._plan_ahead(generations) if steps_left and not plan.drafts else None
            drawn, now = step.tokens(), perf_counter()
            hidden = step.hidden().copy() if self._mtp else None
            following = ahead.complete(drawn) if ahead and not self.queues.news else None
            if following:
                started = start_step(following.spans, following.inputs, following.draws, texts)
            self._outputs.record(plan, step, drawn, now)
            if speculator:
                speculator.read_step(plan, hidden, None if self._jobs else now - began)
            if following is None:
                break
            plan, step, began = following, started, now
        self._step_seconds = now - began
        self._note_prompts(generations, now)

    def _plan(self, generations: list[RequestState], spans: list[Span]) -> StepPlan:
        speculator = self._speculator
        if not (speculator and speculator.length):
            return StepPlan.of(generations, spans, {})
        drafting = [*filter(speculator.drafts_for, generations)]
        room = self.scheduler.room_for_drafts(drafting, spans, speculator.length)
        drafts = speculator.propose(room) if room else {}
        self.scheduler.widen(generations, spans, drafts)
        plan = StepPlan.of(generations, spans, drafts)
        if drafts:
            speculator.complete()
            plan.take_drafts()
        return plan

    def _feed_sampler(self, plan: StepPlan, step: Step) -> None:
        """Work out masks and penalties while the layers run."""
        adjustments: list[Adjustment] = []
        queries: list[LogprobsQuery] = []
        for generation, row in zip(plan.generations, plan.next_rows, strict=True):
            if row is None or isinstance(generation.outcome, HeadraceError):
                continue
            drafts = plan.drafts.get(generation, ())
            if generation.sampler.adjusts:
                began = thread_time()  # a wait for the GIL is not its fault
                try:
                    adjustments += generation.sampler.adjustments(row, drafts)
                except Exception as error:
                    generation.outcome = as_user_error(error)
                generation.pacing.charge(thread_time() - began, 1 + len(drafts), perf_counter())
            if (alternatives := generation.request.logprobs) is not None:
                forced = generation.request.forced
                for at in range(1 + len(drafts)):
                    index = generation.generated_tokens + at
                    token = forced[index] if index < len(forced) else -1
                    queries.append(LogprobsQuery(row + at, alternatives, token))
        if adjustments:
            step.sampler.adjust(adjustments)
        if queries:
            step.sampler.score(queries)

    def _plan_ahead(self, generations: list[RequestState]) -> NextStep | None:
        """Drafts and kept logits need the running step's results, and a CPU has no wait to fill."""
        drafts_next = self._speculator and self._speculator.length
        if self._runner.gpu is None or drafts_next or not self.scheduler.steady:
            return None
        if self.scheduler.ready() != generations:
            return None
        for generation in generations:
            goes_on = (
                generation.decoding
                and generation.generated_tokens + 1 < generation.max_tokens
                and not (generation.outcome or generation.request.keep_logits)
            )
            if not (goes_on and self.scheduler.memory.grow(generation, len(generation.tokens) + 1)):
                return None
        return NextStep.after(generations)

    def _note_prompts(self, generations: list[RequestState], now: float) -> None:
        """Snapshots and first tokens need the backends, so they wait until the step is read."""
        moment = None
        for generation in generations:
            if (slot := generation.snapshots.get(generation.computed)) is not None:
                self._runner.states.copy(generation.state, slot)
            if any(at <= generation.computed for at in generation.snapshots):
                self.scheduler.publish(generation)
            if generation.first_token is None and generation.generated_tokens:
                moment = moment or Moment(now, self._runner.counters())
                generation.first_token, generation.in_step = moment, False
                self.prefill_tok_s = generation.stats(moment).prefill_tok_s or 0.0
                self.scheduler.publish(generation)

    def _read_queues(self) -> None:
        self.queues.news = False
        self._take_arrivals()
        scheduler = self.scheduler
        if self.queues.closing:
            for generation in (*scheduler.running, *scheduler.paused, *scheduler.waiting):
                self.queues.end(generation, "cancelled")
        while self.queues.changed:
            generation = self.queues.changed.popleft()
            if generation in self.queues.arrivals:  # it came after those above
                self._take_arrivals()
            if generation not in scheduler:
                continue
            if generation.outcome:
                self._retire([generation])
            else:
                scheduler.follow_reader(generation)

    def _take_arrivals(self) -> None:
        while self.queues.arrivals:
            self.scheduler.waiting.append(self.queues.arrivals.popleft())
            self.totals.requests += 1

    def _admit(self) -> bool:
        admission = self.scheduler.admit_next(job.tokens_left if (job := self._job) else 0)
        if admission is None:
            return False
        generation, restore = admission
        try:
            moment = generation.admitted or Moment(perf_counter(), self._runner.counters())
            if not self._restore(generation, restore):
                self.scheduler.start_over(generation)
                return True
        except Exception as error:
            self._fail([generation], error)
            return True
        if generation.admitted is None:
            generation.admitted, generation.cached_tokens = moment, generation.computed
            self.totals.prompt_tokens += generation.prompt_tokens
            self.totals.cached_tokens += generation.cached_tokens
            self._report_progress(generation, 0.0)
        if generation is self.scheduler.job:
            report = partial(self._report_scores, generation)
            longest_pass = self._pass_limits.of(generation)
            if self._jobs:  # the memory plan has room for one more chunk's stream
                longest_pass = min(longest_pass, self._runner.capacity.chunk)
            self._jobs[generation] = PrefillJob(
                self._runner, self._mtp, generation, longest_pass, self._end_pass, report
            )
        return True

    def _restore(self, generation: RequestState, restore: Restore) -> bool:
        """False if a file of the prompt cache was damaged."""
        if restore.scores:
            self.queues.post(generation, restore.scores)
        if restore.page:
            self._runner.pages.copy(*restore.page)
        if restore.state:
            self._runner.states.copy(*restore.state)
        return not (restore.stored and self._disk) or self._disk.load(restore.stored, generation)

    def _advance_job(self, job: PrefillJob) -> None:
        # On a CPU a step can be long, and the job gets as long. A GPU's step also waits for the
        # chunks queued before it, so its duration says nothing.
        on_cpu = self._runner.gpu is None and len(self.scheduler.running) > 1
        # Its steps need not wait for the tower at all, which has threads of its own.
        on_gpu = self._runner.gpu is not None and len(self.scheduler.running) > 1
        job.longest_chunk = _CHUNK_BESIDE_OTHERS if on_cpu else self._runner.capacity.chunk
        began = now = perf_counter()
        deadline = began + max(self._job_turn_seconds, self._step_seconds if on_cpu else 0)
        try:
            self.queues.deliver()
            while (unfinished := job.advance()) and not self.queues.news:
                before, now = now, perf_counter()
                if now + (now - before) >= deadline or (on_gpu and job.awaits_tower):
                    break
        except Exception as error:
            self._fail([job.generation], error)
            return
        now = perf_counter()
        self._job_due = now + _JOB_YIELDS_FOR * max(now - began, self._job_turn_seconds)
        if job.generation.admitted and job.generation.first_token is None:
            self.prefill_tok_s = job.tokens_done / (now - job.generation.admitted.time)
        if not unfinished:
            del self._jobs[job.generation]
            self.scheduler.end_job()
        elif perf_counter() >= self._progress_due and job.generation.first_token is None:
            self._report_progress(job.generation, job.fraction)

    def _end_pass(self, generation: RequestState) -> None:
        self.scheduler.publish(generation)
        self.scheduler.memory.keep_progress(generation, self._try_copy_state)

    def _report_scores(self, generation: RequestState, event: PromptScores) -> None:
        if generation.scores is not None:
            scores.write(generation.scores, event)
        self.queues.post(generation, event)

    def _try_copy_state(self, source: int, target: int) -> bool:
        try:
            self._runner.states.copy(source, target)
        except Exception as error:  # only a snapshot is lost
            self._note_failure(as_user_error(error))
            return False
        return True

    def _complete_pages(self, generation: RequestState) -> None:
        """The MTP block lags behind the model, and must not in pages that others will read."""
        try:
            if self._mtp:
                self._mtp.catch_up([generation])
        except Exception as error:  # only drafts are the worse for it
            self._note_failure(as_user_error(error))

    def _close_job(self, generation: RequestState) -> None:
        try:
            self._jobs.pop(generation).close()
        except Exception as error:
            self._note_failure(as_user_error(error))

    def _report_progress(self, generation: RequestState, fraction: float) -> None:
        self._progress_due = perf_counter() + _PROGRESS_SECONDS
        self.queues.post(
            generation, Progress(generation.prompt_tokens, generation.cached_tokens, fraction)
        )

    def _note_failure(self, error: HeadraceError) -> None:
        self._failures_in_a_row += 1
        if isinstance(error, DeviceError) or self._failures_in_a_row >= _FAILURES_UNTIL_UNHEALTHY:
            self.problem = str(error)

    def _fail(self, generations: list[RequestState], cause: Exception) -> None:
        error = as_user_error(cause)
        self._note_failure(error)
        for generation in generations:
            if generation in self.scheduler.running:
                self._end(generation, Failed(error))

    def _retire(self, generations: list[RequestState]) -> None:
        moment = None
        for generation in generations:
            outcome = generation.outcome
            if isinstance(outcome, HeadraceError):
                self._end(generation, Failed(outcome))
            elif outcome:
                try:
                    moment = moment or Moment(perf_counter(), self._runner.counters())
                except Exception as error:
                    self._end(generation, Failed(as_user_error(error)))
                else:
                    full = outcome == "length" and generation.context_bound
                    self._end(generation, Finished(outcome, generation.stats(moment), full))

    def _end(self, generation: RequestState, event: Finished | Failed) -> None:
        if job := self._jobs.get(generation):
            if generation.outcome == "cancelled":
                self._pass_limits.note_cancelled(generation, job.tokens_done)
            self._close_job(generation)
        failed = isinstance(event, Failed)
        self.scheduler.remove(generation, failed=failed)
        self.totals.failures += failed
        self.queues.post(generation, event)

    def abandon(self, error: HeadraceError) -> None:
        """Drop every request without touching the scheduler's books, which may be wrong."""
        self.problem = str(error)
        for generation in list(self._jobs):
            self._close_job(generation)
        for group in (self.scheduler.running, self.scheduler.paused, self.scheduler.waiting):
            group.clear()
