"""Weights as the kernels take them, in their stored encoding."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes, Floats
from headrace.backends.blocks import GatedUnit, MoE, RMSNorm
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.footprint import stored_bytes
from headrace.backends.cpu.memory import allocate
from headrace.checkpoint import codebooks
from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.checkpoint.values import read_factor, read_floats, read_into
from headrace.errors import ModelError

# Stands for the address of a part that is supplied later, and is never read.
ELSEWHERE = 1


class Weights:
    """Owns the resident bytes and codebooks. What it returns is valid while it lives.

    The bytes are read, not mapped, so they stay in memory and outlast damage to the file.
    """

    def __init__(self, resident: Sequence[Extent] = (), threads: int = 1) -> None:
        self._grids: dict[QuantType, NDArray[np.int8]] = {}
        self._resident: dict[Extent, Bytes] = {}
        free = allocate(sum(map(stored_bytes, resident)))
        for extent in resident:
            self._resident[extent], free = free[: extent.nbytes], free[stored_bytes(extent) :]
        readers = ThreadPoolExecutor(min(threads, 8))
        try:
            list(readers.map(read_into, self._resident, self._resident.values()))
        finally:
            readers.shutdown(cancel_futures=True)

    def matrix(self, tensor: Tensor, scale: float = 1.0) -> _kernels.Matrix:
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
                grid=self._grid_address(quant_type),
                scales=self._address(scales.data) if scales else 0,
                scale_type=scales.quant_type.code if scales else 0,
                tile_rows=scales.tile_rows if scales else 1,
                tile_columns=scales.tile_columns if scales else columns,
                factor=scale * read_factor(tensor),
            )
        except ValueError as error:
            raise ModelError(
                f"The CPU cannot compute {tensor.name} in {quant_type.name}: {error}; "
                "use another release of the model"
            ) from error

    def unit(self, unit: GatedUnit) -> _kernels.Unit:
        return _kernels.Unit(self.matrix(unit.gate), self.matrix(unit.up), self.matrix(unit.down))

    def experts(self, experts: ExpertSet) -> _kernels.Experts:
        factors = np.ones((len(experts), 3), np.float32)
        if any(matrix.factor for matrix in experts.matrices(0)):
            factors[:] = [list(map(read_factor, experts.matrices(i))) for i in range(len(experts))]
        return _kernels.Experts(self.unit(GatedUnit(*experts.matrices(0))), factors.ravel())

    def moe(self, block: MoE) -> _kernels.MoE:
        return _kernels.MoE(
            norm=load_norm(block.norm),
            router=self.matrix(block.router),
            experts=self.experts(block.experts),
            top_k=block.top_k,
            renormalise=block.renormalise,
            shared=self.unit(block.shared) if block.shared else None,
            shared_gate=self.matrix(block.shared_gate) if block.shared_gate else None,
        )

    def _address(self, extent: Extent) -> int:
        return self._resident[extent].ctypes.data if extent in self._resident else ELSEWHERE

    def _grid_address(self, quant_type: QuantType) -> int:
        if quant_type not in codebooks.GRID_TYPES:
            return 0
        if quant_type not in self._grids:
            self._grids[quant_type] = np.ascontiguousarray(codebooks.grid(quant_type))
        return self._grids[quant_type].ctypes.data


def load_vector(tensor: Tensor) -> Floats:
    return read_floats(tensor).ravel()


def load_norm(norm: RMSNorm) -> _kernels.RMSNorm:
    return _kernels.RMSNorm(load_vector(norm.weight) + np.float32(norm.offset), norm.epsilon)
