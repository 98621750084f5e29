"""The model as the routes see it."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

from headrace.engine import Engine
from headrace.platform.processors import usable_processors
from headrace.server.job import Job
from headrace.server.metrics import Metrics
from headrace.server.preparation import Preparer
from headrace.server.run import Pump, Run
from headrace.server.settings import Settings
from headrace.text import TextKit

T = TypeVar("T")

logger = logging.getLogger("headrace.server")

_PREPARING_THREADS = 2  # each may hold a long prompt's worth of memory
_REMEMBERED_NOTES = 256


class Service:
    def __init__(self, engine: Engine, text: TextKit, name: str, settings: Settings) -> None:
        self.engine = engine
        self.text = text
        self.name = name
        self.settings = settings
        self.created = int(time.time())
        self.preparer = Preparer(text, engine.context)
        self.metrics = Metrics(engine)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "headrace-prepare")
        self._noted: set[str] = set()

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Run something slow without holding up other clients' streams."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def start(self, job: Job) -> Run:
        choices = await self.off_loop(lambda: self.preparer.choices(job))
        return Run(self.engine, self._pump, choices, job.n)

    def record(self, path: str, run: Run) -> None:
        self.metrics.observe(run)
        logger.info(
            "%s: %d prompt tokens (%d cached), %d generated, %.1f s%s",
            path,
            run.usage.prompt_tokens,
            run.usage.cached_tokens,
            run.usage.output_tokens,
            time.perf_counter() - run.started,
            "; the client left" if run.abandoned else "",
        )

    def note_skipped(self, what: str, name: object) -> None:
        """Log that part of a request was left out, once, since agents repeat it every turn."""
        line = f"skipped the {what} {ascii(name)[:80]}"
        if line not in self._noted and len(self._noted) < _REMEMBERED_NOTES:
            self._noted.add(line)
            logger.warning(line)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    @cached_property
    def _pump(self) -> Pump:
        plan = self.engine.plan
        computing = plan.threads if plan and plan.host_layers else 0
        return Pump(spare_core=computing < usable_processors().logical)
