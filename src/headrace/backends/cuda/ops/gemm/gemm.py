"""Cutting a prompt's products for gemm.cuh. Measured on an H100, whole and posed."""

from typing import NamedTuple

from headrace.backends.cuda.ops.gemm.tiling import PANEL, Shape, Tiling
from headrace.backends.cuda.runtime.kernel import Target, ceil_div, template

WARPS, MOST_TOKENS, WARPGROUP_TOKENS = 4, 128, 64
# A block whose rows are short takes several lots of them, while this many waves of blocks remain.
SHORT_PANELS, LEAST_WAVES = 4, 8


class Block(NamedTuple):
    """Some of `Gemm`'s parameters."""

    row_tiles: int
    tokens: int
    slice: int
    buffers: int
    cores: str

    def shared_bytes(self, shape: Shape) -> int:
        inputs = self.buffers * self.slice * PANEL
        return inputs + WARPS * self.row_tiles * shape.tile_bytes + 4 * self.tokens

    @property
    def resident(self) -> int:
        """As many as the registers of its sums allow."""
        return 2 if self.tokens == MOST_TOKENS else 3


def item_tokens(target: Target) -> int:
    """In one work item of an expert. Most have few, so a third block gains more than long items."""
    return MOST_TOKENS // 2 if target.is_roomy else MOST_TOKENS


def cut(shapes: tuple[Shape, ...], tokens: int, target: Target) -> tuple[int, list[Tiling]]:
    block = _block(shapes, target)
    groups = [ceil_div(shape.tiles, WARPS * block.row_tiles) for shape in shapes]
    each = block.tokens
    while each > block.slice and 2 * sum(groups) * ceil_div(tokens, each) <= target.multiprocessors:
        each //= 2
    tilings = []
    for shape, count in zip(shapes, groups, strict=True):
        items = ceil_div(tokens, each) if shape.is_dense else shape.item_count
        passes = count * items // (LEAST_WAVES * block.resident * target.multiprocessors)
        repeats = shape.panels <= SHORT_PANELS
        row_blocks = ceil_div(count, 1 << max(0, passes.bit_length() - 1)) if repeats else count
        struct = template("Gemm", shape.struct, WARPS, *block, repeats)
        tilings.append(Tiling(struct, row_blocks, row_blocks * items, each, block.resident * WARPS))
    return WARPS, tilings


def _block(shapes: tuple[Shape, ...], target: Target) -> Block:
    """The largest of which two share a multiprocessor: one unpacks while the other multiplies."""
    cores = "HALF_SUMS" if target.sums_halves_faster else "FLOAT_SUMS"
    if target.is_roomy and not shapes[0].is_dense:
        return Block(2, item_tokens(target), item_tokens(target), 2, cores)
    if target.is_roomy and target.has_warpgroups:
        return Block(2, MOST_TOKENS, WARPGROUP_TOKENS, 3, "WARPGROUPS")
    buffers = 3 if target.copies_in_background else 2
    blocks = [
        Block(row_tiles, MOST_TOKENS, tokens, buffers, cores)
        for row_tiles in (2, 1)
        for tokens in (64, 32, 16)
    ]
    fitting = (b for b in blocks if max(map(b.shared_bytes, shapes)) <= target.room(b.resident))
    return next(fitting, blocks[-1])
