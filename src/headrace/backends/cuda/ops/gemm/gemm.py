"""Cutting a prompt's products for gemm.cuh. Measured on a posed H100."""

from typing import NamedTuple

from headrace.backends.cuda.ops.gemm.tiling import PANEL, PROMPT_ITEM_TOKENS, Shape, Tiling
from headrace.backends.cuda.runtime.kernel import Target, ceil_div, template

WARPS, RESIDENT = 4, 2
# A block whose rows are short takes several lots of them, while this many waves of blocks remain.
SHORT_PANELS, LEAST_WAVES = 4, 8


class Block(NamedTuple):
    """Some of `Gemm`'s parameters."""

    row_tiles: int
    tokens: int
    slice: int
    buffers: int
    half_sums: bool

    def shared_bytes(self, shape: Shape) -> int:
        inputs = self.buffers * self.slice * PANEL
        return inputs + WARPS * self.row_tiles * shape.tile_bytes + 4 * self.tokens


def cut(shapes: tuple[Shape, ...], tokens: int, target: Target) -> tuple[int, list[Tiling]]:
    block = _block(shapes, target)
    groups = [ceil_div(shape.tiles, WARPS * block.row_tiles) for shape in shapes]
    each = block.tokens
    while each > block.slice and 2 * sum(groups) * ceil_div(tokens, each) <= target.multiprocessors:
        each //= 2
    tilings = []
    for shape, count in zip(shapes, groups, strict=True):
        items = shape.items(tokens, each)
        passes = count * items // (LEAST_WAVES * RESIDENT * target.multiprocessors)
        repeats = shape.panels <= SHORT_PANELS
        row_blocks = ceil_div(count, 1 << max(0, passes.bit_length() - 1)) if repeats else count
        struct = template("Gemm", shape.struct, WARPS, *block, repeats)
        tilings.append(Tiling(struct, row_blocks, row_blocks * items, each, RESIDENT * WARPS))
    return WARPS, tilings


def _block(shapes: tuple[Shape, ...], target: Target) -> Block:
    """The largest of which two share a multiprocessor: one unpacks while the other multiplies."""
    buffers = 3 if target.copies_in_background else 2
    blocks = [
        Block(row_tiles, PROMPT_ITEM_TOKENS, tokens, buffers, target.sums_halves_faster)
        for row_tiles in (2, 1)
        for tokens in (64, 32, 16)
    ]
    fitting = (b for b in blocks if max(map(b.shared_bytes, shapes)) <= target.room(RESIDENT))
    return next(fitting, blocks[-1])
