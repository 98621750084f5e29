"""Cutting a lone token's products for dot.cuh. The rules were measured on a posed H100."""

from headrace.backends.cuda.ops.gemm import gemv
from headrace.backends.cuda.ops.gemm.tiling import Form, Shape, Tiling
from headrace.backends.cuda.runtime.kernel import (
    Target,
    ceil_div,
    power_of_two_above,
    round_up,
    template,
)

PAIR, PAIR_BYTES = 64, 176  # the columns and the size of a `GroupPair`
WARPS, MOST_STAGES = 4, 6
RESIDENT_BLOCKS = 4, 2, 1  # best first


def cut(shapes: tuple[Shape, ...], target: Target) -> tuple[int, list[Tiling]] | None:
    """None if gemv.cuh is better. The two round differently, so the choice never rests on a
    product that some budgets leave out."""
    if target.is_roomy:  # it has most of the weights in shared memory before a product can start
        return None
    own = [shape for shape in shapes if _has_integers(shape) and _stages(shape, target.room(1)) > 0]
    needed = (shape for shape in shapes if not shape.is_extra)
    if max(needed, key=lambda shape: (not shape.is_dense, shape.least_bytes_read)) not in own:
        return None
    resident = next(n for n in RESIDENT_BLOCKS if all(_stages(s, target.room(n)) > 0 for s in own))
    # One wave of blocks, dealt out by bytes.
    each = sum(shape.least_bytes_read for shape in own) / (resident * target.multiprocessors)
    return WARPS, [
        _dot(shape, round(shape.least_bytes_read / each, 6), target.room(resident))
        if shape in own
        else gemv.cut_beside(shape, WARPS, target)
        for shape in shapes
    ]


def _has_integers(shape: Shape) -> bool:
    """Whether its encodings can give `Integers`, as dequantize.cuh has it."""
    return all(
        name.startswith(("Q", "IQ", "MXFP4")) and name not in ("Q2_0", "IQ1_M")
        for name in (shape.top.decoder, shape.bottom.decoder)
    )


def _rows_at_once(form: Form) -> int:
    return max(1, 32 // max(8, power_of_two_above(ceil_div(form.columns, PAIR))))


def _stages(shape: Shape, room: int) -> int:
    """As many as fit."""

    def side_bytes(form: Form) -> int:
        nbytes = min(form.row_bytes, 8 * form.staged_panel_bytes) + 15 * bool(form.row_bytes % 16)
        return _rows_at_once(form) * round_up(nbytes, 16)

    room -= ceil_div(shape.top.columns, PAIR) * PAIR_BYTES + 16
    return room // (WARPS * (side_bytes(shape.top) + side_bytes(shape.bottom)))


def _dot(shape: Shape, blocks: float, room: int) -> Tiling:
    items = 1 if shape.is_dense else shape.item_count
    block_rows = WARPS * _rows_at_once(shape.top) * (1 if shape.epilogue == "GATE" else 2)
    row_blocks = max(1, min(ceil_div(shape.top.rows, block_rows), int(blocks / items)))
    turns = ceil_div(shape.top.rows, row_blocks * block_rows) * ceil_div(shape.panels, 8)
    stages = min(turns, MOST_STAGES, _stages(shape, room))
    struct = template("Dot", shape.struct, WARPS, stages)
    return Tiling(struct, row_blocks, row_blocks * items, 1, WARPS * RESIDENT_BLOCKS[0])
