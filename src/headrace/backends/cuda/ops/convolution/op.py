"""Launching convolution.cuh."""

from headrace.backends.caches import between_snapshots
from headrace.backends.cuda.batch import ROW, DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.norm.launch import F32
from headrace.backends.cuda.runtime.kernel import CudaKernel, ceil_div, template
from headrace.backends.cuda.stores import plain_store
from headrace.layers.ngrams import Convolution
from headrace.layers.values import Value

THREADS = 64
MOST_REACH = 64  # the window lies in registers


class DeviceConvolution(DeviceOp[Convolution]):
    def __init__(self, op: Convolution, context: Context) -> None:
        super().__init__(op, context)
        self._states, self._weights = (
            plain_store(op.cache, context),
            context.weights.floats(op.weight),
        )
        struct = template("Convolve", op.width(), op.taps, op.dilation)
        self._kernel = CudaKernel("convolution.cuh", struct)

    @staticmethod
    def unsupported(op: Convolution) -> str | None:
        return f"a convolution over {op.reach} earlier tokens" if op.reach > MOST_REACH else None

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        x, out = lowering.read(value.inputs[0], F32), lowering.write(value, F32)

        def launch(batch: DeviceBatch, first: int = 0, prompt_tokens: int = 0) -> None:
            arguments = {
                "input": batch[x] + 4 * first * value.width,
                "rows": batch.rows + first * ROW.size,
                "prompt_tokens": prompt_tokens,
                "weights": self._weights,
                "states": self._states.address(),
                "output": batch[out] + 4 * first * value.width,
            }
            grid = 1 if prompt_tokens else batch.tokens, ceil_div(value.width, THREADS), 1
            batch.launcher.launch("convolution", self._kernel, grid, arguments)

        def prefill(batch: DeviceBatch) -> None:
            assert batch.chunk
            span = batch.chunk.span
            for part, slot in between_snapshots(span):
                launch(batch, part.start - span.start, part.length)
                if slot is not None:
                    self._states.copy(span.state, slot)

        lowering.emit(launch if lowering.is_step else prefill)
