"""The engine as other threads see it: submit, cancel, watch and close."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue
from time import perf_counter
from typing import Self

import numpy as np

from headrace.arrays import Floats
from headrace.engine.cache.disk import DiskCache
from headrace.engine.core import EngineCore
from headrace.engine.input_processor import InputProcessor
from headrace.engine.model_runner import ModelRunner
from headrace.engine.queues import Queues, as_user_error
from headrace.engine.request_state import RequestState
from headrace.engine.requests import (
    Event,
    Failed,
    Finished,
    Listener,
    PromptScores,
    QueueFullError,
    Request,
    Token,
)
from headrace.engine.speculative.speculator import Speculator
from headrace.engine.status import Status
from headrace.errors import InferenceError
from headrace.planner import Plan

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 0.5


class Ticket:
    """Any thread may use it. Once the request has ended, and after a fork, it does nothing."""

    def __init__(self, generation: RequestState, queues: Queues) -> None:
        self._process = os.getpid()
        self._generation = generation
        self._queues = queues

    def cancel(self) -> None:
        """Stop within a step or a chunk."""
        if self._process == os.getpid():
            self._queues.end(self._generation, "cancelled")

    def pause(self) -> None:
        """Draw no more tokens until `resume`. A prompt that is being read is finished first."""
        if self._process == os.getpid():
            self._queues.set_paused(self._generation, True)

    def resume(self) -> None:
        if self._process == os.getpid():
            self._queues.set_paused(self._generation, False)


class Engine:
    """Runs the step loop on a thread of its own, which alone calls the backends."""

    def __init__(
        self,
        runner: ModelRunner,
        *,
        speculator: Speculator | None = None,
        disk: DiskCache | None = None,
        plan: Plan | None = None,
        borrowers: Sequence[Callable[[Sequence[int]], None]] = (),
        resources: ExitStack | None = None,
        find_change: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`borrowers` are told which pages are free, now and then between two turns.
        `resources` are closed with the engine. `find_change` says if the weights have changed."""
        self.runner = runner
        self.model = runner.model
        self.capacity = runner.capacity
        self.context = min(runner.capacity.context, runner.model.trained_context)
        self.plan = plan
        self.speculator = speculator
        self.max_waiting = 256
        self._inputs = InputProcessor(runner, self.context)
        self._core = EngineCore(runner, speculator, disk)
        self._process = os.getpid()
        self._queues = self._core.queues
        self._refusal: str | None = None  # why no more requests are taken
        self._borrowers = borrowers
        self._resources = resources or ExitStack()
        self._queues.find_change = find_change
        self._measured = perf_counter(), 0.0, 0
        self._status = self._take_status()
        self._thread = threading.Thread(target=self._serve, name="headrace-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, listener: Listener) -> Ticket:
        return self.submit_all([(request, listener)])[0]

    def submit_all(
        self,
        requests: Iterable[tuple[Request, Listener]],
        *,
        in_step: bool = False,
        shed_load: bool = False,
    ) -> list[Ticket]:
        """Queue all of the requests or none. With `in_step`, none starts to decode while another
        is being prefilled. With `shed_load`, they are refused if over `max_waiting` would wait."""
        self.require_own_process()
        if change := self._queues.find_change():
            raise InferenceError(change)
        generations = [self._inputs.accept(*each, in_step) for each in requests]
        scheduler = self._core.scheduler
        with self._queues.lock:
            if self._refusal:
                raise InferenceError(self._refusal)
            present = len(self._queues.arrivals) + len(scheduler.waiting) + len(scheduler.running)
            room = self.capacity.sequences + self.max_waiting - present - len(scheduler.paused)
            if shed_load and len(generations) > room:
                raise QueueFullError(f"{present} requests are already in line; try again shortly.")
            self._queues.send(generations)
        return [Ticket(generation, self._queues) for generation in generations]

    def require_own_process(self) -> None:
        if self._process != os.getpid():
            raise InferenceError(
                "A model cannot be used after a fork. Load it in the new process, or start "
                'processes with multiprocessing\'s "spawn" method.'
            )

    def require_room(self, prompt_tokens: int) -> None:
        self._inputs.require_room(prompt_tokens)

    def stream(self, request: Request) -> Generator[Event, None, None]:
        """Yield a request's events, but raise its failure. Closing the iterator cancels it."""
        events: SimpleQueue[Event] = SimpleQueue()
        ticket = self.submit(request, events.put)
        try:
            while True:
                event = events.get()
                if isinstance(event, Failed):
                    raise event.error
                yield event
                if isinstance(event, Finished):
                    return
        finally:
            ticket.cancel()

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The model's output after each token, [tokens, vocabulary]."""
        request = Request(
            token_ids, max_tokens=1, keep_logits=True, keep_prompt_logits=True, reuse=False
        )
        logits = np.empty(
            (min(len(token_ids), self.context), self.model.vocabulary_size), np.float32
        )
        for event in self.stream(request):
            match event:
                case PromptScores(start=start, logits=np.ndarray() as rows):
                    logits[start - 1 : start - 1 + len(rows)] = rows
                case Token(logits=np.ndarray() as row):
                    logits[-1] = row
                case Finished(reason="cancelled"):
                    raise InferenceError("The model was closed before the logits were ready.")
        return logits

    def status(self) -> Status:
        scheduler = self._core.scheduler
        waiting = len(scheduler.waiting) + len(self._queues.arrivals)
        running = len(scheduler.running)
        problem = self._queues.find_change() or self._status.problem
        return replace(self._status, running=running, waiting=waiting, problem=problem)

    def peak_gpu_bytes(self) -> int | None:
        measure: Callable[[], int | None] | None = getattr(self.runner.gpu, "peak_bytes", None)
        return measure() if measure else None

    def close(self) -> None:
        """Cancel what is running, and free the model's memory."""
        if self._process != os.getpid():
            return  # the threads and the memory are the parent's
        if threading.current_thread() is self._thread:  # from a listener, or a finaliser
            threading.Thread(target=self.close).start()
            return
        with self._queues.lock:
            self._refusal = "The model has been closed."
            self._queues.end_all()
        self._thread.join()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serve(self) -> None:
        try:
            while self._queues.await_news():
                self._work()
        except BaseException as error:  # a panic in a Rust library is no Exception
            logger.exception("the engine has stopped")
            failure = as_user_error(error)
            with self._queues.lock:
                self._refusal = str(failure)
            self._core.abandon(failure)
            self._status = replace(self._status, problem=self._core.problem)
            self._queues.fail_all(failure)

    def _work(self) -> None:
        core = self._core
        self._measured = perf_counter(), *self._measured[1:]
        while core.busy:
            core.turn()
            if perf_counter() - self._measured[0] > _STATUS_SECONDS:
                self._lend_pages()
                self._status = self._take_status()
        self._lend_pages()
        # Before the last events go out, so that whoever gets one sees the engine idle.
        self._status = replace(self._take_status(), decode_tok_s=0.0)
        self._queues.deliver()
        core.scheduler.memory.audit(running=())
        while not self._queues.news and core.save_some(patient=True):
            pass

    def _lend_pages(self) -> None:
        memory = self._core.scheduler.memory
        memory.trim(self._core.totals.generated_tokens, expires=bool(self._borrowers))
        for lend in self._borrowers:
            lend(memory.free_pages)

    def _take_status(self) -> Status:
        core, scheduler = self._core, self._core.scheduler
        _, decoded_for, generated = self._measured
        self._measured = perf_counter(), core.decode_seconds, core.totals.generated_tokens
        seconds = core.decode_seconds - decoded_for
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages=scheduler.memory.page_usage(),
            state_slots=scheduler.memory.slot_usage(),
            totals=replace(core.totals, preemptions=scheduler.preemptions),
            counters=self.runner.counters(),
            residency=self.runner.residency(),
            prefill_tok_s=core.prefill_tok_s,
            decode_tok_s=(core.totals.generated_tokens - generated) / seconds if seconds else 0.0,
            problem=core.problem,
        )
