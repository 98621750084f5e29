"""Cutting a prompt's products for warpgroups.cuh."""

from headrace.backends.cuda.ops.gemm.tiling import PROMPT_ITEM_TOKENS, Shape, Tiling
from headrace.backends.cuda.runtime.kernel import Target, ceil_div, template

CONSUMERS = 8


def cut(shapes: tuple[Shape, ...], tokens: int, target: Target) -> list[Tiling]:
    row_blocks = [ceil_div(shape.tiles, CONSUMERS * _row_tiles(shape)) for shape in shapes]
    is_few = sum(row_blocks) * ceil_div(tokens, PROMPT_ITEM_TOKENS // 2) <= target.multiprocessors
    each = PROMPT_ITEM_TOKENS // 2 if is_few else PROMPT_ITEM_TOKENS
    return [
        Tiling(
            template("Jobs", shape.struct, _row_tiles(shape)),
            count,
            count * (ceil_div(tokens, each) if shape.is_dense else shape.item_count),
            each,
            CONSUMERS,
        )
        for shape, count in zip(shapes, row_blocks, strict=True)
    ]


def _row_tiles(shape: Shape) -> int:
    """Plain floats are waited for tile by tile, so the few rows of a router are spread out."""
    return 1 if not shape.tile_bytes and shape.tiles <= 4 * CONSUMERS else 2
