"""Launching the kernels that sum, normalise and copy rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.runtime.kernel import CudaKernel, ceil_div, template
from headrace.backends.lowering import Buffer

COPY_THREADS = 256


class DType(NamedTuple):
    name: str
    size: int


F16, F32 = DType("half", 2), DType("float", 4)


class Norm(NamedTuple):
    weights: int
    epsilon: float
    output: Buffer | None
    dtype: DType
    to_prefetch: bool = False  # left out unless the step prefetches experts


NO_NORM = Norm(0, 0.0, None, F16)


class ExpertResults(NamedTuple):
    top_k: int = 0
    results: Buffer | None = None
    weights: Buffer | None = None
    gates: Buffer | None = None  # whose rows end in the addend's gate
    gate_stride: int = 0
    notices: Callable[[DeviceBatch], int] = lambda batch: 0


class FollowUp(NamedTuple):
    """One more thing done to a sum. `weights` are a norm's, or the one number that scales."""

    kind: Literal["NORMALISE", "ADD", "ADD_NORMALISED", "SCALE", "END"]
    weights: int = 0
    epsilon: float = 0.0
    row: Buffer | None = None  # what is added


NO_FOLLOW_UP = FollowUp("END")


class Streams(NamedTuple):
    """Each stream of the residual gains the sum times twice the sigmoid of its logit."""

    number: int = 1
    logits: Buffer | None = None  # whose rows end in them
    stride: int = 1


@dataclass
class SumAndNorm:
    """total = follow_ups(residual + scale * (the experts' sum + addend)), and then its norms."""

    width: int
    residual: Buffer | None
    total: Buffer | None = None
    addend: Buffer | None = None
    scale: float = 1.0
    experts: ExpertResults = ExpertResults()  # noqa: RUF009
    norms: list[Norm] = field(default_factory=list)
    follow_ups: list[FollowUp] = field(default_factory=list)
    streams: Streams = Streams()  # noqa: RUF009

    def __call__(self, batch: DeviceBatch) -> None:
        experts, streams = self.experts, self.streams
        kernel, norms = self._variants[batch.prefetches]
        arguments = {
            "residual": batch[self.residual],
            "total": batch[self.total],
            "expert_results": batch[experts.results],
            "expert_weights": batch[experts.weights],
            "addend": batch[self.addend],
            "gates": batch[experts.gates] + 4 * (experts.gate_stride - 1) if experts.gates else 0,
            "gate_stride": experts.gate_stride,
            "scale": self.scale,
            "notices": experts.notices(batch),
            "norms": [
                {"weights": norm.weights, "epsilon": norm.epsilon, "output": batch[norm.output]}
                for norm in norms
            ],
            "stream_logits": batch[streams.logits] + 4 * (streams.stride - streams.number),
            "logit_stride": streams.stride,
            "follow_ups": [
                {"weights": each.weights, "epsilon": each.epsilon, "row": batch[each.row]}
                for each in self.follow_ups or [NO_FOLLOW_UP]
            ],
        }
        batch.launcher.launch("norm", kernel, (batch.tokens * streams.number, 1, 1), arguments)

    @cached_property
    def _variants(self) -> dict[bool, tuple[CudaKernel, list[Norm]]]:
        """By whether the step prefetches. Lowering has ended before the first launch."""
        needed = [norm for norm in self.norms if not norm.to_prefetch]
        return {False: self._with(needed or [NO_NORM]), True: self._with(self.norms or [NO_NORM])}

    def _with(self, norms: list[Norm]) -> tuple[CudaKernel, list[Norm]]:
        floats = sum((norm.dtype == F32) << i for i, norm in enumerate(norms))
        shape = self.width, bool(self.total), self.experts.top_k, len(norms), floats
        follow_ups = (f"FollowUp::{each.kind}" for each in self.follow_ups)
        struct = template("SumAndNorm", *shape, self.streams.number, *follow_ups)
        return CudaKernel("rms_norm.cuh", struct), norms


def copy_rows(
    source: Buffer,
    source_type: DType,
    width: int,
    target: Buffer,
    target_type: DType,
    target_width: int,
    first_column: int = 0,
) -> Callable[[DeviceBatch], None]:
    kernel = CudaKernel("copy.cuh", template("CopyRows", source_type.name, target_type.name))

    def launch(batch: DeviceBatch) -> None:
        arguments = {
            "source": batch[source],
            "width": width,
            "target": batch[target] + target_type.size * first_column,
            "target_width": target_width,
        }
        grid = batch.tokens, ceil_div(width, COPY_THREADS), 1
        batch.launcher.launch("copy", kernel, grid, arguments)

    return launch
