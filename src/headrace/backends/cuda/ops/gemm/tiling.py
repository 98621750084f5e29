"""What a matrix product's kernel depends on, and how it is cut into blocks for a device.

gemm.py, warpgroups.py, gemv.py and dot.py each cut for one kernel. None touches a device.
"""

from typing import Literal, NamedTuple

from headrace.backends.cuda.runtime.kernel import Target, ceil_div, round_up, template

PANEL = 256
PLAIN_FLOATS = "F32", "F16", "BF16"
WIDE = "Q4_K", "Q5_K", "FP8", "ScaledFP8", "NVFP4", "FP4", "Grouped"  # as in dequantize.cuh
STEP_ITEM_TOKENS, PROMPT_ITEM_TOKENS = 4, 128  # in one work item of an expert
CONSUMERS = 8  # the warps that multiply in a block of warpgroups.cuh

Epilogue = Literal["STORE", "HALVES", "ADD", "GATE"]
Routing = Literal["DENSE", "TO_EXPERTS", "FROM_EXPERTS"]
Work = Literal["step", "short prompt", "prompt"]


def short_prompt_tokens(target: Target) -> int:
    """Up to here, the kernels for prompts have too few blocks to fill the GPU."""
    return 64 if target.is_roomy else 32


class Form(NamedTuple):
    """What a matrix's kernel depends on."""

    decoder: str
    rows: int
    columns: int
    nbytes: int

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.rows

    @property
    def staged_panel_bytes(self) -> int:
        """Of one row. Plain floats are read where they lie."""
        is_plain = self.decoder in PLAIN_FLOATS
        return 0 if is_plain else self.nbytes * PANEL // (self.rows * self.columns)

    @property
    def staged_row_bytes(self) -> int:
        """The most that one panel of one row takes in shared memory; `Stream` in tile.cuh."""
        if not (nbytes := self.staged_panel_bytes):
            return 0
        if self.decoder.startswith(WIDE):
            return round_up(nbytes + 16, 32) + 48 * (self.decoder in ("NVFP4", "FP4"))
        is_aligned = (nbytes | self.row_bytes) % 16 == 0
        return 16 * (ceil_div(nbytes + 15 * (not is_aligned), 16) | 1)


class Shape(NamedTuple):
    top: Form
    bottom: Form
    epilogue: Epilogue
    routing: Routing
    top_k: int
    item_count: int
    is_extra: bool = False  # its presence must not change how the others are cut, and so rounded
    activation: str = "SwiGLU"
    is_biased: bool = False
    after_gate: bool = False

    @property
    def is_dense(self) -> bool:
        return self.routing == "DENSE"

    @property
    def tiles(self) -> int:
        return ceil_div(self.top.rows, 8 if self.epilogue == "GATE" else 16)

    @property
    def panels(self) -> int:
        return ceil_div(self.top.columns, PANEL)

    def items(self, tokens: int, each: int) -> int:
        """How many lots of tokens there are, where a dense product's have `each`."""
        return ceil_div(tokens, each) if self.is_dense else self.item_count

    @property
    def tile_bytes(self) -> int:
        """The most that one panel of one tile takes in shared memory."""
        return 8 * (self.top.staged_row_bytes + self.bottom.staged_row_bytes)

    @property
    def struct(self) -> str:
        decoders = self.top.decoder, self.bottom.decoder
        finish = self.epilogue, self.activation, self.is_biased, self.after_gate
        return template("Tile", *decoders, self.top.columns, *finish, self.routing, self.top_k)

    @property
    def least_bytes_read(self) -> int:
        nbytes = self.top.nbytes + self.bottom.nbytes * (self.epilogue == "GATE")
        return nbytes if self.is_dense else nbytes * self.top_k


class Tiling(NamedTuple):
    struct: str
    row_blocks: int
    blocks: int
    item_tokens: int
    warps_at_once: int  # on one multiprocessor; fewer leaves each more registers
