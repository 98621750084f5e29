"""Experts of random bytes in a file, and ways to see what a store hands out."""

import ctypes

import numpy as np

from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Extent, Tensor


class ExpertFile:
    """One layer for each part size. Keys are 0, 2, 4, ..., and no offset is aligned."""

    def __init__(self, path, part_sizes=(5000, 9000, 5000), experts=8):
        self.path, self.layers, offset = path, {}, 37
        for index, size in enumerate(part_sizes):
            matrices = []
            for _ in range(3):
                extents = [Extent(path, offset + size * n, size) for n in range(experts)]
                matrices.append([Tensor("", (size,), QuantType.FP8, each) for each in extents])
                offset += size * experts
            self.layers[2 * index] = ExpertSet(*matrices)
        self.data = np.random.default_rng(0).bytes(offset)
        self.restore()

    def restore(self):
        self.path.write_bytes(self.data)

    def holds(self, layer, expert, addresses):
        """Whether these addresses have that expert's bytes. Reads 64 bytes past each part."""
        return all(
            ctypes.string_at(int(address), part.nbytes + 64)[:-64]
            == self.data[part.offset : part.offset + part.nbytes]
            and address % 4096 == part.offset % 4096
            for part, address in zip(self.layers[layer].parts(expert), addresses, strict=True)
        )

    def fetch_checked(self, store, layer, experts, clock=0, heat=1.0, **options):
        """Fetch to the end, check every byte, and return the groups of indices."""
        groups = []
        for indices, addresses in start_fetch(store, layer, experts, clock, heat, **options):
            for index, row in zip(indices, addresses, strict=True):
                assert self.holds(layer, experts[index], row)
            groups.append(indices.tolist())
        assert sorted(index for group in groups for index in group) == list(range(len(experts)))
        return groups


def start_fetch(store, layer, experts, clock=0, heat=1.0, **options):
    heats = np.full(len(experts), heat, np.float32)
    return store.fetch(layer, np.array(experts, np.int32), heats, clock, **options)


def resident(store):
    return {
        layer: set(np.flatnonzero(tiers).tolist()) for layer, tiers in store.residency().items()
    }
