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
    """A grid of multipliers stored apart from the codes, one per tile of weights.

    It is row-major unless the codes are transposed. Only FP8 has tiles of several rows, or partial
    ones at the edges.
    """

    data: Extent
    quant_type: QuantType
    tile_rows: int
    tile_columns: int


@dataclass(frozen=True, slots=True)
class ZeroPoints:
    """What integer codes lose before scaling: one for each scale, and as wide as a code.

    Neighbouring rows share a 32-bit word, and the words are laid out as the scales are. With
    `less_one`, a word with 1 in every field was subtracted from each.
    """

    data: Extent
    less_one: bool = False


@dataclass(frozen=True, slots=True)
class Factor:
    """One stored number that multiplies a whole matrix, or divides it. A stack may have one for
    each matrix."""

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
    zeros: ZeroPoints | None = None

    @property
    def extents(self) -> tuple[Extent, ...]:
        """The ranges a kernel reads: the codes, then any separate scales and zero points."""
        return self.data, *(part.data for part in (self.scales, self.zeros) if part)

    @property
    def nbytes(self) -> int:
        return sum(extent.nbytes for extent in self.extents)
