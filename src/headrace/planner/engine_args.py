"""What the user and the engine ask of a plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from headrace.backends.placement import GraphDedup, KvType
from headrace.errors import RequestError
from headrace.sizes import GIB

Device = Literal["auto", "cpu", "cuda"]
Speculation = Literal["off", "auto", "lookup", "mtp"]

PROMPT_CACHE_SIZE = 10 * GIB
IMAGE_TOKENS, MOST_IMAGE_TOKENS = 1024, 16384


@dataclass(frozen=True)
class EngineArgs:
    """None leaves the choice to the planner. What is given is honoured or refused."""

    device: Device = "auto"
    ram: int | None = None  # bounds the process's peak resident memory
    vram: int | None = None  # bounds its peak GPU memory
    threads: int | None = None
    context: int | None = None  # KV room in tokens, shared by all sequences
    chunk: int | None = None
    exact: bool = False
    sequences: int = 1
    kv_type: KvType = "f16"
    cpu_share: float | None = None
    speculate: Speculation = "off"
    graph_dedup: GraphDedup = "off"
    trace: Path | None = None  # where to record the routing
    lora: str | None = None  # an adapter's path or hub id
    image_tokens: int | None = None  # the most that an image becomes; 0 refuses images
    spare_states: int | None = None  # slots for snapshots; fewer when memory is short
    prompt_cache: Path | None = None  # a folder in which prompts outlive the process
    prompt_cache_size: int = PROMPT_CACHE_SIZE
    other_ram: int = 0  # what the caller will allocate besides, such as a server

    def __post_init__(self) -> None:
        kinds = {
            "device": Device,
            "kv_type": KvType,
            "speculate": Speculation,
            "graph_dedup": GraphDedup,
        }
        for name, kind in kinds.items():
            choices = get_args(kind)
            if (value := getattr(self, name)) not in choices:
                raise RequestError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name in (
            "ram",
            "vram",
            "threads",
            "context",
            "chunk",
            "sequences",
            "prompt_cache_size",
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= 1):
                raise RequestError(f"{name} must be a whole number from 1 up, not {value!r}")
        tokens = self.image_tokens
        if tokens is not None and not (
            isinstance(tokens, int) and 0 <= tokens <= MOST_IMAGE_TOKENS
        ):
            raise RequestError(
                f"image_tokens must be from 0 to {MOST_IMAGE_TOKENS}, not {tokens!r}"
            )
        if self.cpu_share is not None and not 0 <= self.cpu_share <= 1:
            raise RequestError(f"cpu_share must be between 0 and 1, not {self.cpu_share}")
        if self.device == "cpu" and self.vram is not None:
            raise RequestError("--vram has no meaning with --device cpu; drop one of the two")
        if self.trace and (self.device == "cuda" or self.vram):
            raise RequestError("--trace records the routing on the CPU; use it with --device cpu")
