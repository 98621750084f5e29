"""Which models are loaded: those in use, and idle ones for as long as there is room."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic

from headrace.errors import HeadraceError
from headrace.server.card import ModelCard
from headrace.server.http.errors import ApiError, shutting_down
from headrace.server.supervisor.worker import Serve, Worker, running_worker

logger = logging.getLogger("headrace.server")


@dataclass(frozen=True)
class Budgets:
    ram: int
    vram: Counter[int]  # by each GPU's ordinal

    def hold(self, shares: Sequence["Budgets"]) -> bool:
        vram = sum((share.vram for share in shares), Counter[int]())
        return sum(share.ram for share in shares) <= self.ram and vram <= self.vram


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    share: Budgets  # its worker's own
    serve: Serve
    idle_seconds: float


@dataclass(eq=False)
class Stay:
    """One model's time in memory, from its first request to the end of its process."""

    model: ServedModel
    idle_seconds: float
    task: asyncio.Task[None] = field(init=False)
    worker: Worker | None = None  # once it is loaded
    failure: ApiError = field(default_factory=shutting_down)  # why it has no worker
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # loaded, or failed
    users: int = 0
    used_at: float = 0.0
    timer: asyncio.TimerHandle | None = None
    stopping: bool = False

    @property
    def seconds_left(self) -> float:
        return self.idle_seconds - (0 if self.users else monotonic() - self.used_at)

    def stop(self) -> None:
        if not self.stopping:  # a second cancellation would cut short the wait for its process
            self.stopping = True
            self.task.cancel()


class ModelPool:
    """Models take their turns for room in the order asked, and no reply is cut short for it."""

    def __init__(self, budgets: Budgets) -> None:
        self.current: dict[str, Stay] = {}  # by name, the stay that a new request joins
        self.loads: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self._budgets = budgets
        self._holding: list[Stay] = []  # memory, including those on their way out
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def using(
        self, model: ServedModel, idle_seconds: float | None = None
    ) -> AsyncIterator[Worker]:
        """`idle_seconds` takes the place of the model's own, until it is unloaded."""
        stay = self.current.get(model.card.name) or self._begin(model)
        stay.users += 1
        if idle_seconds is not None:
            stay.idle_seconds = idle_seconds
        if stay.timer:
            stay.timer.cancel()
        try:
            await stay.settled.wait()
            if not stay.worker:
                raise stay.failure
            yield stay.worker
        finally:
            self._leave(stay)

    def unload(self, model: ServedModel) -> None:
        if stay := self.current.get(model.card.name):
            self._retire(stay)

    def loaded(self, name: str) -> Stay | None:
        serving = (stay for stay in reversed(self._holding) if stay.worker and not stay.stopping)
        return next((stay for stay in serving if stay.model.card.name == name), None)

    def stop(self) -> None:
        """Without waiting for replies, which each worker ends with an error."""
        for stay in (*self.current.values(), *self._holding):
            stay.stop()

    async def close(self) -> None:
        self.stop()
        await asyncio.gather(*(stay.task for stay in self._holding), return_exceptions=True)

    def _begin(self, model: ServedModel) -> Stay:
        stay = self.current[model.card.name] = Stay(model, model.idle_seconds)
        stay.task = asyncio.create_task(self._keep(stay))
        stay.task.add_done_callback(lambda _: self._forget(stay))
        return stay

    def _leave(self, stay: Stay) -> None:
        stay.users -= 1
        stay.used_at = monotonic()
        if stay.users:
            return
        if not self._is_current(stay) or stay not in self._holding:
            self._retire(stay)
        elif math.isfinite(stay.idle_seconds):
            loop = asyncio.get_running_loop()
            stay.timer = loop.call_later(stay.idle_seconds, self._retire, stay)

    def _is_current(self, stay: Stay) -> bool:
        return self.current.get(stay.model.card.name) is stay

    def _retire(self, stay: Stay) -> None:
        """It takes no new requests, and stops after its last."""
        if self._is_current(stay):
            del self.current[stay.model.card.name]
        if not stay.users:
            stay.stop()

    def _forget(self, stay: Stay) -> None:
        self._retire(stay)
        stay.settled.set()
        if stay in self._holding:
            self._holding.remove(stay)
            logger.info("%s is unloaded", stay.model.card.name)

    async def _keep(self, stay: Stay) -> None:
        name = stay.model.card.name
        async with self._turn:
            await self._make_room(stay.model.share)
            self._holding.append(stay)
        logger.info("Loading %s", name)
        self.loads[name] += 1
        try:
            async with running_worker(stay.model.serve) as stay.worker:
                stay.settled.set()
                problem = f"The process of {name} {await stay.worker.failure()}."
                stay.stopping = True
                self._retire(stay)
        except (HeadraceError, OSError) as error:
            problem = f"{name} could not be loaded. {error}"
            stay.failure = ApiError(503, problem)
        self.failures[name] += 1
        logger.error("%s", problem)

    async def _make_room(self, share: Budgets) -> None:
        kept = [share]
        for stay in sorted(self._holding, key=lambda one: (not one.users, -one.used_at)):
            if self._is_current(stay) and self._budgets.hold([*kept, stay.model.share]):
                kept.append(stay.model.share)
            else:
                self._retire(stay)
        while not self._budgets.hold([share, *(stay.model.share for stay in self._holding)]):
            tasks = [stay.task for stay in self._holding]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
