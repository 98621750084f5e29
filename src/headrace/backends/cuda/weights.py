"""Dense weights on the device, exactly as the files store them. Each is there once."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from headrace.backends.cuda.ops.gemm.launch import Matrix, form_of
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.expert_tables import expert_biases, weight_scales
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_factor, read_floats
from headrace.layers.elementwise import GroupedRMSNorm
from headrace.layers.ops import Linear, MoE, RMSNorm, Router


class Weights:
    def __init__(self, arena: Ledger) -> None:
        self._arena = arena
        self._matrices: dict[Tensor, Matrix] = {}
        self._biases: dict[Tensor, int] = {}
        self._norms: dict[RMSNorm | GroupedRMSNorm | None, int] = {None: 0}

    def matrix(self, op: Linear) -> Matrix:
        tensor = op.weight
        if tensor not in self._matrices:  # two heads may share one
            self._matrices[tensor] = Matrix(
                form_of(tensor),
                self._arena.want(tensor.data),
                self._arena.want(tensor.scales.data) if tensor.scales else 0,
                self.factors([tensor]),
                zeros=self._arena.want(tensor.zeros.data) if tensor.zeros else 0,
            )
        return replace(self._matrices[tensor], bias=self.bias(op.bias))

    def bias(self, tensor: Tensor | None) -> int:
        if tensor and tensor not in self._biases:
            self._biases[tensor] = self.floats(tensor)
        return self._biases[tensor] if tensor else 0

    def expert_bias(self, op: MoE, matrix: int) -> int:
        """Of the gate (0), up (1) or down (2) matrices."""
        count = len(op.experts) * op.experts.matrices(0)[matrix].shape[0]
        return self._arena.floats(count, lambda: expert_biases(op)[matrix]) if op.biases else 0

    def weight_scales(self, router: Router) -> int:
        if not router.is_scaled:
            return 0
        return self._arena.floats(router.gate.width(), lambda: weight_scales(router))

    def norm(self, op: RMSNorm | GroupedRMSNorm | None) -> int:
        if op and op not in self._norms:
            self._norms[op] = self.floats(op.weight, op.offset) if op.weight else 0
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
