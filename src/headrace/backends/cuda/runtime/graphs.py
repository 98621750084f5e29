"""Captured steps, and the sharing of one executable among graphs that look alike."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.backends.cuda.runtime.launcher import Launch
from headrace.backends.placement import GraphDedup

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device, Executable, Graph


@dataclass
class _Shared:
    executable: "Executable"
    running: "Graph"


class Graphs:
    """Graphs share an executable if they launch the same kernels (`exact`) or only as many
    (`coarse`), and the driver agrees to turn each into the other."""

    def __init__(self, device: "Device", dedup: GraphDedup) -> None:
        self._device = device
        self.dedup = dedup
        self._graphs: dict[Hashable, tuple[Graph, _Shared]] = {}
        self._by_signature: dict[Hashable, _Shared] = {}
        self.executables = 0
        self.refusals: Counter[str] = Counter()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def describe(self) -> str:
        refusals = ", ".join(f"{count} {reason}" for reason, count in self.refusals.items())
        return (
            f"{len(self._graphs)} graphs share {self.executables} executables; "
            f"refused updates: {refusals or 'none'}."
        )

    def add(self, key: Hashable, graph: "Graph", launches: Sequence[Launch]) -> None:
        kernels = tuple(launch.kernel for launch in launches)
        signature = {"off": key, "exact": kernels, "coarse": len(kernels)}[self.dedup]
        shared = self._by_signature.get(signature)
        if not (shared and self._probe(shared, graph)):
            shared = self._by_signature[signature] = _Shared(self._device.instantiate(graph), graph)
            self.executables += 1
        self._graphs[key] = graph, shared

    def replay(self, key: Hashable) -> None:
        graph, shared = self._graphs[key]
        if shared.running is not graph and not self._turn(shared, graph):
            shared = _Shared(self._device.instantiate(graph), graph)
            self._graphs[key] = graph, shared
            self.executables += 1
        self._device.replay(shared.executable)

    def _probe(self, shared: _Shared, graph: "Graph") -> bool:
        before = shared.running
        return self._turn(shared, graph) and self._turn(shared, before)

    def _turn(self, shared: _Shared, graph: "Graph") -> bool:
        if reason := self._device.retarget(shared.executable, graph):
            self.refusals[reason] += 1
            return False
        shared.running = graph
        return True
