"""Dense weights on the device, exactly as the files store them. Each is there once."""

from collections.abc import Sequence
from math import prod

import numpy as np

from headrace.backends.cuda.ops.gemm.launch import Matrix, form_of
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_factor, read_floats
from headrace.layers.ops import Linear, RMSNorm


class Weights:
    def __init__(self, arena: Ledger) -> None:
        self._arena = arena
        self._matrices: dict[Tensor, Matrix] = {}
        self._biases: dict[Tensor, int] = {}
        self._norms: dict[RMSNorm | None, int] = {None: 0}

    def matrix(self, op: Linear) -> Matrix:
        tensor = op.weight
        if tensor not in self._matrices:  # two heads may share one
            self._matrices[tensor] = Matrix(
                form_of(tensor),
                self._arena.want(tensor.data),
                self._arena.want(tensor.scales.data) if tensor.scales else 0,
                self.factors([tensor]),
            )
        matrix = self._matrices[tensor]
        if op.bias and op.bias not in self._biases:
            self._biases[op.bias] = self.floats(op.bias)
        return matrix._replace(bias=self._biases[op.bias]) if op.bias else matrix

    def norm(self, op: RMSNorm | None) -> int:
        if op and op not in self._norms:
            self._norms[op] = self.floats(op.weight, op.offset)
        return self._norms[op]

    def floats(self, tensor: Tensor, offset: float = 0.0) -> int:
        return self._arena.floats(
            prod(tensor.shape), lambda: read_floats(tensor) + np.float32(offset)
        )

    def factors(self, tensors: Sequence[Tensor]) -> int:
        """The address of each tensor's factor, or 0 if they have none."""
        if not tensors[0].factor:
            return 0
        return self._arena.floats(len(tensors), lambda: np.array([*map(read_factor, tensors)]))
