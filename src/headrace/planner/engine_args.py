"""What the user and the engine ask of a plan."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from headrace.backends.placement import GraphDedup, KvType
from headrace.errors import RequestError
from headrace.sizes import GIB, parse_size

Vram = int | tuple[int, ...]  # for every GPU, or for each
Speculation = Literal["off", "auto", "lookup", "mtp"]

PROMPT_CACHE_SIZE = 10 * GIB
IMAGE_TOKENS, MOST_IMAGE_TOKENS = 1024, 16384
_NUMBERED_GPUS = re.compile(r" *cuda:[0-9]{1,3} *(, *cuda:[0-9]{1,3} *)*")


def parse_vram(sizes: int | str | Sequence[int | str] | None) -> Vram | None:
    """Read one size, or one for each GPU as in "8GiB,16GiB"."""
    if sizes is None:
        return None
    listed = sizes if isinstance(sizes, list | tuple) else str(sizes).split(",")
    parsed = tuple(map(parse_size, listed))
    return parsed[0] if len(parsed) == 1 else parsed


@dataclass(frozen=True)
class EngineArgs:
    """None leaves the choice to the planner. What is given is honoured or refused."""

    device: str = "auto"  # or cpu, cuda, or GPUs by number as in "cuda:0,cuda:1"
    ram: int | None = None  # bounds the process's peak resident memory
    vram: Vram | None = None  # bounds its peak memory on each GPU
    threads: int | None = None
    context: int | None = None  # KV room in tokens, shared by all sequences
    chunk: int | None = None
    exact: bool = False
    sequences: int = 1
    kv_type: KvType = "f16"
    cpu_share: float | None = None
    speculate: Speculation = "auto"
    graph_dedup: GraphDedup = "off"
    trace: Path | None = None  # where to record the routing
    lora: str | None = None  # an adapter's path or hub id
    image_tokens: int | None = None  # the most that an image becomes; 0 refuses images
    spare_states: int | None = None  # slots for snapshots; fewer when memory is short
    prompt_cache: Path | None = None  # a folder in which prompts outlive the process
    prompt_cache_size: int = PROMPT_CACHE_SIZE
    other_ram: int = 0  # what the caller will allocate besides, such as a server
    shares_memory: bool = False  # so an open context does not grow into what is spare

    def __post_init__(self) -> None:
        self._check_devices()
        kinds = {"kv_type": KvType, "speculate": Speculation, "graph_dedup": GraphDedup}
        for name, kind in kinds.items():
            choices = get_args(kind)
            if (value := getattr(self, name)) not in choices:
                raise RequestError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name in ("ram", "threads", "context", "chunk", "sequences", "prompt_cache_size"):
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
        if self.trace and self.insists_on_gpu:
            raise RequestError("--trace records the routing on the CPU; use it with --device cpu")

    @property
    def insists_on_gpu(self) -> bool:
        return self.device.strip().startswith("cuda") or self.vram is not None

    @property
    def ordinals(self) -> tuple[int, ...]:
        """Of the GPUs that may be used, in the order of their layers."""
        if self.device == "cpu":
            return ()
        return tuple(map(int, re.findall(r"\d+", self.device))) or (0,)

    @property
    def vrams(self) -> tuple[int | None, ...]:
        """One for each of `ordinals`."""
        return self.vram if isinstance(self.vram, tuple) else (self.vram,) * len(self.ordinals)

    def vram_on(self, ordinal: int) -> int | None:
        """What may be taken of one GPU. A lone size also holds for those that are not named."""
        named = zip(self.ordinals, self.vrams, strict=True)
        if nbytes := sum(size or 0 for each, size in named if each == ordinal):
            return nbytes
        return None if isinstance(self.vram, tuple) else self.vram

    def _check_devices(self) -> None:
        is_numbered = isinstance(self.device, str) and _NUMBERED_GPUS.fullmatch(self.device)
        if not (is_numbered or self.device in ("auto", "cpu", "cuda")):
            raise RequestError(
                "device must be auto, cpu, cuda, or GPUs such as cuda:1 or cuda:0,cuda:1, "
                f"not {self.device!r}"
            )
        if self.vram is None:
            return
        if self.device == "cpu":
            raise RequestError("--vram has no meaning with --device cpu; drop one of the two")
        if len(self.vrams) != len(self.ordinals):
            raise RequestError(
                f"--vram has {len(self.vrams)} sizes for --device {self.device}. Give one size, or "
                "one for each GPU, as in --device cuda:0,cuda:1 --vram 8GiB,7.5GiB"
            )
        if not all(isinstance(size, int) and size >= 1 for size in self.vrams):
            raise RequestError(f"vram must be a whole number from 1 up, not {self.vram!r}")
