"""The step loop: schedule, run, sample, deliver. It lives on one thread."""

from functools import partial
from time import perf_counter

from headrace.backends.protocol import Span
from headrace.engine.model_runner import ModelRunner
from headrace.engine.prefill import PrefillJob
from headrace.engine.queues import Queues, as_user_error
from headrace.engine.request_state import Moment, RequestState
from headrace.engine.requests import Failed, Finished, Progress
from headrace.engine.scheduler import Scheduler
from headrace.engine.speculative.speculator import Speculator
from headrace.engine.status import Totals
from headrace.engine.stepper import Stepper
from headrace.errors import DeviceError, HeadraceError

_PROGRESS_SECONDS = 0.25
_FAILURES_UNTIL_UNHEALTHY = 3


class EngineCore:
    """Other threads reach it only through `queues`."""

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None = None,
        job_turn_seconds: float = 0.025,
    ) -> None:
        """Between two steps, a job runs pieces for at least `job_turn_seconds`."""
        self.scheduler = Scheduler(runner.capacity, runner.recurrent, self._complete_pages)
        self.totals = Totals()
        self.queues = Queues()
        self.problem: str | None = None
        self._stepper = Stepper(runner, self.scheduler, speculator, self.queues, self.totals)
        self._runner = runner
        self._mtp = speculator.mtp if speculator else None
        self._job_turn_seconds = job_turn_seconds
        self._job: PrefillJob | None = None
        self._tokens_of_jobs = 0.0
        self._failures_in_a_row = 0
        self._progress_due = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.queues.news)

    @property
    def prefilled_tokens(self) -> float:
        return self._tokens_of_jobs + self._stepper.prefilled_tokens

    def turn(self) -> None:
        """One step for the sequences that are ready, then some pieces of the prefill job."""
        if self.queues.news:
            self._read_mail()
        while self._admit():
            pass
        generations, spans = self.scheduler.plan_step()
        if self._job and self._job.generation is not self.scheduler.job:
            self._close_job()  # it was preempted
        if generations:
            self._step(generations, spans)
        if self._job:
            self._advance_job(self._job)

    def _read_mail(self) -> None:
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
        admission = self.scheduler.admit_next()
        if admission is None:
            return False
        generation, restore = admission
        try:
            if generation.admitted is None:
                generation.admitted = Moment(perf_counter(), self._runner.counters())
                generation.cached_tokens = generation.computed
                self.totals.prompt_tokens += generation.prompt_tokens
                self.totals.cached_tokens += generation.cached_tokens
                self._report_progress(generation, 0.0)
            if restore.page:
                self._runner.copy_page(*restore.page)
            if restore.state:
                self._runner.copy_state(*restore.state)
        except Exception as error:
            self._fail([generation], error)
        if generation is self.scheduler.job:
            report = partial(self.queues.post, generation)
            publish = self.scheduler.publish
            self._job = PrefillJob(self._runner, self._mtp, generation, publish, report)
        return True

    def _step(self, generations: list[RequestState], spans: list[Span]) -> None:
        try:
            self._stepper.run(generations, spans)
        except Exception as error:
            self._fail(generations, error)
        else:
            self._failures_in_a_row, self.problem = 0, None
            self._retire(generations)

    def _advance_job(self, job: PrefillJob) -> None:
        # On a CPU a step can be long, and the job gets as long. A GPU's step also waits for the
        # pieces queued before it, so its duration says nothing.
        on_cpu = self._runner.gpu is None and len(self.scheduler.running) > 1
        deadline = perf_counter() + max(
            self._job_turn_seconds, self._stepper.seconds if on_cpu else 0
        )
        done_before = job.tokens_done
        try:
            self.queues.deliver()
            while (unfinished := job.advance()) and not self.queues.news:
                if perf_counter() >= deadline:
                    break
        except Exception as error:
            self._fail([job.generation], error)
            return
        self._tokens_of_jobs += job.tokens_done - done_before
        if not unfinished:
            self._job = None
            self.scheduler.end_job()
        elif perf_counter() >= self._progress_due and job.generation.first_token is None:
            self._report_progress(job.generation, job.fraction)

    def _complete_pages(self, generation: RequestState) -> None:
        """The MTP block lags behind the model, and must not in pages that others will read."""
        try:
            if self._mtp:
                self._mtp.catch_up(generation)
        except Exception as error:  # only drafts are the worse for it
            self._note_failure(as_user_error(error))

    def _close_job(self) -> None:
        job, self._job = self._job, None
        try:
            if job:
                job.close()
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
        if generation is self.scheduler.job:
            self._close_job()
        failed = isinstance(event, Failed)
        self.scheduler.remove(generation, failed=failed)
        self.totals.failures += failed
        self.queues.post(generation, event)

    def abandon(self, error: HeadraceError) -> None:
        """Fail every request without touching the scheduler's books, which may be wrong."""
        self.problem = str(error)
        self._close_job()
        scheduler = self.scheduler
        for group in (scheduler.running, scheduler.paused, scheduler.waiting, self.queues.arrivals):
            for generation in group:
                self.queues.post(generation, Failed(error))
            group.clear()
