"""Launching matrix products (matmul.cuh)."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.backends.cuda.ops.gemm.tiling import Epilogue, Form, Routing, Shape, tile
from headrace.backends.cuda.runtime.kernel import template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Tensor
from headrace.errors import ModelError

GROUP = 32


class Matrix(NamedTuple):
    """On the device. An expert's `codes` and `scales` are offsets into its slot."""

    form: Form
    codes: int
    scales: int = 0
    factors: int = 0


class Finder(NamedTuple):
    """A struct from finders.cuh, and its fields."""

    struct: str
    fields: tuple[int, ...]


class Routed(NamedTuple):
    """The router's output, for a product over experts."""

    routing: Routing = "DENSE"
    top_k: int = 1
    item_count: int = 0
    assignments: int = 0
    finder: Finder = Finder("Listed", (0,))


class Gemm(NamedTuple):
    """`output` gets `matrix` times the float16 `inputs`; for GATE, gated by it and times `up`."""

    matrix: Matrix
    inputs: int
    output: int
    output_stride: int  # in bytes
    epilogue: Epilogue = "STORE"
    scale: float = 1.0
    up: Matrix | None = None
    routed: Routed = Routed()
    is_extra: bool = False

    @property
    def shape(self) -> Shape:
        forms = self.matrix.form, (self.up or self.matrix).form
        routing, top_k, item_count, *_ = self.routed
        return Shape(*forms, self.epilogue, routing, top_k, item_count, self.is_extra)


def form_of(tensor: Tensor) -> Form:
    rows, columns = tensor.shape
    scales, decoder = tensor.scales, tensor.quant_type.name
    if columns % GROUP:
        raise ModelError(
            f"the GPU has no kernel for {tensor.name} ({decoder}): its rows of {columns} weights "
            f"are not a multiple of {GROUP}; use --device cpu"
        )
    if scales and tensor.quant_type is QuantType.FP8:
        if scales.tile_columns % GROUP:
            raise ModelError(
                f"the GPU has no kernel for {tensor.name} (FP8 scaled every "
                f"{scales.tile_columns} columns); use --device cpu"
            )
        decoder = template(
            "ScaledFP8", scales.quant_type.name, scales.tile_rows, scales.tile_columns
        )
    return Form(decoder, rows, columns, tensor.nbytes)


def multiply(
    launcher: Launcher, label: str, products: Sequence[Gemm], tokens: int, *, is_step: bool
) -> None:
    """Run the products in one launch. Only the first may be over experts."""
    shapes, finder = tuple(product.shape for product in products), products[0].routed.finder
    tiled = tile(shapes, tokens, is_step, launcher.target, finder.struct)
    arguments: list[float] = []
    for product, blocks in zip(products, tiled.products, strict=True):
        matrix, inputs, output, stride, _, scale, up, routed, _ = product
        arguments += (
            *matrix[1:], *(up or matrix)[1:], matrix.form.rows, inputs, output, stride,
            float(scale), tokens, routed.assignments, *blocks,
        )  # fmt: skip
    arguments += finder.fields
    launcher.launch(label, tiled.kernel, (tiled.blocks, 1, 1), arguments, nbytes=tiled.nbytes)
