"""Reading and adding to residual streams (streams.cuh)."""

from typing import Any

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.lowering import CudaLowering, DeviceOp
from headrace.backends.cuda.ops.norm.launch import F16, F32
from headrace.backends.cuda.runtime.kernel import CudaKernel, ceil_div, template
from headrace.layers.elementwise import GroupedRMSNorm
from headrace.layers.streams import GateStreams, InjectStreams, MixStreams
from headrace.layers.values import Op, Value

MIX_THREADS = 128


class DeviceMixStreams(DeviceOp[MixStreams]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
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


class DeviceInjectStreams(DeviceOp[InjectStreams]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        streams, addend, logits = (lowering.read(each, F32) for each in value.inputs)
        in_place = lowering.dies_at(value.inputs[0], value)
        total = lowering.write(value, F32, streams if in_place else None)
        count, width, logit_stride = self.op.count, *(each.width for each in value.inputs[1:])
        kernel = CudaKernel("streams.cuh", template("InjectStreams", count, width))
        norm, epsilon, normalised = 0, 0.0, None
        for reader in lowering.readers(value):
            op = reader.op
            if isinstance(op, GroupedRMSNorm) and op.group == width and op.spans_groups:
                if lowering.is_read_as_halves(reader):
                    norm, epsilon = self.context.weights.norm(op), op.epsilon
                    normalised = lowering.write(reader, F16)
                    lowering.fused.add(reader)
                break

        def launch(batch: DeviceBatch) -> None:
            arguments = {
                "streams": batch[streams],
                "addend": batch[addend],
                "logits": batch[logits] + 4 * (logit_stride - count),
                "logit_stride": logit_stride,
                "total": batch[total],
                "norm": norm,
                "epsilon": epsilon,
                "normalised": batch[normalised],
            }
            batch.launcher.launch("streams: inject", kernel, (batch.tokens, count, 1), arguments)

        lowering.emit(launch)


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
