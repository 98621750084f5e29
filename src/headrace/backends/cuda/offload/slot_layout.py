"""How the GPU's expert memory is cut into slots. Nothing here touches a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from headrace.backends.blocks import MoE
from headrace.backends.cuda.runtime.arena import aligned
from headrace.backends.cuda.runtime.kernel import ceil_div

SEGMENT_BYTES = 4096  # as in segments.cuh
MOST_PARTS = 6  # MAX_PARTS in experts/mailbox.h
CUT_BYTES = 8 * (3 + 3 * MOST_PARTS)


def part_offsets(block: MoE) -> list[int]:
    """Where each of an expert's parts lies in its slot, and then the slot's size."""
    return [0, *accumulate(aligned(part.nbytes) for part in block.experts.parts(0))]


def first_segments(block: MoE) -> list[int]:
    """With which piece each of an expert's parts starts, and then the number of pieces."""
    counts = (ceil_div(part.nbytes + 127, SEGMENT_BYTES) for part in block.experts.parts(0))
    return [0, *accumulate(counts)]


def segment_table(block: MoE, sources: int) -> list[int]:
    """The kernels' `Cut`."""
    parts, firsts = block.experts.parts(0), first_segments(block)
    table = [sources, len(parts), firsts[-1]]
    for first, offset, part in zip(firsts, part_offsets(block), parts, strict=False):
        table += first, offset, part.nbytes
    return table + [firsts[-1], 0, 0] * (MOST_PARTS - len(parts))


def expert_sizes(moes: Sequence[MoE]) -> list[int]:
    """The slot that each expert needs, layer after layer."""
    return [size for block in moes for size in part_offsets(block)[-1:] * len(block.experts)]


def least_bytes(moes: Sequence[MoE], tokens: int = 1) -> int:
    """Room for the experts that so many tokens use in one layer."""
    used = max((min(len(m.experts), tokens * m.top_k) for m in moes), default=0)
    return min(used * max(expert_sizes(moes), default=0), sum(expert_sizes(moes)))


@dataclass(frozen=True)
class SlotLayout:
    """An expert may take any slot it fits. The largest come first, and are never lent."""

    sizes: list[int]
    holds_all: bool  # slot i then holds expert i for good
    universal: int  # slots that fit every expert and are never lent


def cut_slots(moes: Sequence[MoE], nbytes: int, lendable: int) -> SlotLayout:
    """Slots in `nbytes`, of which a prompt may borrow the last `lendable`."""
    experts = expert_sizes(moes)
    if sum(experts) + lendable <= nbytes:
        return SlotLayout(experts, True, len(experts))
    experts.sort(reverse=True)
    # Two layers' worth lets one layer arrive while another runs, whatever their sizes.
    two_layers = min(len(experts), 2 * max(len(block.experts) for block in moes))
    universal = min(two_layers, (nbytes - lendable) // experts[0])
    sizes = [experts[0]] * universal
    # The others follow the model's own mix of sizes.
    share, room = min(1, nbytes / sum(experts)), nbytes - sum(sizes)
    while len(sizes) < len(experts):
        size = experts[min(len(experts) - 1, int(len(sizes) / share))]
        if size > room:
            break
        sizes.append(size)
        room -= size
    return SlotLayout(sizes, False, universal)
