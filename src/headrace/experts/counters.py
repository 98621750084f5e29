"""What the tiers have done so far."""

from dataclasses import dataclass
from enum import IntEnum
from operator import add, sub


class Tier(IntEnum):
    DISK = 0
    RAM = 1
    GPU = 2


@dataclass(frozen=True)
class TierCounters:
    """A use is one expert needed by one layer of one batch, counted in the tier that had it."""

    gpu_hits: int = 0
    ram_hits: int = 0
    disk_reads: int = 0
    disk_bytes: int = 0
    link_bytes: int = 0  # copied from RAM to the GPU
    cpu_assists: int = 0  # of the GPU's misses, those the CPU computed

    @property
    def uses(self) -> int:
        return self.gpu_hits + self.ram_hits + self.disk_reads

    def __add__(self, other: "TierCounters") -> "TierCounters":
        return TierCounters(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "TierCounters") -> "TierCounters":
        return TierCounters(*map(sub, vars(self).values(), vars(other).values()))
