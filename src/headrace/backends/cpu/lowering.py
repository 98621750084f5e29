"""From a trace to native calls. A product takes in the norm before it and the sum after it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch, Rows
from headrace.backends.cpu.memory import FLOAT_BYTES, Later, Memory
from headrace.backends.cpu.weights import Weights
from headrace.backends.lowering import BackendOp, Lowering, OpT
from headrace.backends.placement import Capacity
from headrace.backends.protocol import CacheStore
from headrace.layers.caches import CacheSpec
from headrace.layers.ops import RMSNorm
from headrace.layers.trace import Trace
from headrace.layers.values import Value


class Call(NamedTuple):
    """`label` and `nbytes`, the least that it reads, are for profiles."""

    label: str
    run: Callable[[Batch], object]
    nbytes: Callable[[Batch], float | None] = lambda batch: None


@dataclass(frozen=True)
class Context:
    """What the operations of one backend share."""

    memory: Memory
    weights: Weights
    capacity: Capacity
    stores: dict[CacheSpec, CacheStore]
    dispatch: Later[_kernels.Dispatch]

    @property
    def rows(self) -> int:
        return max(self.capacity.chunk, self.capacity.step_rows)


class Target(NamedTuple):
    """Where a product's result goes: `scale` times it is stored there, or added."""

    rows: Rows
    scale: float
    accumulates: bool


class CpuLowering(Lowering[Call]):
    def __init__(self, trace: Trace, weights: Weights) -> None:
        super().__init__(trace)
        self._weights = weights
        self._rows = {value: Rows(buffer, value.width) for value, buffer in self.inputs.items()}
        self.on_demand: dict[Value, Callable[[], None]] = {}

    def read(self, value: Value) -> Rows:
        if value not in self._rows:
            self.on_demand[value]()
        self.touch(self._rows[value].buffer)
        return self._rows[value]

    def consume(self, value: Value, reader: Value) -> Rows:
        """For a call that overwrites its input."""
        rows = self.read(value)
        if self.dies_at(value, reader) and reader.inputs.count(value) == 1:
            return rows
        copy = Rows(self.buffer(FLOAT_BYTES * value.width), value.width)
        self.emit_ahead(Call("other", lambda batch: np.copyto(batch[copy], batch[rows])))
        return copy

    def write(self, value: Value, rows: Rows | None = None) -> Rows:
        self._rows[value] = rows or Rows(self.buffer(FLOAT_BYTES * value.width), value.width)
        return self._rows[value]

    def read_for_product(self, value: Value) -> tuple[Rows, Later[_kernels.RMSNorm | None]]:
        """The rows, and the norm that they have yet to pass."""
        if isinstance(value.op, RMSNorm) and value not in self._rows:
            return self.read(value.inputs[0]), self._weights.norm(value.op)
        return self.read(value), lambda: None

    def target(self, value: Value) -> Target:
        if not (found := self.sum_of(value)):
            return Target(self.write(value), 1.0, False)
        residual, total, scale = found
        self.fused.add(total)
        return Target(self.write(total, self.read(residual)), scale, True)


CpuOp = BackendOp[OpT, Context, CpuLowering]
