"""Which layers each GPU runs, and which are left to the CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from headrace.backends.placement import Footprint
from headrace.planner.needs import Needs, Sizes, least_bytes

Need = Callable[[Footprint], int]


class Splitter:
    """`vram` has each GPU's budget. Each gets at least one layer."""

    def __init__(self, needs: Needs, vram: Sequence[int]) -> None:
        self._needs, self._vram = needs, vram
        self._cuts = needs.model.cuts

    @property
    def host_layers(self) -> Sequence[int]:
        """The numbers of layers that the CPU can take."""
        return self._cuts[: len(self._cuts) - len(self._vram) + 1]

    def dealt(self, sizes: Sizes) -> Sizes:
        """In proportion to the budgets, so that each GPU holds the same share of its experts."""
        if len(self._vram) < 2:
            return sizes
        before = [*accumulate(self._needs.layer_bytes(sizes), initial=0)]
        on_host, firsts = before[sizes.host_layers], [sizes.host_layers]
        for card in range(1, len(self._vram)):
            share = sum(self._vram[:card]) / max(1, sum(self._vram))
            wanted = on_host + share * (before[-1] - on_host)
            possible = self._cuts[: len(self._cuts) - len(self._vram) + card + 1]
            firsts.append(min((abs(before[n] - wanted), n) for n in possible if n > firsts[-1])[1])
        return replace(sizes, cuts=tuple(firsts[1:]))

    def on_gpus(self, sizes: Sizes) -> Sizes:
        """Every layer on a GPU. If they do not fit, it is the first GPU that has too many."""
        if len(self._vram) < 2:
            return replace(sizes, host_layers=0) if self._vram else sizes
        sizes = self.dealt(replace(sizes, host_layers=0))
        if sum(map(_whole_bytes, self._needs.vram(sizes))) <= sum(self._vram):
            whole = self._evened(sizes, _whole_bytes)
            budgets = zip(self._needs.vram(whole), self._vram, strict=True)
            if all(_whole_bytes(footprint) <= budget for footprint, budget in budgets):
                return whole
        return self._evened(sizes, least_bytes)

    def split(self, sizes: Sizes) -> Sizes:
        """Moves as few layers to the CPU as will let the rest fit the GPUs."""
        if not self._vram:
            return sizes
        return self._shed(self.on_gpus(sizes), 0, least_bytes, to_next=False)

    def _evened(self, sizes: Sizes, need: Need) -> Sizes:
        """What does not fit goes on to the last GPU, and from there back to the first."""
        for card in range(len(self._vram) - 1):
            sizes = self._shed(sizes, card, need, to_next=True)
        for card in range(len(self._vram) - 1, 0, -1):
            sizes = self._shed(sizes, card, need, to_next=False)
        return sizes

    def _shed(self, sizes: Sizes, card: int, need: Need, *, to_next: bool) -> Sizes:
        """A GPU hands a neighbour as few layers as it must, or else all that it can."""
        bounds = [sizes.host_layers, *sizes.cuts, self._needs.layers]
        inner = [n for n in self._cuts if bounds[card] < n < bounds[card + 1]]
        leaner = [sizes]
        for cut in reversed(inner) if to_next else inner:
            bounds[card + to_next] = cut
            leaner.append(replace(sizes, host_layers=bounds[0], cuts=tuple(bounds[1:-1])))

        def excess(index: int) -> int:
            placement = self._needs.placements(leaner[index])[1 + card]
            return need(self._needs.on_gpu(placement)) - self._vram[card]

        too_few, enough = 0, len(leaner) - 1
        if excess(too_few) <= 0:
            return sizes
        # Layers are much alike, so interpolating takes half the footprints that bisecting does.
        while enough - too_few > 1 and excess(enough) <= 0:
            fraction = excess(too_few) / (excess(too_few) - excess(enough))
            guess = min(too_few + math.ceil(fraction * (enough - too_few)), enough - 1)
            too_few, enough = (too_few, guess) if excess(guess) <= 0 else (guess, enough)
        return leaner[enough]


def _whole_bytes(footprint: Footprint) -> int:
    return footprint.fixed + footprint.full_slot_bytes
