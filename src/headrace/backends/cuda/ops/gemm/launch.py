"""Launching matrix products (matmul.cuh)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from headrace.backends.cuda.ops.gemm import dot, gemm, gemv, warpgroups
from headrace.backends.cuda.ops.gemm.tiling import Epilogue, Form, Routing, Shape, Tiling, Work
from headrace.backends.cuda.runtime.kernel import Arguments, CudaKernel, Target, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.checkpoint.quant_types import GROUPED_TYPES, QuantType
from headrace.checkpoint.tensor import Tensor
from headrace.layers.ops import SWIGLU, Activation

GROUP = 32
# The structs of activations.cuh.
ACTIVATIONS = {"silu": "SwiGLU", "gelu_tanh": "GeGLU", "swiglu_oai": "SwiGLUOAI"}


@dataclass(frozen=True)
class Matrix:
    """On the device. An expert's `codes`, `scales` and `zeros` are offsets into its slot."""

    form: Form
    codes: int
    scales: int = 0
    factors: int = 0
    bias: int = 0
    zeros: int = 0

    @cached_property
    def arguments(self) -> Arguments:
        return {
            "codes": self.codes,
            "scales": self.scales,
            "zeros": self.zeros,
            "factors": self.factors,
            "bias": self.bias,
        }


class Finder(NamedTuple):
    """A struct from finders.cuh, and its fields."""

    struct: str
    fields: Arguments


class Routed(NamedTuple):
    """The router's output, for a product over experts."""

    routing: Routing = "DENSE"
    top_k: int = 1
    item_count: int = 0
    assignments: int = 0
    finder: Finder = Finder("Listed", {"items": 0})


DENSE = Routed()


class Gemm(NamedTuple):
    """`output` gets `matrix` times the float16 `inputs`; for GATE, gated by it and times `up`."""

    matrix: Matrix
    inputs: int
    output: int
    output_stride: int  # in bytes
    epilogue: Epilogue = "STORE"
    scale: float = 1.0
    up: Matrix | None = None
    routed: Routed = DENSE
    is_extra: bool = False
    activation: Activation = SWIGLU
    after_gate: bool = False  # its inputs may hold outliers (outliers.cuh)

    @property
    def shape(self) -> Shape:
        top, bottom = self.matrix, self.up or self.matrix
        routing, top_k, item_count, *_ = self.routed
        activation = ACTIVATIONS[self.activation.kind]
        if self.activation.alternating:
            activation = template("Alternating", activation)
        finish = activation, bool(top.bias or bottom.bias), self.after_gate
        return Shape(
            top.form, bottom.form, self.epilogue, routing, top_k, item_count, self.is_extra, *finish
        )


def unsupported(tensor: Tensor) -> str | None:
    name, columns, scales = (
        f"{tensor.name} ({tensor.quant_type.name})",
        tensor.shape[1],
        tensor.scales,
    )
    if columns % GROUP:
        return f"{name}, whose rows of {columns} weights are not a multiple of {GROUP}"
    if scales and tensor.quant_type is QuantType.FP8 and scales.tile_columns % GROUP:
        return f"{name}, which is scaled every {scales.tile_columns} columns"
    return None


def form_of(tensor: Tensor) -> Form:
    scales, decoder = tensor.scales, tensor.quant_type.name
    if scales and tensor.quant_type is QuantType.FP8:
        decoder = template(
            "ScaledFP8", scales.quant_type.name, scales.tile_rows, scales.tile_columns
        )
    rows, columns = tensor.shape
    if scales and tensor.quant_type in GROUPED_TYPES:
        zeros = tensor.zeros
        points = "NO_ZEROS" if not zeros else "ZEROS_LESS_ONE" if zeros.less_one else "ZEROS"
        groups = scales.quant_type.name, scales.tile_columns, points
        decoder = template("Grouped", decoder, *groups, rows)
    return Form(decoder, rows, columns, tensor.nbytes)


class Tiled(NamedTuple):
    kernel: CudaKernel
    products: list[tuple[Tiling, int, int]]  # with each one's first block and kind
    blocks: int
    nbytes: int


@lru_cache(maxsize=1024)
def tile(
    shapes: tuple[Shape, ...],
    tokens: int,
    work: Work,
    target: Target,
    finder: str = "Listed",
    busy: int = 0,
) -> Tiled:
    """One launch for all the shapes."""
    nbytes = sum(shape.least_bytes_read for shape in shapes)
    if work == "prompt" and target.has_warpgroups and target.is_roomy:
        kinds, products, jobs = _side_by_side(warpgroups.cut(shapes, tokens, target))
        kernel = CudaKernel("warpgroups.cuh", template("Warpgroups", len(shapes), *kinds))
        return Tiled(kernel, products, min(jobs, max(1, target.multiprocessors - busy)), nbytes)
    by_dots = dot.cut(shapes, target) if work == "step" and tokens == 1 else None
    cut = {"step": gemv.cut, "short prompt": gemv.cut_short_prompt, "prompt": gemm.cut}[work]
    warps, tilings = by_dots or cut(shapes, tokens, target)
    kinds, products, blocks = _side_by_side(tilings)
    resident = max(1, min(tiling.warps_at_once for tiling in tilings) // warps)
    if (
        finder == "Announced"
        and target.overlaps_kernels
        and not by_dots
        and _can_crowd(shapes[0], warps)
    ):
        resident += 1
    struct = template("Matmul", warps, resident, len(shapes), finder, *kinds)
    return Tiled(CudaKernel("matmul.cuh", struct), products, blocks, nbytes)


def _side_by_side(tilings: list[Tiling]) -> tuple[list[str], list[tuple[Tiling, int, int]], int]:
    kinds = list(dict.fromkeys(tiling.struct for tiling in tilings))
    *firsts, blocks = accumulate((tiling.blocks for tiling in tilings), initial=0)
    products = [
        (tiling, first, kinds.index(tiling.struct))
        for tiling, first in zip(tilings, firsts, strict=True)
    ]
    return kinds, products, blocks


def _can_crowd(shape: Shape, warps: int) -> bool:
    """With fewer registers, a small gate product fits beside the kernels that route and fetch."""
    spills = not {shape.top.decoder, shape.bottom.decoder}.isdisjoint(("Q3_K", "Q5_K"))
    return shape.routing == "TO_EXPERTS" and warps == 8 and not spills


def multiply(
    launcher: Launcher, label: str, products: Sequence[Gemm], tokens: int, work: Work, busy: int = 0
) -> None:
    """Run the products in one launch. Only the first may be over experts. Other kernels may hold
    `busy` multiprocessors."""
    shapes, finder = tuple(product.shape for product in products), products[0].routed.finder
    tiled = tile(shapes, tokens, work, launcher.target, finder.struct, busy)
    each = [
        {
            "top": product.matrix.arguments,
            "bottom": (product.up or product.matrix).arguments,
            "rows": product.matrix.form.rows,
            "input": product.inputs,
            "output": product.output,
            "output_stride": product.output_stride,
            "scale": product.scale,
            "tokens": tokens,
            "item_tokens": tiling.item_tokens,
            "assignments": product.routed.assignments,
            "row_blocks": tiling.row_blocks,
            "first_block": first_block,
            "blocks": tiling.blocks,
            "kind": kind,
        }
        for product, (tiling, first_block, kind) in zip(products, tiled.products, strict=True)
    ]
    arguments = {"products": each, "finder": finder.fields}
    launcher.launch(label, tiled.kernel, (tiled.blocks, 1, 1), arguments, nbytes=tiled.nbytes)
