"""Where every byte goes."""

from dataclasses import dataclass
from typing import Any, Literal

from headrace.backends.placement import Capacity, Footprint, Placement

VERSION = 1  # of as_dict's layout


@dataclass(frozen=True)
class Account:
    """One memory's budget and what is planned in it.

    For RAM, `footprint.runtime` includes the interpreter, its libraries and the tokenizer, and
    the slots are those of the CPU's layers and of the tier behind the GPU together.
    """

    budget: int
    least: int  # the smallest budget that runs these wishes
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
class Plan:
    """`host` holds the first layers, or all of them and the head; `gpu` holds the rest."""

    notes: tuple[str, ...]  # for the user: the device and why, then whatever had to give
    threads: int
    host_layers: int
    gpu_layers: int
    host: Placement
    gpu: Placement | None
    gpu_host_slot_bytes: int  # the RAM tier behind the GPU's slots
    cpu_share: float | None  # of the GPU's misses; None leaves it to calibration
    ram: Account
    vram: Account | None
    image_tokens: int = 0  # the most that an image becomes; 0 if images have no memory

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.gpu else "cpu"

    @property
    def capacity(self) -> Capacity:
        return self.host.capacity

    @property
    def drafts_with_mtp(self) -> bool:
        return (self.gpu or self.host).stage.mtp_step is not None

    @property
    def streams(self) -> bool:
        return bool(self.gpu and self.gpu.streamed)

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
        }
