"""The tables through which kernels manage the expert slots (expert_slots.cuh)."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.backends.cuda.offload.host_tier import MOST_ASSISTS
from headrace.backends.cuda.offload.residency import ENTRY, moves_bytes
from headrace.backends.cuda.offload.watchdog import Watchdog
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.layers.ops import MoE


class Counters(NamedTuple):
    uses: int
    misses: int
    moved_bytes: int
    foreseen_bytes: int  # of missing experts, which had crossed the link before they were chosen
    assists: int


COUNTER_BYTES, NOTICE_BYTES = 8 * len(Counters._fields), 128


class SlotTables:
    """Addresses, with room for as many slots as there are experts."""

    def __init__(self, arena: Ledger, moes: Sequence[MoE]) -> None:
        experts = max(len(moe.experts) for moe in moes)
        entries = len(moes) * experts
        self.slots, self.entries = arena.take(16 * entries), arena.take(ENTRY.itemsize * entries)
        self.addresses, self.capacities = arena.take(8 * entries), arena.take(4 * entries)
        self.counters, self.link_busy_until = arena.zeros(COUNTER_BYTES), arena.zeros(8)
        self.tallies = arena.zeros(4 * entries)
        self.watchdog = Watchdog(arena)
        self.assisted = arena.take(4 * MOST_ASSISTS)
        self.notices = [arena.zeros(NOTICE_BYTES * moe.top_k) for moe in moes]
        self.moves, *self.layer_moves = (arena.zeros(moves_bytes(experts)) for _ in range(3))
        # Where the host has each part of each expert.
        self.sources = [arena.take(8 * experts * len(moe.experts.parts(0))) for moe in moes]
