"""Launching kernels: for real, into a graph, or only to learn which ones are needed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from headrace.backends.cuda.runtime.kernel import (
    Arguments,
    Flatten,
    Grid,
    Kernel,
    field_names,
    flattener,
)

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device, Graph, Stream


class Launch(NamedTuple):
    label: str
    kernel: Kernel
    nbytes: int
    grid: Grid
    values: list[float]


@dataclass(slots=True)
class _Known:
    """What a kernel's first launch showed."""

    named: Kernel
    flatten: Flatten
    is_loaded: bool = False


class Launcher:
    def __init__(self, device: "Device", report: Callable[[str], None]) -> None:
        self.device = device
        self.target = device.target
        self.report = report
        self.rehearsing = False
        self._launches: list[Launch] | None = None
        self._overlap = False
        self._after_each: Callable[[], None] | None = None
        self._known: dict[Kernel, _Known] = {}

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
        if not (known := self._known.get(kernel)):
            named = kernel._replace(fields=tuple(field_names(arguments)))
            known = self._known[kernel] = _Known(named, flattener(arguments))
        values = [*known.flatten(arguments)]
        if self._launches is not None:
            self._launches.append(Launch(label, known.named, nbytes, grid, values))
        if self.rehearsing:
            return
        if not known.is_loaded:
            self.device.load([known.named], self.report)
            known.is_loaded = True
        self.device.launch(known.named, grid, values, stream, overlap=self._overlap)
        if self._after_each:
            self._after_each()
        if self._launches is not None:
            self._overlap = self.target.overlaps_kernels

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes and not self.rehearsing:
            self.device.copy(target, source, nbytes)

    def zero(self, address: int, nbytes: int) -> None:
        if nbytes and not self.rehearsing:
            self.device.zero(address, nbytes)

    def rehearse(self, work: Callable[[], None]) -> list[Launch]:
        """What `work` would launch."""
        self.rehearsing, self._launches = True, []
        try:
            work()
            return self._launches
        finally:
            self.rehearsing, self._launches = False, None

    def record(self, work: Callable[[], None]) -> list[Launch]:
        """What `work` would launch, loaded."""
        launches = self.rehearse(work)
        self.device.load([*dict.fromkeys(launch.kernel for launch in launches)], self.report)
        return launches

    def repeat(self, launches: list[Launch]) -> None:
        for launch in launches:
            self.device.launch(launch.kernel, launch.grid, launch.values)

    def capture(
        self,
        before: Callable[[], None],
        work: Callable[[], None],
        after_each: Callable[[], None] | None = None,
    ) -> "tuple[Graph, list[Launch]]":
        """A graph of the copies in `before`, then the kernels in `work`, each overlapping the last
        and followed by whatever `after_each` puts on the device."""

        def both() -> None:
            before()
            work()

        self._launches, self._after_each = [], after_each
        try:
            return self.device.capture(both), self._launches
        finally:
            self._launches, self._after_each, self._overlap = None, None, False
