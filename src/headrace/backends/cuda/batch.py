"""The rows that a program is launched on."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.lowering import Buffer
from headrace.backends.protocol import Span

if TYPE_CHECKING:
    from headrace.backends.cuda.offload.expert_slots import ExpertSlots

# `Row` in runtime/common.cuh. Its padding lets Triton, which wants aligned pointers, start at any.
ROW = struct.Struct("6i8x")


@dataclass(frozen=True, slots=True)
class Chunk:
    """Where a batch lies in its prompt's pass."""

    span: Span
    tokens_after: int
    pass_tokens: int
    clock: int


@dataclass(frozen=True, slots=True)
class DeviceBatch:
    """`rows` to `workspace` are device addresses. Buffers are laid out for `padded_tokens`."""

    launcher: Launcher
    tokens: int
    padded_tokens: int
    rows: int
    page_table: int
    clock: int
    workspace: int
    external: Mapping[Buffer, int]
    slots: "ExpertSlots | None"
    chunk: Chunk | None = None  # None in a step
    cpu_share: float = 0.0
    prefetches: bool = False

    @property
    def is_step(self) -> bool:
        return self.chunk is None

    def __getitem__(self, buffer: Buffer | None) -> int:
        """Its address, or null."""
        if buffer is None:
            return 0
        return self.external.get(buffer) or self.workspace + buffer.offset(self.padded_tokens)
