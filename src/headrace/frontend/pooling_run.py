"""Running a pooling job, of which only a few prompts are in the engine at a time."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing

import numpy as np

from headrace.arrays import Floats
from headrace.engine import Engine
from headrace.engine.requests import Event, Failed, Finished, PromptScores, Request, Token
from headrace.errors import InferenceError
from headrace.frontend.pooling import PoolingJob

_AT_ONCE_PER_SEQUENCE = 4


class _Reader:
    """Sums one prompt's outputs on the engine's thread, so that none is kept."""

    def __init__(self, job: PoolingJob, index: int, results: Floats) -> None:
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()  # so that only the engine can end it
        self._job, self._index, self._results = job, index, results
        self._sum: Floats | np.float32 = np.float32(0)

    def __call__(self, event: Event) -> None:
        match event:
            case PromptScores(logits=np.ndarray() as rows):
                self._sum = self._sum + rows.sum(axis=0)
            case Token(logits=np.ndarray() as row):
                count = len(self._job.prompts[self._index]) if self._job.mean else 1
                self._results[self._index] = self._job.finish((row + self._sum) / np.float32(count))
            case Finished(reason="cancelled"):
                self.done.set_exception(InferenceError("The model was closed before it finished."))
            case Finished():
                self.done.set_result(None)
            case Failed():
                self.done.set_exception(event.error)


def pooling_steps(
    engine: Engine, job: PoolingJob, results: Floats, cache_salt: str = "", shed_load: bool = False
) -> Generator[Future[None], None, None]:
    """Fills a row of `results` for each future that the caller waits for. Closing it cancels the
    rest. With `shed_load`, a full queue refuses the job, though not once it has begun."""
    at_once = _AT_ONCE_PER_SEQUENCE * engine.capacity.sequences
    for first in range(0, len(job.prompts), at_once):
        prompts = job.prompts[first : first + at_once]
        readers = [_Reader(job, first + at, results) for at in range(len(prompts))]
        requests = (
            Request(
                prompt,
                max_tokens=1,
                keep_logits=True,
                keep_prompt_logits=job.mean,
                reuse=not job.mean,
                cache_salt=cache_salt,
                pools=True,
            )
            for prompt in prompts
        )
        pairs = zip(requests, readers, strict=True)
        tickets = engine.submit_all(pairs, shed_load=shed_load and not first)
        try:
            yield from (reader.done for reader in readers)
        finally:
            for ticket in tickets:
                ticket.cancel()


def pool_all(engine: Engine, job: PoolingJob, on_done: Callable[[int], None]) -> Floats:
    results = np.empty((len(job.prompts), job.width), np.float32)
    with closing(pooling_steps(engine, job, results)) as steps:
        for done, step in enumerate(steps, 1):
            step.result()
            on_done(done)
    return results
