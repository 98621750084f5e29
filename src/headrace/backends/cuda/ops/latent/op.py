"""Latent attention in its absorbed form: every head attends to the latents themselves."""

import math
from typing import NamedTuple

import numpy as np

from headrace.backends.cuda.batch import ROW, DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.attention.pages import DevicePages
from headrace.backends.cuda.ops.gemm.launch import GROUP
from headrace.backends.cuda.ops.norm.launch import F16, F32, DType
from headrace.backends.cuda.runtime.kernel import (
    CudaKernel,
    TritonKernel,
    ceil_div,
    power_of_two_above,
    template,
)
from headrace.backends.lowering import Buffer
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.latent import HeadMatrices, LatentAttention
from headrace.layers.ops import Linear
from headrace.layers.values import Value

PREPARE_WARPS, PRODUCT_WARPS = 4, 8
MOST_INPUTS = 512
# With latents of 512, more queries would spill. These and as many keys fit USUAL_BYTES of shared
# memory. A roomy GPU also holds two whole pages, which spill if they have to be scaled.
QUERIES, USUAL_BYTES = 32, 99 << 10


class Heads(NamedTuple):
    """[token, head, stride] on the device."""

    address: int
    stride: int
    dtype: DType = F16


class Buffers(NamedTuple):
    queries: Buffer
    compressed: Buffer
    absorbed: Buffer  # and then, in their place, each head's weighted sum of latents
    output: Buffer
    partial: Buffer | None = None  # these two in a step
    log_masses: Buffer | None = None


