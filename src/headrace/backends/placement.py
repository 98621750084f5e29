"""What the planner hands a backend, and what a backend tells the planner it will need."""

from dataclasses import astuple, dataclass
from typing import Literal

from headrace.layers.ops import MoE
from headrace.layers.trace import Stage, Trace

PAGE_TOKENS = 64

KvType = Literal["f16", "q8"]
GraphDedup = Literal["off", "exact", "coarse"]
# The fields of Footprint that are allocated. Each allocation of "kv" is an array of all pages.
Use = Literal["dense", "kv", "state", "workspace"]


@dataclass(frozen=True)
class Capacity:
    """Sizes that every backend of one engine shares.

    Page ids are `range(pages)` and state slots `range(state_slots)`; a backend that
    needs spare ones for padding adds its own.
    """

    context: int  # most tokens in one sequence
    pages: int
    state_slots: int
    sequences: int  # most spans in one step
    step_rows: int  # most tokens in one step, over all its spans
    chunk: int  # most tokens in one kernel call of a prompt
    pass_tokens: int  # most tokens of a prompt that go through the layers together
    kv_type: KvType = "f16"
    ram_state_slots: int = 0  # after those, and only for snapshots; even a GPU keeps them in RAM
    trail_slots: int = 8  # for a step's drafts, beside those of absent sequences
    lingering_pages: int | None = None  # that the prefix cache keeps for short sequences; None: all


@dataclass(frozen=True)
class Placement:
    """The layers one device runs, and the memory it may cache experts in."""

    stage: Stage
    capacity: Capacity
    slot_bytes: int = 0
    streamed: tuple[Trace, ...] = ()  # the CPU's layers, if a GPU runs them too on long prompts
    layer_buffers: int = 0  # how many of those it holds at once

    @property
    def moes(self) -> tuple[MoE, ...]:
        return self.stage.moes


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
    host_state: int = 0  # and for its `ram_state_slots`

    @property
    def fixed(self) -> int:
        return self.dense + self.kv + self.state + self.workspace + self.runtime

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))
