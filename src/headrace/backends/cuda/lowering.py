"""From a trace to launches.

Products read float16 and write float32. docs/architecture.md lists the fusions that cross
operations. Where none fits, plain kernels run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.offload.snapshot_ram import SnapshotRam
from headrace.backends.cuda.ops.norm.launch import F16, F32, DType, Norm, SumAndNorm, copy_rows
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.cuda.weights import Weights
from headrace.backends.lowering import ON_DEMAND, BackendOp, Buffer, Lowering, OpT
from headrace.backends.placement import Capacity
from headrace.backends.protocol import CacheStore
from headrace.layers.caches import CacheSpec
from headrace.layers.elementwise import Slice, Unary
from headrace.layers.ops import MLP, Linear, MergedLinear, MoE, RMSNorm
from headrace.layers.streams import MixStreams
from headrace.layers.trace import Trace
from headrace.layers.values import Value

Launch = Callable[[DeviceBatch], None]
READ_HALVES = Linear, MergedLinear, MLP, MoE, MixStreams
MOST_GATE_RANK = 512  # a thread takes 32 weights, in a block of 32 rows


@dataclass(frozen=True)
class Context:
    """What the operations of one backend share."""

    arena: Ledger
    weights: Weights
    capacity: Capacity
    moes: tuple[MoE, ...]  # in the order of the expert slots' layers
    stores: dict[CacheSpec, CacheStore]
    snapshot_ram: SnapshotRam


@dataclass(frozen=True, slots=True)
class CacheLaunch:
    """The kernels of an operation with a cache, and the rows that they fill."""

    launch: Launch
    output: Buffer
    row_bytes: int

    def __call__(self, batch: DeviceBatch) -> None:
        self.launch(batch)


class CudaLowering(Lowering[Launch]):
    def __init__(self, trace: Trace, weights: Weights, *, is_step: bool) -> None:
        super().__init__(trace)
        self.is_step = is_step
        self.on_demand: dict[Value, Callable[[DType], Buffer]] = {}
        self._weights = weights
        self._forms = {(value, F32): buffer for value, buffer in self.inputs.items()}
        self._sums: dict[Value, tuple[SumAndNorm, int]] = {}
        self.mlps_beside = dict(_mlps_beside_experts(trace))  # by the MoE that launches each
        self.fused.update(self.mlps_beside.values())
        for value in trace.values if is_step else ():
            if isinstance(value.op, MixStreams):
                self.fused.update(self._low_rank_gates(value.op, value))

    def read(self, value: Value, dtype: DType) -> Buffer:
        if (value, dtype) not in self._forms:
            make = self.on_demand.get(value)
            self._forms[value, dtype] = make(dtype) if make else self._converted(value, dtype)
        return self.touch(self._forms[value, dtype])

    def write(self, value: Value, dtype: DType, buffer: Buffer | None = None) -> Buffer:
        self._forms[value, dtype] = buffer or self.buffer(dtype.size * value.width)
        return self._forms[value, dtype]

    def is_read_as_halves(self, value: Value) -> bool:
        readers = (isinstance(reader.op, READ_HALVES) for reader in self.readers(value))
        return value not in self.trace.outputs and all(readers)

    def result(self, value: Value, source: Value | None = None) -> tuple[Buffer, DType]:
        """For a kernel that writes either precision, and may write over `source` as it reads it."""
        if self.is_read_as_halves(value):
            return self.write(value, F16), F16
        in_place = self.read(source, F32) if source and self.dies_at(source, value) else None
        return self.write(value, F32, in_place), F32

    def accumulator(self, value: Value) -> tuple[Buffer, float, Value] | None:
        """The residual that the value may be added to in place, its scale, and the sum."""
        if not (found := self.sum_of(value)):
            return None
        residual, total, scale = found
        self.fused.add(total)
        return self.write(total, F32, self.read(residual, F32)), scale, total

    def emit_sum(self, kernel: SumAndNorm, total: Value) -> None:
        """Later norms of `total` join this kernel."""
        self._sums[total] = kernel, len(self.kernels)
        self.emit(kernel)

    def note_cache(self, value: Value) -> None:
        """The latest launch is all of this value's operation, which has a cache."""
        dtype = F32 if (value, F32) in self._forms else F16
        output, row_bytes = self._forms[value, dtype], dtype.size * value.width
        self.kernels[-1] = CacheLaunch(self.kernels[-1], output, row_bytes)

    def has_one_reader(self, value: Value) -> bool:
        return len(self.readers(value)) == 1 and value not in self.trace.outputs

    def open_sum(self, value: Value) -> SumAndNorm | None:
        """The latest kernel, if the value is its total and has one reader. That reader may add
        its own work to the kernel, and then call `extend_sum`."""
        kernel, index = self._sums.get(value, (None, None))
        return kernel if index == len(self.kernels) - 1 and self.has_one_reader(value) else None

    def extend_sum(self, kernel: SumAndNorm, total: Value, buffer: Buffer | None = None) -> None:
        kernel.total = self.write(total, F32, buffer or kernel.total)
        self._sums[total] = kernel, len(self.kernels) - 1

    def normalised(
        self, source: Value, op: RMSNorm, dtype: DType, *, to_prefetch: bool = False
    ) -> Buffer:
        if source not in self._sums:
            kernel = SumAndNorm(source.width, self.read(source, F32))
            self._sums[source] = kernel, len(self.kernels)
            self.emit_ahead(kernel)
        kernel, index = self._sums[source]
        output = self.buffer(dtype.size * source.width, since=index)
        kernel.norms.append(Norm(self._weights.norm(op), op.epsilon, output, dtype, to_prefetch))
        return output

    def _low_rank_gates(self, op: MixStreams, mixed: Value) -> Sequence[Value]:
        """The product, SiLU and slice that make its gates, if its kernel can do their work."""
        match gates := mixed.inputs[1]:
            case Value(
                op=Linear(bias=None),
                inputs=(
                    Value(op=Unary("silu", 1, 1), inputs=(Value(op=Slice(0)) as low,)) as silu,
                ),
            ) if 32 % op.count == 0 and low.width <= MOST_GATE_RANK:
                parts = gates, silu, low
                return parts if all(map(self.has_one_reader, parts)) else ()
        return ()

    def _converted(self, value: Value, dtype: DType) -> Buffer:
        other = F16 if dtype == F32 else F32
        source, target = (
            self.touch(self._forms[value, other]),
            self.buffer(dtype.size * value.width),
        )
        self.emit_ahead(copy_rows(source, other, value.width, target, dtype, value.width))
        return target


def _mlps_beside_experts(trace: Trace) -> Iterator[tuple[Value, Value]]:
    """A MoE without a shared expert launches in its place the MLP that runs just before it."""
    mlp: Value | None = None
    from_mlp: set[Value] = set()
    for value in trace.values:
        depends = not from_mlp.isdisjoint(value.inputs)
        if isinstance(value.op, ON_DEMAND):
            from_mlp |= {value} if depends else set()
            continue
        if mlp and isinstance(value.op, MoE) and not (depends or value.op.shared):
            yield value, mlp
        mlp, from_mlp = value if isinstance(value.op, MLP) else None, {value}


DeviceOp = BackendOp[OpT, Context, CudaLowering]
