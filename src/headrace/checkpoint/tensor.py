"""Where a tensor's bytes are. Nothing here reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from headrace.arrays import Bytes
from headrace.checkpoint.quant_types import QuantType


@dataclass(frozen=True, slots=True)
class Extent:
    """A byte range of a file. The offset has no particular alignment.

    In a dense matrix that is derived from the file, it is a range of what `make` returns.
    """

    path: Path
    offset: int
    nbytes: int
    make: Callable[[], Bytes] | None = None


@dataclass(frozen=True, slots=True)
class Scales:
    """A row-major grid of multipliers stored apart from the codes, one per tile of weights.

    NVFP4 has FP8 scales over 1 x 16 tiles. FP8 has F32, F16 or BF16 scales over whole rows or
    over 128 x 128 tiles. Tiles at the edges may be partial.
    """

    data: Extent
    quant_type: QuantType
    tile_rows: int
    tile_columns: int


@dataclass(frozen=True, slots=True)
class Factor:
    """One stored number that multiplies a whole matrix, or divides it."""

    data: Extent
    quant_type: QuantType
    divides: bool = False


@dataclass(frozen=True, slots=True)
class Tensor:
    """A row-major tensor; a matrix has the shape (outputs, inputs)."""

    name: str
    shape: tuple[int, ...]
    quant_type: QuantType
    data: Extent
    scales: Scales | None = None
    factor: Factor | None = None

    @property
    def extents(self) -> tuple[Extent, ...]:
        """The ranges a kernel reads: the codes, then the scales if they are stored apart."""
        return (self.data, self.scales.data) if self.scales else (self.data,)

    @property
    def nbytes(self) -> int:
        return sum(extent.nbytes for extent in self.extents)
