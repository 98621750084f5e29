"""Launching kernels: for real, into a graph, or only to learn which ones are needed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from headrace.backends.cuda.runtime.kernel import Arguments, Grid, Kernel, field_names, field_values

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
        self._named: dict[Kernel, Kernel] = {}

    def launch(
        self,
        label: str,
        kernel: Kernel,
        grid: Grid,
        arguments: Arguments,
        *,
        nbytes: int = 0,
        stream: "Stream" = None,
    ) -> None:
        """The compiler checks the arguments' names against the kernel's, and gives their types.

        `nbytes` is the least traffic the kernel causes, for profiles.
        """
        if not (named := self._named.get(kernel)):
            named = self._named[kernel] = kernel._replace(fields=tuple(field_names(arguments)))
        if self._launches is not None:
            self._launches.append(Launch(label, named, nbytes))
        if self.rehearsing:
            return
        self.device.load([named], self.report)
        self.device.launch(named, grid, field_values(arguments), stream, overlap=self._overlap)
        if self._marks is not None:
            self._mark(self._marks)
        elif self._launches is not None:
            self._overlap = self.target.overlaps_kernels

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes and not self.rehearsing:
            self.device.copy(target, source, nbytes)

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
