"""Snapshots' slots in RAM, whose memory another thread faults in."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from headrace.backends.placement import Capacity
from headrace.engine.cache import groups
from headrace.layers.caches import Recurrent


@pytest.fixture
def started(monkeypatch):
    threads = []

    class Late(threading.Thread):
        def run(self):
            time.sleep(0.05)
            super().run()

        def start(self):
            threads.append(self)
            super().start()

    monkeypatch.setattr(groups, "Thread", Late)
    return threads


def test_only_the_next_slots_are_touched_and_never_after_a_snapshot_is_in_them(started):
    state = np.full(4 * 1024, 7, np.uint8)
    capacity = Capacity(64, 1, 1, 2, 8, 64, 64, ram_state_slots=6)
    store = SimpleNamespace(export=lambda unit: state)
    slots = groups.StateSlots({Recurrent(((1024,),)): store}, capacity)
    assert len(started) == 2
    slots.copy(0, 1)
    assert len(started) == 3
    for thread in started:
        thread.join()
    slots.export(1, kept := np.empty_like(state))
    assert np.array_equal(kept, state)
