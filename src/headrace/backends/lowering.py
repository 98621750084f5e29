"""What the fast backends share in turning a trace into kernels: who reads each value, which sums
can be made in place, and where buffers lie in the workspace."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from headrace.layers.ops import Concat, RMSNorm
from headrace.layers.trace import Trace
from headrace.layers.values import Add, Op, Value

ALIGNMENT = 256
# These are computed only when a reader asks, in the form that it wants.
ON_DEMAND = RMSNorm, Concat

Kernel = TypeVar("Kernel")
OpT = TypeVar("OpT", bound=Op)
ContextT = TypeVar("ContextT")
LoweringT = TypeVar("LoweringT")


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False, slots=True)
class Buffer:
    """Takes `row_bytes` for each row, or else `fixed_bytes`, from kernel `first` to kernel `last`.

    With so many rows, it starts `fixed_offset + rows * row_offset` bytes into the workspace.
    """

    row_bytes: int
    fixed_bytes: int
    first: int
    last: int
    row_offset: int = 0
    fixed_offset: int = 0

    def offset(self, rows: int) -> int:
        return self.fixed_offset + rows * self.row_offset


@dataclass(frozen=True)
class Program(Generic[Kernel]):
    kernels: Sequence[Kernel]
    inputs: dict[Value, Buffer]
    outputs: Sequence[Buffer]
    external: Sequence[Buffer]
    row_bytes: int
    fixed_bytes: int

    def workspace_bytes(self, rows: int) -> int:
        return self.fixed_bytes + rows * self.row_bytes


class BackendOp(ABC, Generic[OpT, ContextT, LoweringT]):
    """One operation on one backend. Its constructor declares the memory that it keeps, and `lower`
    emits its kernels. Neither may touch the device, since the planner runs them too."""

    def __init__(self, op: OpT, context: ContextT) -> None:
        self.op = op
        self.context = context

    @staticmethod
    def unsupported(op: OpT) -> str | None:
        """Beyond the shapes of its dense matrices."""
        return None

    @abstractmethod
    def lower(self, lowering: LoweringT, value: Value) -> None: ...


class Lowering(Generic[Kernel]):
    """Collects one trace's kernels. A buffer counts as used by the next kernel to be emitted."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.kernels: list[Kernel] = []
        self.fused: set[Value] = set()  # what an earlier kernel has made
        self._buffers: list[Buffer] = []
        self._touched: list[Buffer] = []
        self._places = {value: place for place, value in enumerate(trace.values)}
        self._readers: dict[Value, list[Value]] = defaultdict(list)
        self._last_read = dict.fromkeys(trace.outputs, len(trace.values))
        for place, value in reversed([*enumerate(trace.values)]):
            read_at = self._last_read[value] if isinstance(value.op, ON_DEMAND) else place
            for each in value.inputs:
                self._readers[each].append(value)
                self._last_read[each] = max(read_at, self._last_read.get(each, 0))
        self.inputs = {
            value: self.buffer(4 * value.width, since=-1)
            for value in filter(None, (trace.input, *trace.lookups))
        }
        self._touched.clear()

    def buffer(self, row_bytes: int = 0, fixed_bytes: int = 0, since: int | None = None) -> Buffer:
        """`since` is an earlier kernel that will fill it."""
        first = len(self.kernels) if since is None else since
        self._buffers.append(Buffer(aligned(row_bytes), aligned(fixed_bytes), first, first))
        return self.touch(self._buffers[-1])

    def touch(self, buffer: Buffer) -> Buffer:
        self._touched.append(buffer)
        return buffer

    def emit(self, kernel: Kernel) -> None:
        for buffer in self._touched:
            buffer.last = len(self.kernels)
        self._touched.clear()
        self.kernels.append(kernel)

    def emit_ahead(self, kernel: Kernel) -> None:
        """A kernel that prepares an input of the one that is being put together."""
        self.kernels.append(kernel)

    def label_of(self, linear: Value) -> str:
        """What a profile calls a linear layer."""
        if linear in self.trace.outputs:
            return "head"
        return "output projections" if linear.inputs[0].op.caches else "input projections"

    def next_of(self, value: Value, kind: type[Op]) -> Value | None:
        later = islice(self.trace.values, self._places[value] + 1, None)
        return next((other for other in later if isinstance(other.op, kind)), None)

    def dies_at(self, value: Value, reader: Value) -> bool:
        return self._last_read[value] <= self._places[reader]

    def readers(self, value: Value) -> list[Value]:
        return self._readers[value]

    def sum_of(self, value: Value) -> tuple[Value, Value, float] | None:
        """If the value only gets added to a residual that may be overwritten: that residual, the
        sum, and the value's scale."""
        match self._readers[value]:
            case [Value(op=Add(scale=scale), inputs=(residual, _)) as total] if (
                residual is not value
                and value not in self.trace.outputs
                and self.dies_at(residual, total)
            ):
                return residual, total, scale
        return None

    def stream(self, outputs: Sequence[Buffer]) -> list[Buffer]:
        """In a prompt, the buffer that is the chunk's stream, if the trace uses it. Any other
        output is copied there."""
        return [self.inputs[self.trace.input]] if self.trace.input else [*outputs[:1]]

    def program(
        self, outputs: Sequence[Buffer], external: Sequence[Buffer] = (), lag: int = 0
    ) -> Program[Kernel]:
        """`external` buffers get no room. The memory of any other is used again once `lag` more
        kernels have run."""
        self._buffers = [buffer for buffer in self._buffers if buffer not in external]
        for buffer in (*outputs, *self._touched):
            buffer.last = len(self.kernels)
        live: list[Buffer] = []
        row_bytes = fixed_bytes = 0
        for buffer in sorted(self._buffers, key=lambda buffer: (buffer.first, -buffer.row_bytes)):
            live = [other for other in live if other.last + lag >= buffer.first]
            if buffer.fixed_bytes:
                taken = [(other.fixed_offset, other.fixed_bytes) for other in live]
                buffer.fixed_offset = _first_gap(taken, buffer.fixed_bytes)
                fixed_bytes = max(fixed_bytes, buffer.fixed_offset + buffer.fixed_bytes)
            else:
                taken = [(other.row_offset, other.row_bytes) for other in live]
                buffer.row_offset = _first_gap(taken, buffer.row_bytes)
                row_bytes = max(row_bytes, buffer.row_offset + buffer.row_bytes)
            live.append(buffer)
        for buffer in self._buffers:
            if not buffer.fixed_bytes:
                buffer.fixed_offset = fixed_bytes
        return Program(self.kernels, self.inputs, outputs, external, row_bytes, fixed_bytes)


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for offset, length in sorted(taken):
        if length and start + size <= offset:
            break
        start = max(start, offset + length)
    return start
