"""Launching kernels: for real, into a graph, or only to learn which ones are needed."""

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from headrace.backends.cuda.runtime.kernel import Grid, Kernel

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device, Event, Graph, Stream


class Launch(NamedTuple):
    label: str
    kernel: Kernel
    nbytes: int


class Launcher:
    def __init__(self, device: "Device", report: Callable[[str], None]) -> None:
        self.device = device
        self.target = device.target
        self.report = report
        self.rehearsing = False
        self._launches: list[Launch] | None = None
        self._overlap = False
        self._marks: list[Event] | None = None
        self._formats: dict[Kernel, struct.Struct] = {}

    def launch(
        self,
        label: str,
        kernel: Kernel,
        grid: Grid,
        arguments: Sequence[float],
        *,
        nbytes: int = 0,
        stream: "Stream" = None,
    ) -> None:
        """Integers and addresses are passed as 64-bit integers, and floats as doubles.

        `nbytes` is the least traffic the kernel causes, for profiles.
        """
        if self._launches is not None:
            self._launches.append(Launch(label, kernel, nbytes))
        if self.rehearsing:
            return
        if not (layout := self._formats.get(kernel)):
            self.device.load([kernel], self.report)
            codes = "".join("d" if isinstance(value, float) else "q" for value in arguments)
            layout = self._formats[kernel] = struct.Struct(codes)
        self.device.launch(kernel, grid, layout.pack(*arguments), stream, overlap=self._overlap)
        if self._marks is not None:
            self._mark(self._marks)
        elif self._launches is not None:
            self._overlap = self.target.overlaps_kernels

    def rehearse(self, work: Callable[[], None]) -> list[Launch]:
        """What `work` would launch."""
        self.rehearsing, self._launches = True, []
        try:
            work()
            return self._launches
        finally:
            self.rehearsing, self._launches = False, None

    def capture(
        self,
        before: Callable[[], None],
        work: Callable[[], None],
        marks: "list[Event] | None" = None,
    ) -> "tuple[Graph, list[Launch]]":
        """A graph of the copies in `before`, then the kernels in `work`, each overlapping the last.

        With `marks`, kernels run one at a time, and it gets a timed event before and after each.
        """

        def both() -> None:
            before()
            if marks is not None:
                self._mark(marks)
            work()

        self._launches, self._marks = [], marks
        try:
            return self.device.capture(both), self._launches
        finally:
            self._launches, self._marks, self._overlap = None, None, False

    def _mark(self, marks: "list[Event]") -> None:
        marks.append(self.device.new_event(timed=True))
        self.device.record(marks[-1], in_graph=True)
