"""A request whose masks are slow sits steps out, so that it slows only itself."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.engines import NoRepeats, ask_all
from support.scripted import FakeBackend, hollow_model, small_capacity

from headrace.engine import Engine
from headrace.engine.model_runner import ModelRunner
from headrace.engine.requests import Request

STEP_SECONDS, TOKENS = 0.005, 150


@dataclass
class Clock:
    now: float = 1.0

    def __call__(self):
        return self.now


def seconds_of(monkeypatch, on_gpu, *mask_seconds):
    """On a posed clock, how long each request takes. Its masks cost what its function says."""
    clock = Clock()
    for name in ("core.perf_counter", "core.thread_time", "scheduler.perf_counter"):
        monkeypatch.setattr(f"headrace.engine.{name}", clock)

    def step(kind):
        clock.now += STEP_SECONDS

    def slow(cost):
        costs = map(cost, range(TOKENS))

        class Slow(NoRepeats):
            def allowed(self):
                clock.now += next(costs)
                return super().allowed()

        return Request([1], max_tokens=TOKENS, constraint=Slow())

    capacity = small_capacity()
    backend = FakeBackend(capacity, lambda history: np.zeros(32, np.float32), step)
    with Engine(ModelRunner(hollow_model(32), capacity, *[backend] * (1 + on_gpu))) as engine:
        replies = ask_all(engine, [*map(slow, mask_seconds)])
        assert all(len(reply.ids) == TOKENS for reply in replies)
    return [reply.tokens[-1].time - 1 for reply in replies]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_slow_masks_cost_the_others_little(monkeypatch, on_gpu):
    quick, slow = seconds_of(monkeypatch, on_gpu, lambda at: 0, lambda at: 0.03)
    assert quick < 1.15 * TOKENS * STEP_SECONDS + 0.15
    assert slow < quick + TOKENS * (STEP_SECONDS + 0.03)  # alone, it never rests


def test_the_odd_slow_mask_keeps_its_place_in_the_batch(monkeypatch):
    first, second = seconds_of(
        monkeypatch, True, lambda at: 0, lambda at: 0.001 if at % 50 else 0.04
    )
    assert first == second
