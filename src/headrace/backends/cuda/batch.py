"""The rows that a program is launched on."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.arrays import Ints
from headrace.backends.cuda.ops.gemm.tiling import Work, short_prompt_tokens
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.lowering import Buffer
from headrace.backends.protocol import Span

if TYPE_CHECKING:
    from headrace.backends.cuda.offload.expert_slots import ExpertSlots

# `Row` in runtime/common.cuh. Triton wants aligned pointers, and can start at any. The last
# fields stay zero unless `set_rotary` fills them.
ROW = struct.Struct("6i8x")


def set_rotary(rows: Ints, span: Span) -> None:
    """`rows` are the span's, as words."""
    first, second, third = span.rotary.T
    rows[:, 6], rows[:, 7] = rows[:, 0] - first, (second - first) | (third - first) << 16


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

    @property
    def work(self) -> Work:
        if self.is_step:
            return "step"
        is_short = self.tokens <= short_prompt_tokens(self.launcher.target)
        return "short prompt" if is_short else "prompt"

    def __getitem__(self, buffer: Buffer | None) -> int:
        """Its address, or null."""
        if buffer is None:
            return 0
        return self.external.get(buffer) or self.workspace + buffer.offset(self.padded_tokens)
