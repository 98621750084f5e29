"""Cutting a prompt's products for warpgroups.cuh."""

from headrace.backends.cuda.ops.gemm.tiling import CONSUMERS, PROMPT_ITEM_TOKENS, Shape, Tiling
from headrace.backends.cuda.runtime.kernel import Target, ceil_div, template


def cut(shapes: tuple[Shape, ...], tokens: int, target: Target) -> list[Tiling]:
    """Jobs are small if they then all run at once, and else as large as they can be."""
    for each in (PROMPT_ITEM_TOKENS // 4, PROMPT_ITEM_TOKENS // 2, PROMPT_ITEM_TOKENS):
        small = [_jobs(shape, tokens, 1, each) for shape in shapes]
        if shapes[0].is_dense and sum(one.blocks for one in small) <= target.multiprocessors:
            return small
    return [_jobs(shape, tokens, _most_row_tiles(shape), PROMPT_ITEM_TOKENS) for shape in shapes]


def _most_row_tiles(shape: Shape) -> int:
    """Plain floats are waited for tile by tile, so the few rows of a router are spread out."""
    return 1 if not shape.tile_bytes and shape.tiles <= 4 * CONSUMERS else 2


def _jobs(shape: Shape, tokens: int, row_tiles: int, each: int) -> Tiling:
    row_blocks = ceil_div(shape.tiles, CONSUMERS * row_tiles)
    struct = template("Jobs", shape.struct, row_tiles)
    return Tiling(struct, row_blocks, row_blocks * shape.items(tokens, each), each, CONSUMERS)
