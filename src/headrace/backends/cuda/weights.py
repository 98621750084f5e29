"""Dense weights on the device, exactly as the files store them."""

from collections.abc import Sequence

import numpy as np

from headrace.backends.blocks import Block, RMSNorm, matrices_of, norms_of
from headrace.backends.cuda.ops.gemm.launch import Matrix, form_of
from headrace.backends.cuda.runtime.arena import Arena, aligned
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_factor, read_floats


def weight_bytes(blocks: Sequence[Block]) -> int:
    matrices = {matrix for block in blocks for matrix in matrices_of(block)}
    sizes = [extent.nbytes for matrix in matrices for extent in matrix.extents]
    sizes += [4 for matrix in matrices if matrix.factor]
    sizes += [4 * norm.weight.shape[-1] for block in blocks for norm in norms_of(block)]
    return sum(map(aligned, sizes))


def put_factors(arena: Arena, tensors: Sequence[Tensor]) -> int:
    """The address of each tensor's factor, or 0 if they have none."""
    if not tensors[0].factor:
        return 0
    return arena.put(np.array([read_factor(tensor) for tensor in tensors], np.float32))


class Weights:
    def __init__(self, arena: Arena, blocks: Sequence[Block]) -> None:
        self.matrices: dict[Tensor, Matrix] = {}
        self.norms: dict[RMSNorm | None, int] = {None: 0}
        for block in blocks:
            for tensor in matrices_of(block):
                if tensor not in self.matrices:  # two heads may share one
                    self.matrices[tensor] = Matrix(
                        form_of(tensor),
                        arena.want(tensor.data),
                        arena.want(tensor.scales.data) if tensor.scales else 0,
                        put_factors(arena, [tensor]),
                    )
            for norm in norms_of(block):
                self.norms[norm] = arena.put(read_floats(norm.weight) + np.float32(norm.offset))
