"""What the planner hands a backend, and what a backend tells the planner it will need."""

from dataclasses import dataclass
from typing import Literal

from headrace.backends.blocks import Block, LMHead, MoE

PAGE_TOKENS = 64

KvType = Literal["f16", "q8"]
GraphDedup = Literal["off", "exact", "coarse"]


@dataclass(frozen=True)
class Capacity:
    """Sizes that every backend of one engine shares.

    Page ids are `range(pages)` and recurrent-state slots `range(state_slots)`; a backend that
    needs spare ones for padding adds its own.
    """

    context: int  # most tokens in one sequence
    pages: int
    state_slots: int
    sequences: int  # most spans in one step
    step_rows: int  # most tokens in one step, over all its spans
    chunk: int  # most tokens in one piece of a prompt
    window: int  # most tokens of a prompt that go through the layers together
    kv_type: KvType = "f16"
    ram_state_slots: int = 0  # beside a GPU, for more snapshots; the backends never see them


@dataclass(frozen=True)
class Placement:
    """The blocks one device runs, in order, and the memory it may cache experts in."""

    hidden_size: int
    blocks: tuple[Block, ...]
    capacity: Capacity
    slot_bytes: int = 0

    @property
    def moes(self) -> tuple[MoE, ...]:
        return tuple(block for block in self.blocks if isinstance(block, MoE))

    @property
    def vocabulary_size(self) -> int:
        return max((b.matrix.shape[0] for b in self.blocks if isinstance(b, LMHead)), default=1)


@dataclass(frozen=True)
class Footprint:
    """Bytes a placement takes on its device. `slot_bytes` comes on top of `fixed`."""

    dense: int
    kv: int
    state: int
    workspace: int
    runtime: int  # the CUDA context, kernels and graphs
    least_slot_bytes: int  # below this the placement cannot run
    full_slot_bytes: int  # from this on every expert is resident
    host: int = 0  # RAM that a GPU backend needs besides the expert tiers

    @property
    def fixed(self) -> int:
        return self.dense + self.kv + self.state + self.workspace + self.runtime
