"""Timing a graph's kernels as they really run, each overlapping the last.

An event between two kernels would keep them apart, which doubles a step. A kernel that reads the
clock does not, and what it costs itself is measured on a run of them.
"""

from collections.abc import Callable
from itertools import count

import numpy as np

from headrace.backends.cuda.runtime.kernel import CudaKernel
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.protocol import Lap

STAMP = CudaKernel("timeline.cuh", "Stamp", ("time",))
IDLE_STAMPS = 16
MOST_STAMPS = 1 << 14


class Timeline:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._device = launcher, launcher.device
        self._device.load([STAMP], launcher.report)
        self._times = self._device.allocate(8 * MOST_STAMPS)

    def run(
        self, before: Callable[[], None], work: Callable[[], None], beside: Callable[[], None]
    ) -> list[Lap]:
        """A lap lasts from the end of one kernel to the end of the next. `before` and `work` are
        as for `Launcher.capture`, and `beside` is called once the graph has started."""
        device, places = self._device, count()

        def stamp(overlap: bool = self._launcher.target.overlaps_kernels) -> None:
            place = next(places)
            assert place < MOST_STAMPS
            device.launch(STAMP, (1, 1, 1), [self._times + 8 * place], overlap=overlap)

        def stamped_work() -> None:
            stamp(overlap=False)
            work()
            for _ in range(IDLE_STAMPS):
                stamp()

        graph, launches = self._launcher.capture(before, stamped_work, stamp)
        device.replay(device.instantiate(graph))
        beside()
        times = device.download(self._times, 8 * next(places)).view(np.int64)
        laps, idle = np.split(np.diff(np.maximum.accumulate(times)) / 1e9, [len(launches)])
        return [
            Lap(launch.label, seconds, launch.nbytes)
            for launch, seconds in zip(launches, (laps - idle.mean()).tolist(), strict=True)
        ]
