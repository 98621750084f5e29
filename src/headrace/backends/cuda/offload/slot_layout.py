"""How the GPU's expert memory is cut into slots. Nothing here touches a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from headrace.backends.cuda.runtime.kernel import Arguments, ceil_div
from headrace.backends.lowering import aligned
from headrace.layers.ops import MoE

SEGMENT_BYTES = 4096  # as in segments.cuh
MOST_PARTS = 9  # MAX_PARTS in experts/mailbox.h
CUT_BYTES = 8 * (3 + 3 * MOST_PARTS)


def part_offsets(moe: MoE) -> list[int]:
    """Where each of an expert's parts lies in its slot, and then the slot's size."""
    return [0, *accumulate(aligned(part.nbytes) for part in moe.experts.parts(0))]


def first_segments(moe: MoE) -> list[int]:
    """With which segment each of an expert's parts starts, and then the number of segments."""
    counts = (ceil_div(part.nbytes + 127, SEGMENT_BYTES) for part in moe.experts.parts(0))
    return [0, *accumulate(counts)]


def cut_of(moe: MoE, sources: int) -> Arguments:
    """The kernels' `Cut`."""
    firsts, sizes = first_segments(moe), [part.nbytes for part in moe.experts.parts(0)]
    unused = [(firsts[-1], 0, 0)] * (MOST_PARTS - len(sizes))
    parts = [
        {"first_segment": first, "offset": offset, "bytes": nbytes}
        for first, offset, nbytes in (*zip(firsts, part_offsets(moe), sizes, strict=False), *unused)
    ]
    return {"sources": sources, "part_count": len(sizes), "segments": firsts[-1], "parts": parts}


def expert_sizes(moes: Sequence[MoE]) -> list[int]:
    """The slot that each expert needs, layer after layer."""
    return [size for moe in moes for size in part_offsets(moe)[-1:] * len(moe.experts)]


def least_bytes(moes: Sequence[MoE], tokens: int = 1) -> int:
    """Room for the experts that so many tokens use in one layer."""
    used = max((min(len(moe.experts), tokens * moe.top_k) for moe in moes), default=0)
    return min(used * universal_bytes(moes), full_bytes(moes))


def full_bytes(moes: Sequence[MoE]) -> int:
    return sum(part_offsets(moe)[-1] * len(moe.experts) for moe in moes)


@dataclass(frozen=True)
class SlotLayout:
    """An expert may take any slot it fits. The largest come first, and are never lent."""

    sizes: list[int]
    holds_all: bool  # slot i then holds expert i for good
    universal: int  # slots that fit every expert and are never lent

    def fits_two_layers(self, moes: Sequence[MoE]) -> bool:
        """Whether one layer can arrive while another runs."""
        return layers_held(moes, self.universal) == 2


def layers_held(moes: Sequence[MoE], universal: int) -> int:
    """By so many universal slots. Two are as good as all."""
    if universal >= _two_layers(moes):
        return 2
    return int(universal >= max(len(moe.experts) for moe in moes))


def universal_bytes(moes: Sequence[MoE]) -> int:
    return max((part_offsets(moe)[-1] for moe in moes), default=0)


def _two_layers(moes: Sequence[MoE]) -> int:
    experts = [len(moe.experts) for moe in moes]
    return min(sum(experts), 2 * max(experts))


def cut_slots(moes: Sequence[MoE], nbytes: int, lendable: int) -> SlotLayout:
    """Slots in `nbytes`, of which a prompt may borrow the last `lendable`."""
    experts = expert_sizes(moes)
    if sum(experts) + lendable <= nbytes:
        return SlotLayout(experts, True, len(experts))
    experts.sort(reverse=True)
    # Two layers' worth lets one layer arrive while another runs, whatever their sizes.
    universal = min(_two_layers(moes), (nbytes - lendable) // experts[0])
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
