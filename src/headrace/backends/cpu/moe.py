"""Routed experts: the kernels compute those at hand while the store reads the others."""

from collections import Counter
from itertools import pairwise
from time import perf_counter

from headrace.arrays import Floats
from headrace.backends.blocks import MoE
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.weights import Weights
from headrace.experts.store import ExpertStore


class RoutedExperts:
    def __init__(
        self,
        moes: tuple[MoE, ...],
        weights: Weights,
        store: ExpertStore,
        runner: _kernels.Runner,
    ) -> None:
        self.wait_seconds = 0.0
        self._moes = {block: weights.moe(block) for block in moes}
        self._store = store
        self._dispatch = _kernels.Dispatch(runner)
        self._clocks = Counter[int]()
        self._following = {} if store.mapped else dict(pairwise(moes))

    def add(self, block: MoE, hidden: Floats, row_heat: Floats, scale: float) -> None:
        dispatch = self._dispatch
        experts, heat = dispatch.route(self._moes[block], hidden, row_heat)
        self._clocks[block.layer] += len(hidden)
        asked = perf_counter()
        groups = self._store.fetch(block.layer, experts, heat, self._clocks[block.layer])
        self.wait_seconds += perf_counter() - asked
        dispatch.apply_shared()
        asked = perf_counter()
        for indices, addresses in groups:
            self.wait_seconds += perf_counter() - asked
            dispatch.apply(indices, addresses)
            asked = perf_counter()
        dispatch.add_to(hidden, scale)

    def read_ahead(self, finished: MoE, hidden: Floats) -> None:
        """Run the next router early, so that the disk works while the next mixer does.

        The less likely half of its choices measures as no further gain.
        """
        if block := self._following.get(finished):
            guesses = self._dispatch.guess(self._moes[block], hidden)
            self._store.prefetch(block.layer, guesses[: len(guesses) // 2])
