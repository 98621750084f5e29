"""Any number of replies, of which only a few are in the engine at a time."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from headrace.engine import Engine
from headrace.errors import RequestError
from headrace.frontend.job import Job
from headrace.frontend.processor import Processor
from headrace.frontend.stream import Completion, Stream


def complete_all(
    engine: Engine, processor: Processor, jobs: Sequence[Job], on_done: Callable[[int], None]
) -> list[Completion]:
    """In order. Every job is checked first, so that a mistake in a late one wastes no work."""
    engine.require_own_process()
    for index, job in enumerate(jobs):
        try:
            processor.choices(job)
        except RequestError as error:
            error.args = (f"Item {index}: {error}",)
            raise
    streams: set[Stream] = set()
    abandoned = threading.Event()

    def complete(job: Job) -> Completion:
        streams.add(stream := Stream(engine, processor.choices(job)[0]))
        if abandoned.is_set():
            stream.close()
        try:
            return stream.result()
        finally:
            streams.discard(stream)

    # Each stream has its own reader, since only reading it finds its stop string.
    pool = ThreadPoolExecutor(2 * engine.capacity.sequences, "headrace-batch")
    try:
        futures = [pool.submit(complete, job) for job in jobs]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            on_done(done)
        return [future.result() for future in futures]
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
        for stream in streams.copy():
            stream.close()
        pool.shutdown()
