"""Cutting the products of a step, or of a short prompt, for gemv.cuh and gemv_float.cuh."""

import math
from typing import NamedTuple

from headrace.backends.cuda.ops.gemm.tiling import (
    PANEL,
    PLAIN_FLOATS,
    STEP_ITEM_TOKENS,
    Shape,
    Tiling,
)
from headrace.backends.cuda.runtime.kernel import Target, ceil_div, power_of_two_above, template

# Tiles for each multiprocessor. The rules that use these were measured on an H100.
FEW_TILES, MANY_TILES = 3, 12


class Block(NamedTuple):
    """Some of `Gemv`'s parameters."""

    warps: int
    split: int
    row_tiles: int
    tokens: int


def cut(shapes: tuple[Shape, ...], tokens: int, target: Target) -> tuple[int, list[Tiling]]:
    needed = [shape for shape in shapes if not shape.is_extra]

    def tiles_each(like: Shape) -> float:
        """The launch's dense tiles, or its experts' tiles, for each multiprocessor."""
        alike = (shape for shape in needed if shape.is_dense == like.is_dense)
        tiles = sum(shape.tiles * shape.items(tokens, _held(shape, tokens)) for shape in alike)
        return tiles / target.multiprocessors

    def cut_one(shape: Shape, room: int) -> Tiling:
        split = min(most_split, _split(shape, tokens, warps, tiles_each(shape)))
        row_tiles = _row_tiles(shape, tokens, tiles_each(shape))
        while _stage_bytes(shape, tokens, warps, split, row_tiles) >= target.shared_bytes - 1024:
            row_tiles, split = (row_tiles - 1, split) if row_tiles > 1 else (1, split // 2)
        block = Block(warps, split, row_tiles, _held(shape, tokens))
        return _gemv_float(shape, tokens, warps) or _gemv(
            shape, tokens, wide or block, room, target
        )

    largest = max(needed, key=lambda shape: shape.least_bytes_read)
    crowding = tiles_each(largest)
    wide = _wide_block(largest, tokens, crowding, target)
    warps = most_split = wide.warps if wide else _warps(largest, tokens, crowding, target)
    # Such a launch fits the shared memory whole, if its blocks are few enough.
    is_one_wave = (
        largest.is_dense and FEW_TILES <= crowding < MANY_TILES and _is_bulk(largest, 2, target)
    )
    if is_one_wave:
        most_split = 2
    elif largest.panels <= 2 and crowding >= 2 * FEW_TILES:
        most_split = 1
    room = 0
    if is_one_wave or (largest.is_dense and len(needed) == 1):
        # A kernel that starts early piles its blocks onto the first multiprocessors to come free.
        # Each block therefore takes its even share of the memory, and uses it as a deep pipeline.
        blocks = sum(cut_one(shape, 0).blocks for shape in needed)
        room = max(0, target.room(ceil_div(blocks, target.multiprocessors)))
    return warps, [cut_one(shape, room) for shape in shapes]


def cut_short_prompt(
    shapes: tuple[Shape, ...], tokens: int, target: Target
) -> tuple[int, list[Tiling]]:
    """With the same kernels at every length, so that none is compiled during a request."""
    many = MANY_TILES * target.multiprocessors
    warps, tilings = cut(tuple(shape._replace(item_count=many) for shape in shapes), 32, target)
    return warps, [
        tiling._replace(blocks=tiling.row_blocks * shape.items(tokens, tiling.item_tokens))
        for shape, tiling in zip(shapes, tilings, strict=True)
    ]


def cut_beside(shape: Shape, warps: int, target: Target) -> Tiling:
    """A lone token's lesser product, in a launch of dot.cuh's."""
    split = _split(shape, 1, warps, 0)
    return _gemv_float(shape, 1, warps) or _gemv(shape, 1, Block(warps, split, 1, 1), 0, target)


def _wide_block(shape: Shape, tokens: int, tiles_each: float, target: Target) -> Block | None:
    """Beyond 16 tokens, reading the activations can take a block longer than its weights."""
    if not (target.is_roomy and shape.is_dense and tokens > 16 and shape.panels >= 8):
        return None
    each = tiles_each / ceil_div(tokens, 32)
    if each < 1:  # the tokens are shared out as well as the rows
        return Block(8, 8, 1, 16) if shape.panels == 8 else Block(8, 4, 1 + (tokens > 32), 16)
    if each <= FEW_TILES and shape.panels >= 32:
        return Block(12, 4, 1, 32)
    return Block(8, 1, 2, 64) if tokens > 32 and each >= 4 * MANY_TILES else None


def _is_bulk(shape: Shape, split: int, target: Target) -> bool:
    """Short copies are bound by the rate at which they start, long rows by their barriers, and
    weights of under four bits by their unpacking."""
    forms = shape.top, shape.bottom
    return (
        target.copies_in_bulk
        and 2 < shape.panels <= 16
        and all(form.staged_panel_bytes >= max(128, 256 / split) for form in forms)
        # Their scales are short copies, or their codes are.
        and not any(form.decoder.startswith(("NVFP4", "FP4", "Grouped")) for form in forms)
    )


def _held(shape: Shape, tokens: int) -> int:
    """How many tokens a block takes."""
    return min(power_of_two_above(tokens), 32 if shape.is_dense else STEP_ITEM_TOKENS)


def _stage_bytes(shape: Shape, tokens: int, warps: int, split: int, row_tiles: int) -> int:
    return warps * row_tiles * shape.tile_bytes + split * 2 * PANEL * _held(shape, tokens)


def _warps(shape: Shape, tokens: int, tiles_each: float, target: Target) -> int:
    """Small blocks are faster, unless there are too few of them to keep the GPU busy."""
    if not shape.is_dense:
        # With longer rows, a lone token's blocks would crowd out the kernel that fetches.
        return 8 if tiles_each < MANY_TILES and shape.panels <= 8 else 4
    if shape.panels < 8:
        return 4
    row_tiles = _row_tiles(shape, tokens, tiles_each)
    stage_bytes = _stage_bytes(shape, tokens, 8, 8, row_tiles)
    if tokens > 8:
        is_one_round = shape.panels == 8 and stage_bytes < target.shared_bytes
        return 8 if is_one_round and tiles_each < 1 else 4
    return 8 if tiles_each / row_tiles <= 1.5 and 2 * stage_bytes < target.shared_bytes else 4


def _row_tiles(shape: Shape, tokens: int, tiles_each: float) -> int:
    """More tiles to a warp spread the cost of its activations and of its start and end."""
    if not shape.is_dense:
        return 2 if tiles_each >= MANY_TILES and shape.panels <= 2 else 1
    if tokens > 8:
        return 2 if tiles_each >= MANY_TILES else 1
    if tokens > 4:
        return math.ceil(tiles_each) if tiles_each <= FEW_TILES else 2
    return 1


def _split(shape: Shape, tokens: int, warps: int, tiles_each: float) -> int:
    """How many warps share a row."""
    split = min(warps, 1 << (shape.panels.bit_length() - 1))
    if not shape.is_dense and tiles_each >= MANY_TILES:
        return max(1, split // 2)
    # Many tokens outweigh the weights, so warps share them as far as the rows allow.
    while _held(shape, tokens) > 8 and split > 1 and split * tiles_each >= 8:
        split //= 2
    return split


def _gemv(shape: Shape, tokens: int, block: Block, room: int, target: Target) -> Tiling:
    warps, split, row_tiles, held = block
    row_blocks = ceil_div(shape.tiles, warps // split * row_tiles)
    is_bulk = _is_bulk(shape, split, target)
    struct = template("Gemv", shape.struct, *block, room, is_bulk)
    warps_at_once = {1: 32, 2: 20, 3: 8}[row_tiles] if held <= 8 else 20 - 4 * row_tiles
    warps_at_once //= ceil_div(held, 32)
    return Tiling(struct, row_blocks, row_blocks * shape.items(tokens, held), held, warps_at_once)


def _gemv_float(shape: Shape, tokens: int, warps: int) -> Tiling | None:
    decoder, rows, columns, _ = shape.top
    each = ceil_div(shape.panels, warps)
    is_plain = decoder in PLAIN_FLOATS and shape.is_dense and shape.epilogue == "STORE"
    if not is_plain or shape.after_gate or rows > 512 or each > 8:
        return None
    block_rows, held = max(1, 4 // each), min(8, power_of_two_above(tokens))
    row_blocks = ceil_div(rows, block_rows)
    struct = template("GemvFloat", decoder, columns, warps, block_rows, held)
    return Tiling(struct, row_blocks, row_blocks * ceil_div(tokens, held), held, 32)
