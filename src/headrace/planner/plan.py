"""Where every byte goes."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, Literal

from headrace.backends.placement import Capacity, Footprint, Placement

VERSION = 1  # of as_dict's layout


@dataclass(frozen=True)
class Account:
    """One memory's budget and what is planned in it.

    For RAM, `footprint.runtime` includes the interpreter, its libraries and the tokenizer, and
    the slots are those of the CPU's layers and of the tiers behind the GPUs together.
    """

    budget: int
    least: int  # the smallest budget that runs these options
    footprint: Footprint
    slot_bytes: int

    @classmethod
    def filled(cls, budget: int, least: int, footprint: Footprint) -> "Account":
        """Experts get whatever is left, up to what they can use."""
        room = min(budget - footprint.fixed, footprint.full_slot_bytes)
        return cls(budget, least, footprint, max(room, footprint.least_slot_bytes))

    @property
    def planned(self) -> int:
        return self.footprint.fixed + self.slot_bytes

    def __add__(self, other: "Account") -> "Account":
        return Account(
            self.budget + other.budget,
            self.least + other.least,
            self.footprint + other.footprint,
            self.slot_bytes + other.slot_bytes,
        )

    def as_dict(self) -> dict[str, int]:
        return {
            "budget": self.budget,
            "least_budget": self.least,
            "planned": self.planned,
            "dense": self.footprint.dense,
            "kv": self.footprint.kv,
            "state": self.footprint.state,
            "workspace": self.footprint.workspace,
            "runtime": self.footprint.runtime,
            "slots": self.slot_bytes,
            "slots_for_every_expert": self.footprint.full_slot_bytes,
        }


@dataclass(frozen=True)
class PlannedStage:
    """One device's layers and budget."""

    ordinal: int | None  # of its GPU
    placement: Placement
    account: Account
    host_slot_bytes: int = 0  # the RAM tier behind a GPU's slots

    @property
    def device(self) -> str:
        return "cpu" if self.ordinal is None else f"cuda:{self.ordinal}"

    @property
    def layers(self) -> int:
        return len(self.placement.stage.layers)

    def expert_bytes(self, tokens: int) -> int:
        """Their room while the KV cache holds so many tokens. A GPU lends them its empty pages."""
        empty = 0 if self.ordinal is None else max(0, 1 - tokens / self.placement.capacity.context)
        return self.account.slot_bytes + int(empty * self.account.footprint.kv)


@dataclass(frozen=True)
class Plan:
    """The `stages` are in the order of their layers. The first is the CPU's, and may have none."""

    notes: tuple[str, ...]  # for the user: the device and why, then whatever had to give
    threads: int
    stages: tuple[PlannedStage, ...]
    cpu_share: float | None  # of the GPUs' misses; None leaves it to calibration
    image_tokens: int = 0  # the most that an image becomes; 0 if images have no memory

    @property
    def host(self) -> Placement:
        return self.stages[0].placement

    @property
    def gpus(self) -> tuple[PlannedStage, ...]:
        return self.stages[1:]

    @property
    def host_layers(self) -> int:
        return self.stages[0].layers

    @property
    def gpu_layers(self) -> int:
        return sum(gpu.layers for gpu in self.gpus)

    @property
    def ram(self) -> Account:
        return self.stages[0].account

    @property
    def vram(self) -> Account | None:
        """Of all GPUs together."""
        return reduce(add, (gpu.account for gpu in self.gpus)) if self.gpus else None

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.gpus else "cpu"

    @property
    def capacity(self) -> Capacity:
        return self.host.capacity

    @property
    def drafts_with_mtp(self) -> bool:
        return self.stages[-1].placement.stage.mtp_step is not None

    @property
    def layer_buffers(self) -> int:
        return sum(gpu.placement.layer_buffers for gpu in self.gpus)

    def noted(self, note: str) -> "Plan":
        return replace(self, notes=(*self.notes, note))

    def as_dict(self) -> dict[str, Any]:
        capacity = self.capacity
        return {
            "version": VERSION,
            "device": self.device,
            "notes": list(self.notes),
            "threads": self.threads,
            "context": capacity.context,
            "pages": capacity.pages,
            "state_slots": capacity.state_slots,
            "sequences": capacity.sequences,
            "step_rows": capacity.step_rows,
            "chunk": capacity.chunk,
            "window": capacity.pass_tokens,
            "kv_type": capacity.kv_type,
            "cpu_layers": self.host_layers,
            "gpu_layers": self.gpu_layers,
            "ram": self.ram.as_dict(),
            "vram": self.vram.as_dict() if self.vram else None,
            "gpus": [
                {"device": gpu.device, "layers": gpu.layers, "vram": gpu.account.as_dict()}
                for gpu in self.gpus
            ],
        }
