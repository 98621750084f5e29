"""Weights as the kernels take them, in their stored encoding."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from mmap import PAGESIZE

import numpy as np

from headrace.arrays import Bytes
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.memory import CACHE_LINE, Later, Memory, allocate, round_up
from headrace.backends.expert_tables import expert_bias_bytes, expert_biases, weight_scales
from headrace.checkpoint import codebooks
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.checkpoint.values import read_factor, read_floats, read_into
from headrace.errors import ModelError
from headrace.layers.ops import MLP, Activation, Linear, MoE, RMSNorm, Router

# Stands for the address of a part that is supplied later, and is never read.
ELSEWHERE = 1


class Weights:
    """The bytes are read, not mapped, so they stay in memory and outlast damage to the file."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._extents: dict[Extent, int] = {}
        self.block = memory.later(self._allocate)
        self.resident = memory.later(self._read)
        self._norms: dict[RMSNorm, Later[_kernels.RMSNorm]] = {}

    def keep(self, *extents: Extent) -> None:
        """Each stays resident once, however many operations share it."""
        for extent in extents:
            if extent not in self._extents:
                self._extents[extent] = round_up(extent.nbytes, CACHE_LINE)
                self._memory.count(self._extents[extent], "dense")

    def linear(self, op: Linear) -> Later[_kernels.Matrix]:
        self.keep(*op.weight.extents)
        if not op.bias:
            return lambda: self.matrix(op.weight, op.scale)
        read = self._memory.floats(op.bias)
        bias = self._memory.later(lambda: read() * np.float32(op.scale))
        return lambda: self.matrix(op.weight, op.scale, bias().ctypes.data)

    def mlp(self, op: MLP) -> Later[_kernels.Unit]:
        gate, up, down = map(self.linear, op.linears)
        return lambda: _kernels.Unit(gate(), up(), down(), *_activation(op.activation))

    def experts(self, op: MoE) -> Later[_kernels.Experts]:
        experts = op.experts
        self._memory.count(4 * 3 * len(experts), "dense")
        self._memory.count(expert_bias_bytes(op), "dense")

        def make() -> _kernels.Experts:
            factors = np.ones((len(experts), 3), np.float32)
            if any(matrix.factor for matrix in experts.matrices(0)):
                factors[:] = [[*map(read_factor, experts.matrices(i))] for i in range(len(experts))]
            gate, up, down = map(self.matrix, experts.matrices(0))
            shape = _kernels.Unit(gate, up, down, *_activation(op.activation))
            biases = np.hstack(expert_biases(op)) if op.biases else np.empty(0, np.float32)
            return _kernels.Experts(shape, factors.ravel(), biases.ravel())

        return make

    def router(self, op: Router) -> Later[_kernels.Router]:
        gate, count = self.linear(op.gate), op.gate.width()
        self._memory.count(4 * count * (op.is_scaled + (not op.ranks_by_logit)), "dense")

        def make() -> _kernels.Router:
            bias = read_floats(op.choice_bias) if op.choice_bias else np.zeros(count)
            return _kernels.Router(
                gate=gate(),
                top_k=op.top_k,
                renormalise=op.renormalise,
                sigmoid=op.scoring == "sigmoid",
                choice_bias=[] if op.ranks_by_logit else bias.tolist(),
                groups=op.groups,
                chosen_groups=op.chosen_groups,
                scales=weight_scales(op).tolist() if op.is_scaled else [],
            )

        return make

    def optional_norm(self, op: RMSNorm | None) -> Later[_kernels.RMSNorm | None]:
        return self.norm(op) if op else lambda: None

    def norm(self, op: RMSNorm) -> Later[_kernels.RMSNorm]:
        if op not in self._norms:
            weight = self._memory.floats(op.weight)
            self._norms[op] = self._memory.later(
                lambda: _kernels.RMSNorm(weight() + np.float32(op.offset), op.epsilon)
            )
        return self._norms[op]

    def matrix(self, tensor: Tensor, scale: float = 1.0, bias: int = 0) -> _kernels.Matrix:
        """Valid until the memory is closed. Call it only once loading has begun."""
        outputs, columns = tensor.shape
        quant_type, scales = tensor.quant_type, tensor.scales
        row_bytes = quant_type.nbytes(columns)
        try:
            if columns % quant_type.block_weights or outputs * row_bytes != tensor.data.nbytes:
                raise ValueError("its size does not match its shape")
            if scales:
                tiles = -(-outputs // scales.tile_rows) * -(-columns // scales.tile_columns)
                if scales.quant_type.nbytes(tiles) != scales.data.nbytes:
                    raise ValueError("its scales do not match its shape")
            return _kernels.Matrix(
                quant_type=quant_type.code,
                outputs=outputs,
                columns=columns,
                row_bytes=row_bytes,
                data=self._address(tensor.data),
                codebook=_codebook(quant_type) if quant_type in codebooks.GRID_TYPES else None,
                scales=self._address(scales.data) if scales else 0,
                scale_type=scales.quant_type.code if scales else 0,
                tile_rows=scales.tile_rows if scales else 1,
                tile_columns=scales.tile_columns if scales else columns,
                zeros=self._address(tensor.zeros.data) if tensor.zeros else 0,
                zeros_less_one=bool(tensor.zeros and tensor.zeros.less_one),
                factor=scale * read_factor(tensor),
                bias=bias,
            )
        except ValueError as error:
            raise ModelError(
                f"The CPU cannot compute {tensor.name} in {quant_type.name}: {error}; "
                "use another release of the model"
            ) from error

    def _address(self, extent: Extent) -> int:
        return self.resident()[extent].ctypes.data if extent in self._extents else ELSEWHERE

    def _allocate(self) -> Bytes:
        """In pages of its own, so that a GPU may pin it."""
        return allocate(round_up(sum(self._extents.values()), PAGESIZE), PAGESIZE)

    def _read(self) -> dict[Extent, Bytes]:
        resident, free = {}, self.block()
        for extent, stored in self._extents.items():
            resident[extent], free = free[: extent.nbytes], free[stored:]
        readers = ThreadPoolExecutor(min(self._memory.threads, 8))
        try:
            list(readers.map(read_into, resident, resident.values()))
        finally:
            readers.shutdown(cancel_futures=True)
        return resident


def _activation(activation: Activation) -> tuple[_kernels.Activation, bool]:
    return _kernels.Activation[activation.kind.upper()], activation.alternating


@cache
def _codebook(quant_type: QuantType) -> _kernels.Codebook:
    return _kernels.Codebook(codebooks.grid(quant_type))
