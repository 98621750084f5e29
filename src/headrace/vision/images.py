"""An image as the engine knows it, and the rotary positions that it gives a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.arrays import Bytes, Ints


@dataclass(frozen=True, eq=False)
class Image:
    """It stays compressed, since an image in the prefix cache is never looked at again."""

    data: bytes  # its file
    rows: int  # of tokens
    columns: int
    digest: int  # of its pixels
    pixels: Callable[[], Bytes]  # [y, x, colour], at the size that its tokens cover

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class PlacedImage(NamedTuple):
    """Its embeddings replace those of the tokens from `start` on, row by row."""

    start: int
    image: Image

    @property
    def end(self) -> int:
        return self.start + self.image.tokens


def rotary_positions(images: Sequence[PlacedImage], start: int, end: int) -> Ints:
    """[token, axis]. Text has one position on all three axes. An image at position p gives its
    tokens (p, p + row, p + column), and what follows goes on from p + its longer side."""
    positions = np.arange(start, end, dtype=np.int32).repeat(3).reshape(-1, 3)
    for first, image in images:
        after = first + image.tokens
        if start < after and first < end:
            own = np.arange(max(start, first), min(end, after)) - first
            offsets = np.stack([0 * own, *np.divmod(own, image.columns)], axis=1)
            positions[own + first - start] += offsets - own[:, None]
        positions[max(0, after - start) :] -= image.tokens - max(image.rows, image.columns)
    return positions
