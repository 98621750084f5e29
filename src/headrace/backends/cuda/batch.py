"""A batch on the device, and the one operation on its residual stream."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from headrace.backends.blocks import Block, RMSNorm
from headrace.backends.cuda.runtime.kernel import CudaKernel, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.scratch import buffer_addresses
from headrace.backends.protocol import Span

# The fields of `Row` in common.cuh, all 32-bit integers.
ROW_FIELDS = ("position", "first_page", "span_rows", "state_in", "state_out")
ROW_BYTES = 4 * len(ROW_FIELDS)


class ExpertResults(NamedTuple):
    """A mixture's results, which the next kernel to read the residual stream adds to it."""

    top_k: int = 0
    results: int = 0
    weights: int = 0
    shared_results: int = 0
    shared_gates: int = 0
    gate_stride: int = 0
    scale: float = 1.0
    notices: int = 0


NO_RESULTS = ExpertResults()


@dataclass
class DeviceBatch:
    """Fields other than counts are device addresses."""

    tokens: int
    width: int
    hidden: int
    rows: int
    page_table: int
    clock: int
    workspace: int
    piece: Span | None = None  # of a prompt; None in a step
    tokens_after: int = 0  # in that prompt
    joined: "DeviceBatch | None" = None  # all its pieces as one, where they fit a chunk
    pending: ExpertResults = NO_RESULTS

    @property
    def is_step(self) -> bool:
        return self.piece is None

    def buffers(self, block: Block) -> dict[str, int]:
        return buffer_addresses(block, self.width, self.tokens, self.is_step, self.workspace)


def normalise(
    launcher: Launcher, batch: DeviceBatch, norm: RMSNorm, weights: int, *others: tuple[int, int]
) -> int:
    """The address of the normalised residual stream, in float16.

    `others` are more norms' weights, each with the address for its result.
    """
    _add_and_normalise(launcher, batch, norm.epsilon, (weights, batch.workspace), *others)
    return batch.workspace


def settle(launcher: Launcher, batch: DeviceBatch) -> None:
    """Bring the residual stream up to date, before the workspace is put to another use."""
    if batch.pending.top_k:
        _add_and_normalise(launcher, batch, 0.0, (0, 0))


def _add_and_normalise(
    launcher: Launcher, batch: DeviceBatch, epsilon: float, *norms: tuple[int, int]
) -> None:
    pending, batch.pending = batch.pending, NO_RESULTS
    struct = template("AddAndNormalise", batch.width, pending.top_k, len(norms))
    launcher.launch(
        "norm",
        CudaKernel("rms_norm.cuh", struct),
        (batch.tokens, 1, 1),
        (batch.hidden, *pending[1:], float(epsilon), *chain(*norms)),
    )
