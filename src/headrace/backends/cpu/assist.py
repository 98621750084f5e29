"""The CPU's share of the experts that a GPU misses."""

from collections.abc import Sequence

from headrace.backends.blocks import MoE
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.footprint import input_bytes, unit_workspace
from headrace.backends.cpu.memory import start_runner
from headrace.backends.cpu.weights import Weights


class ExpertAssistant:
    """`capsule` is mailbox.h's ExpertComputer, for one thread at a time until `close`.

    Rows of its inputs and outputs are as long as the hidden size. The calling thread counts as
    one of `threads`.
    """

    def __init__(self, moes: Sequence[MoE], threads: int) -> None:
        hidden = moes[0].router.shape[1]
        width = max(block.experts.gate[0].shape[0] for block in moes)
        rows = _kernels.MAX_ASSISTS
        sizes = unit_workspace(width, rows)._replace(inputs=input_bytes(rows, hidden))
        self._weights = Weights()
        layers = {block.layer: self._weights.experts(block.experts) for block in moes}
        self._assistant = _kernels.Assistant(start_runner(sizes, threads), layers, hidden)
        self.capsule = self._assistant.capsule()

    def close(self) -> None:
        """End the threads. Close whatever holds the capsule first."""
        vars(self).clear()
