"""The CPU's share of the experts that a GPU misses."""

from collections.abc import Sequence

from headrace.backends.cpu import _kernels
from headrace.backends.cpu.memory import Memory, input_bytes, start_runner, unit_scratch
from headrace.backends.cpu.weights import Weights
from headrace.layers.ops import MoE


class ExpertAssistant:
    """`capsule` is mailbox.h's ExpertComputer, for one thread at a time until `close`.

    Rows of its inputs and outputs are as long as the hidden size. The calling thread counts as
    one of `threads`. It keeps its own copy of the experts' biases.
    """

    def __init__(self, moes: Sequence[MoE], threads: int) -> None:
        hidden, rows = moes[0].width(), _kernels.ASSISTANT_ROWS
        width = max(moe.expert_width for moe in moes)
        sizes = unit_scratch(width, rows)._replace(inputs=input_bytes(rows, hidden))
        weights = Weights(Memory(threads))
        layers = {moe.layer: weights.experts(moe)() for moe in moes}
        self._assistant = _kernels.Assistant(start_runner(sizes, threads), layers, hidden)
        self.capsule = self._assistant.capsule()

    def close(self) -> None:
        """End the threads. Close whatever holds the capsule first."""
        vars(self).clear()
