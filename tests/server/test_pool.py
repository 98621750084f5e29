"""Which models the supervisor keeps in memory, with stand-ins for their processes."""

import asyncio
import functools
import math
import random
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest

from headrace.errors import ModelError
from headrace.server.http.errors import ApiError
from headrace.server.supervisor import pool as pool_module
from headrace.server.supervisor import worker as worker_module
from headrace.server.supervisor.pool import Budgets, ModelPool, ServedModel

BUDGETS = Budgets(ram=10, vram=Counter({0: 10}))


class Process:
    """Fails the test if those that run together ever exceed the budgets."""

    def __init__(self, name, share, running):
        self.name, self.share, self._running = name, share, running
        self.crashed = asyncio.Event()

    async def failure(self):
        await self.crashed.wait()
        return "crashed"

    async def __aenter__(self):
        if self.name == "damaged":
            raise ModelError("Its file is cut short.")
        self._running.append(self)
        assert sum(one.share.ram for one in self._running) <= BUDGETS.ram
        assert sum((one.share.vram for one in self._running), Counter()) <= BUDGETS.vram
        return self

    async def __aexit__(self, *exception):
        await turns(3)  # memory comes back a little after the request to stop
        self._running.remove(self)


def test_each_gpu_is_a_budget_of_its_own():
    both = Budgets(10, Counter({0: 8, 1: 4}))
    first, second = Budgets(1, Counter({0: 8})), Budgets(1, Counter({1: 3}))
    assert both.hold([first, second]) and not both.hold([second, second])


class Rig:
    def __init__(self):
        self.pool, self.running = ModelPool(BUDGETS), []

    def model(self, name, ram, vram=0, idle_seconds=math.inf):
        share = Budgets(ram, Counter({0: vram}))
        start = functools.partial(Process, name, share, self.running)
        return ServedModel(SimpleNamespace(name=name), share, start, idle_seconds)

    async def use(self, model, until=None, **more):
        async with self.pool.using(model, **more) as process:
            await (until.wait() if until else turns(2))
            assert process in self.running or process.crashed.is_set()
            return process

    async def names(self):
        await turns(30)
        return sorted(process.name for process in self.running)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(pool_module, "running_worker", lambda start: start())


def scenario(steps):
    async def played():
        rig = Rig()
        async with asyncio.timeout(60):
            await steps(rig)
            await rig.pool.close()
        assert rig.running == []

    def test():
        asyncio.run(played())

    return test


@scenario
async def test_room_comes_from_the_longest_unused_and_only_as_much_as_is_needed(rig):
    for model in (rig.model("tiny", 1), rig.model("old", 4), rig.model("recent", 4)):
        await rig.use(model)
    await rig.use(rig.model("new", 5))
    assert await rig.names() == ["new", "recent", "tiny"]


@scenario
async def test_a_busy_model_finishes_its_replies_but_cannot_starve_another(rig):
    first, second, done = rig.model("a", 1, vram=6), rig.model("b", 1, vram=6), asyncio.Event()
    order = []

    async def use(model, until=None):
        order.append((await rig.use(model, until)).name)

    tasks = []
    for model, until in [(first, done), (second, None), (first, None), (second, None)]:
        tasks.append(asyncio.create_task(use(model, until)))
        assert await rig.names() == ["a"]
    done.set()
    await asyncio.gather(*tasks)
    assert order == ["a", "b", "b", "a"] and rig.pool.loads == {"a": 2, "b": 1}


@scenario
async def test_a_model_that_nobody_waits_for_any_more_is_not_loaded(rig):
    done = asyncio.Event()
    busy = asyncio.create_task(rig.use(rig.model("a", 6), done))
    await rig.names()
    impatient = asyncio.create_task(rig.use(rig.model("b", 6)))
    await rig.names()
    impatient.cancel()
    await rig.names()
    done.set()
    await busy
    assert "b" not in await rig.names() and not rig.pool.loads["b"]


@scenario
async def test_a_model_is_unloaded_when_idle_but_never_under_a_request(rig):
    model, done = rig.model("a", 1, idle_seconds=0.01), asyncio.Event()
    await rig.use(model)
    slow = asyncio.create_task(rig.use(model, done))
    await asyncio.sleep(0.03)
    assert await rig.names() == ["a"]
    done.set()
    await slow
    await rig.use(rig.model("b", 1, idle_seconds=0.01), idle_seconds=math.inf)
    await asyncio.sleep(0.03)
    assert await rig.names() == ["b"]


@scenario
async def test_a_failed_load_tells_those_who_wait_and_gives_its_room_back(rig):
    with pytest.raises(ApiError) as refused:
        await rig.use(rig.model("damaged", 10))
    assert refused.value.message == "damaged could not be loaded. Its file is cut short."
    await rig.use(rig.model("whole", 10))
    assert rig.pool.failures == {"damaged": 1}


@scenario
async def test_any_mix_of_requests_crashes_and_departures_keeps_the_budgets(rig):
    draw = random.Random(0)
    models = [rig.model(str(n), draw.randint(1, 9), draw.randint(0, 7)) for n in range(6)]
    tasks = []
    for _ in range(1000):
        idle_seconds = draw.choice([None, 0, math.inf])
        tasks.append(asyncio.create_task(rig.use(draw.choice(models), idle_seconds=idle_seconds)))
        await turns(draw.randint(0, 12))
        if draw.random() < 0.3:
            draw.choice(tasks[-4:]).cancel()
        if draw.random() < 0.1 and rig.running:
            draw.choice(rig.running).crashed.set()
        if draw.random() < 0.1:
            rig.pool.unload(draw.choice(models))
    await asyncio.wait(tasks)
    assert len([task.result() for task in tasks if not task.cancelled()]) > 600


def test_a_worker_whose_engine_is_unhealthy_counts_as_failed(monkeypatch):
    statuses = [200, 200, 503]
    transport = httpx.MockTransport(lambda request: httpx.Response(statuses.pop(0)))
    client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
    monkeypatch.setattr(worker_module, "_HEALTH_SECONDS", 0.001)
    worker = worker_module.Worker(SimpleNamespace(ending=asyncio.Event().wait), client)
    assert "engine has failed" in asyncio.run(worker.failure()) and statuses == []