class DeviceLatentAttention(DeviceOp[LatentAttention]):
    def __init__(self, op: LatentAttention, context: Context) -> None:
        super().__init__(op, context)
        capacity, frequencies = context.capacity, op.rope.frequencies
        self._pages = context.stores[op.cache] = DevicePages(op.cache, context)
        self._eight_bit = capacity.kv_type == "q8"
        self._matrices = {
            each: context.weights.matrix(Linear(each.weight)) for each in (op.absorb, op.expand)
        }
        self._tables = {
            "norm": context.weights.norm(op.norm),
            "epsilon": op.norm.epsilon,
            "frequencies": context.arena.floats(len(frequencies), lambda: np.array(frequencies)),
            "rope_gain": op.rope.gain,
        }
        shape = op.heads, op.plain_dim, op.cache.rank, op.cache.rope_dim
        struct = template("PrepareLatent", *shape, op.rope.interleaved, self._eight_bit)
        self._prepare = CudaKernel("latent.cuh", struct)

    @staticmethod
    def unsupported(op: LatentAttention) -> str | None:
        rank, rope_dim, value_dim = op.cache.rank, op.cache.rope_dim, op.expand.outputs
        if (
            (rank | rope_dim | op.plain_dim | value_dim) % GROUP
            or max(rank, 4 * rope_dim, op.plain_dim) > MOST_INPUTS
            or (rank.bit_count(), rope_dim.bit_count()) != (1, 1)
        ):
            return f"latents of {rank}, keys of {op.plain_dim} + {rope_dim}, values of {value_dim}"
        return None

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        op, scratch = self.op, lowering.buffer
        queries, compressed = (lowering.read(each, F32) for each in value.inputs)
        absorbed = scratch(F16.size * op.heads * op.cache.width)
        buffers = Buffers(queries, compressed, absorbed, lowering.write(value, F16))
        if lowering.is_step:
            rows = range(1, self.context.capacity.step_rows + 1)
            parts = op.heads * max(count * self._splits(count) for count in rows)
            buffers = buffers._replace(
                partial=scratch(fixed_bytes=4 * parts * op.cache.rank),
                log_masses=scratch(fixed_bytes=4 * parts),
            )
        lowering.emit(lambda batch: self._run(batch, buffers))

    def _run(self, batch: DeviceBatch, buffers: Buffers) -> None:
        op = self.op
        queries = Heads(batch[buffers.queries], op.plain_dim + op.cache.rope_dim, F32)
        absorbed = Heads(batch[buffers.absorbed], op.cache.width)
        cache = {
            "rows": batch.rows,
            "page_table": batch.page_table,
            "pages": self._pages.codes,
            "page_scales": self._pages.scales,
        }
        self._multiply(batch, "attention: absorb", op.absorb, queries, absorbed)
        inputs = {"queries": queries.address, "compressed": batch[buffers.compressed]}
        batch.launcher.launch(
            "attention: rotate and append",
            self._prepare,
            (batch.tokens, ceil_div(op.heads + 2, PREPARE_WARPS), 1),
            {**inputs, **self._tables, "absorbed": absorbed.address, **cache},
        )
        self._attend(batch, buffers, cache)
        output = Heads(batch[buffers.output], op.expand.outputs)
        self._multiply(batch, "attention: expand", op.expand, absorbed, output)

    def _multiply(
        self, batch: DeviceBatch, label: str, each: HeadMatrices, x: Heads, out: Heads
    ) -> None:
        matrix, token_tiles = self._matrices[each], 1 if batch.is_step else 4
        weights = matrix.form.decoder, matrix.form.columns, each.inputs, each.transposed
        struct = template("HeadMatmul", *weights, x.dtype.name, token_tiles)
        arguments = {
            "matrix": matrix.arguments,
            "head_rows": each.head_rows,
            "first_row": each.rows.start,
            "input": x.address,
            "input_stride": x.stride,
            "output": out.address,
            "output_stride": out.stride,
            "tokens": batch.tokens,
        }
        blocks = ceil_div(batch.tokens, 8 * token_tiles * PRODUCT_WARPS)
        batch.launcher.launch(
            label,
            CudaKernel("head_matmul.cuh", struct),
            (blocks, each.outputs // GROUP, each.heads),
            arguments,
            nbytes=each.weight.nbytes * len(each.rows) // each.head_rows,
        )

    def _attend(self, batch: DeviceBatch, buffers: Buffers, cache: dict[str, int]) -> None:
        op, launch, absorbed = self.op, batch.launcher.launch, batch[buffers.absorbed]
        splits, target = self._splits(batch.tokens) * batch.is_step, batch.launcher.target
        roomy = target.is_roomy and not self._eight_bit
        queries = QUERIES if target.shared_bytes >= USUAL_BYTES else QUERIES // 2
        constants = {
            "HEADS": op.heads,
            "RANK": op.cache.rank,
            "ROPE": op.cache.rope_dim,
            "LOG2_SCALE": op.score_scale * math.log2(math.e),
            "EIGHT_BIT": self._eight_bit,
            "PAGE": PAGE_TOKENS,
            "ROW_FIELDS": ROW.size // 4,
            "QUERIES": queries,
            "KEYS": PAGE_TOKENS if roomy else queries,
            "SPLITS": splits,
            "OVERLAPPED": bool(splits) and target.overlaps_kernels,
        }
        pages = "*i8" if self._eight_bit else "*fp16"
        types = "*fp16", "*i32", "*i32", pages, "*fp32", "*fp32", "*fp32", "i32"
        stages = 5 if roomy else 3
        flash = TritonKernel(
            "latent.flash", "latent_attention", types, tuple(constants.items()), 8, stages
        )
        parts = {
            "partial": batch[buffers.partial or buffers.absorbed],
            "log_masses": batch[buffers.log_masses or buffers.absorbed],
        }
        arguments = {"queries": absorbed, **cache, **parts, "tokens": batch.tokens}
        if not splits:
            grid = ceil_div(batch.tokens * op.heads, queries), 1, 1
            return launch("attention", flash, grid, arguments)
        launch("attention", flash, (ceil_div(op.heads, queries), batch.tokens, splits), arguments)
        results = {"output": absorbed, "output_stride": op.cache.width}
        launch(
            "attention: merge",
            CudaKernel(
                "attention.cuh", template("MergeAttention", op.heads, op.cache.rank, splits, 0)
            ),
            (batch.tokens * op.heads, op.cache.rank // 32, 1),
            {**parts, "splits": splits, "projected": 0, **results},
        )

    def _splits(self, rows: int) -> int:
        """Into how many parts a step cuts each token's keys, to give a large GPU enough blocks."""
        programs = power_of_two_above(rows * ceil_div(self.op.heads, QUERIES))
        most = power_of_two_above(ceil_div(self.context.capacity.context, PAGE_TOKENS))
        return min(max(4, min(64, 256 // programs)), most)
