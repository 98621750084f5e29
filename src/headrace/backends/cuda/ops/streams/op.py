"""Reading and adding to residual streams (streams.cuh)."""

from typing import Any

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.lowering import CudaLowering, DeviceOp
from headrace.backends.cuda.ops.norm.launch import F16, F32, Norm, Streams, SumAndNorm
from headrace.backends.cuda.runtime.kernel import CudaKernel, ceil_div, template
from headrace.layers.elementwise import GroupedRMSNorm
from headrace.layers.ops import Linear
from headrace.layers.streams import GateStreams, InjectStreams, MixStreams
from headrace.layers.values import Op, Value

MIX_THREADS, MIX_TOKENS = 128, 4  # as in streams.cuh


class DeviceMixStreams(DeviceOp[MixStreams]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        if value.inputs[1] in lowering.fused:
            return self._with_gates(lowering, value)
        streams, gates = lowering.read(value.inputs[0], F16), lowering.read(value.inputs[1], F32)
        out, dtype = lowering.result(value)
        struct = template("MixStreams", self.op.count, value.width, dtype.name)

        def launch(batch: DeviceBatch) -> None:
            arguments = {"streams": batch[streams], "gates": batch[gates], "output": batch[out]}
            grid = batch.tokens, ceil_div(value.width, MIX_THREADS), 1
            batch.launcher.launch(
                "streams: mix", CudaKernel("streams.cuh", struct), grid, arguments
            )

        lowering.emit(launch)

    def _with_gates(self, lowering: CudaLowering, value: Value) -> None:
        """A step's one kernel for the low-rank row's SiLU, its product, and the mixing."""
        widen, (silu,) = value.inputs[1].op, value.inputs[1].inputs
        assert isinstance(widen, Linear)
        matrix, (source,) = self.context.weights.matrix(widen), silu.inputs[0].inputs
        streams, low = lowering.read(value.inputs[0], F16), lowering.read(source, F32)
        (out, dtype), count = lowering.result(value), self.op.count
        shape = matrix.form.decoder, silu.width, count, value.width, dtype.name
        kernel = CudaKernel("streams.cuh", template("GateAndMixStreams", *shape))

        def launch(batch: DeviceBatch) -> None:
            arguments = {
                "matrix": matrix.arguments,
                "scale": widen.scale,
                "low": batch[low],
                "low_stride": source.width,
                "streams": batch[streams],
                "output": batch[out],
                "tokens": batch.tokens,
            }
            grid = ceil_div(count * value.width, 32), ceil_div(batch.tokens, MIX_TOKENS), 1
            batch.launcher.launch(
                "streams: mix", kernel, grid, arguments, nbytes=matrix.form.nbytes
            )

        lowering.emit(launch)


class DeviceInjectStreams(DeviceOp[InjectStreams]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        """It joins the kernel that sums the experts, and writes the next read's norm too."""
        streams, addend, logits = (lowering.read(each, F32) for each in value.inputs)
        width, logit_stride = (each.width for each in value.inputs[1:])
        kernel = lowering.open_sum(value.inputs[1])
        if is_new := not kernel or bool(kernel.residual or kernel.follow_ups):
            kernel = SumAndNorm(width, None, addend=addend)
        assert kernel
        in_place = streams if lowering.dies_at(value.inputs[0], value) else None
        made = len(lowering.kernels) - (not is_new)
        total = in_place or lowering.buffer(4 * value.width, since=made)
        kernel.residual, kernel.total = streams, lowering.write(value, F32, total)
        kernel.streams = Streams(self.op.count, logits, logit_stride)
        for reader in lowering.readers(value):
            op = reader.op
            is_by_stream = isinstance(op, GroupedRMSNorm) and op.group == width and op.spans_groups
            if is_by_stream and lowering.is_read_as_halves(reader):
                assert isinstance(op, GroupedRMSNorm)
                out = lowering.write(reader, F16, lowering.buffer(2 * value.width, since=made))
                kernel.norms.append(Norm(self.context.weights.norm(op), op.epsilon, out, F16))
                lowering.fused.add(reader)
        if is_new:
            lowering.emit(kernel)


class DeviceGateStreams(DeviceOp[GateStreams]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        keys, queries, values = (lowering.read(each, F32) for each in value.inputs)
        out = lowering.write(value, F32, keys if lowering.dies_at(value.inputs[0], value) else None)
        count = self.op.count
        kernel = CudaKernel("streams.cuh", template("GateStreams", count, value.width // count))

        def launch(batch: DeviceBatch) -> None:
            buffers = {"keys": keys, "queries": queries, "values": values, "output": out}
            arguments = {name: batch[buffer] for name, buffer in buffers.items()}
            batch.launcher.launch("streams: gate", kernel, (batch.tokens, count, 1), arguments)

        lowering.emit(launch)


OPS: dict[type[Op], type[DeviceOp[Any]]] = {
    GateStreams: DeviceGateStreams,
    InjectStreams: DeviceInjectStreams,
    MixStreams: DeviceMixStreams,
}
