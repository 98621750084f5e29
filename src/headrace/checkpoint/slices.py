"""Views of part of a stored tensor: a run of its rows, or one matrix of a stack."""

from collections.abc import Sequence
from dataclasses import replace
from typing import overload

from headrace.checkpoint.damage import shown
from headrace.checkpoint.quant_types import TRANSPOSED_TYPES
from headrace.checkpoint.tensor import Extent, Factor, Tensor, ZeroPoints
from headrace.errors import ModelError


def row_range(tensor: Tensor, start: int, count: int) -> Tensor:
    """Rows `start` to `start + count`, counting through every axis but the last."""
    if tensor.quant_type in TRANSPOSED_TYPES:
        raise _inseparable(tensor, f"are interleaved by {tensor.quant_type.name}")
    columns = tensor.shape[-1]
    data = _rows(tensor.data, tensor.quant_type.nbytes(columns), start, count)
    scales = tensor.scales
    if scales:
        if start % scales.tile_rows:
            raise _inseparable(tensor, "share blocks of scales")
        row_bytes = scales.quant_type.nbytes(-(-columns // scales.tile_columns))
        first, rows = start // scales.tile_rows, -(-count // scales.tile_rows)
        scales = replace(scales, data=_rows(scales.data, row_bytes, first, rows))
    name = f"{tensor.name}[{start}:{start + count}]"
    factor, zeros = _factor(tensor, start, count), _zeros(tensor, start, count)
    return Tensor(name, (count, columns), tensor.quant_type, data, scales, factor, zeros)


def _factor(tensor: Tensor, start: int, count: int) -> Factor | None:
    factor = tensor.factor
    if not factor or factor.data.nbytes == factor.quant_type.block_bytes:
        return factor
    matrix, row = divmod(start, tensor.shape[-2])
    if row + count > tensor.shape[-2]:
        raise _inseparable(tensor, "have a global scale each")
    return replace(factor, data=_rows(factor.data, factor.quant_type.block_bytes, matrix, 1))


def _zeros(tensor: Tensor, start: int, count: int) -> ZeroPoints | None:
    if not tensor.zeros or not tensor.scales:
        return None
    sharing = 32 // tensor.quant_type.bits
    if start % sharing or (len(tensor.shape) > 2 and tensor.shape[-2] % sharing):
        raise _inseparable(tensor, "share words of zero points")
    line_bytes = 4 * tensor.shape[-1] // tensor.scales.tile_columns
    data = _rows(tensor.zeros.data, line_bytes, start // sharing, -(-count // sharing))
    return replace(tensor.zeros, data=data)


def _inseparable(tensor: Tensor, reason: str) -> ModelError:
    return ModelError(
        f"The matrices fused in {shown(tensor.name)} {reason}, which is not supported. "
        "Use a release of the model with one tensor for each."
    )


def _rows(extent: Extent, row_bytes: int, start: int, count: int) -> Extent:
    if start < 0 or (start + count) * row_bytes > extent.nbytes:
        raise IndexError(f"rows {start} to {start + count} lie outside the tensor")
    return Extent(extent.path, extent.offset + start * row_bytes, count * row_bytes, extent.make)


class Stack(Sequence[Tensor]):
    """The same rows of each matrix in a [matrices, rows, columns] tensor, made on demand."""

    def __init__(self, tensor: Tensor, rows: range | None = None) -> None:
        self._tensor = tensor
        self._rows = range(tensor.shape[1]) if rows is None else rows
        self[:2]  # if the first two can be cut out, all can

    def __len__(self) -> int:
        return self._tensor.shape[0]

    @overload
    def __getitem__(self, index: int) -> Tensor: ...

    @overload
    def __getitem__(self, index: slice) -> list[Tensor]: ...

    def __getitem__(self, index: int | slice) -> Tensor | list[Tensor]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        start = range(len(self))[index] * self._tensor.shape[1] + self._rows.start
        return row_range(self._tensor, start, len(self._rows))
