"""One class for each operation."""

from typing import Any

from headrace.backends.cpu.lowering import CpuOp
from headrace.backends.cpu.ops import elementwise, sparse, streams
from headrace.backends.cpu.ops.attention import CpuAttention
from headrace.backends.cpu.ops.convolution import CpuConvolution
from headrace.backends.cpu.ops.gated_delta import CpuGatedDelta
from headrace.backends.cpu.ops.latent import CpuLatentAttention
from headrace.backends.cpu.ops.linear import CpuLinear, CpuMLP
from headrace.backends.cpu.ops.moe import CpuMoE
from headrace.backends.cpu.ops.rowwise import CpuAdd, CpuConcat, CpuEmbedding, CpuRMSNorm
from headrace.layers import ops
from headrace.layers.latent import LatentAttention
from headrace.layers.ngrams import Convolution, NgramEmbedding
from headrace.layers.values import Add, Op

OPS: dict[type[Op], type[CpuOp[Any]]] = {
    **elementwise.OPS,
    **sparse.OPS,
    **streams.OPS,
    Add: CpuAdd,
    Convolution: CpuConvolution,
    NgramEmbedding: CpuEmbedding,
    ops.Attention: CpuAttention,
    ops.Concat: CpuConcat,
    ops.Embedding: CpuEmbedding,
    ops.GatedDeltaNet: CpuGatedDelta,
    LatentAttention: CpuLatentAttention,
    ops.Linear: CpuLinear,
    ops.MergedLinear: CpuLinear,
    ops.MLP: CpuMLP,
    ops.MoE: CpuMoE,
    ops.RMSNorm: CpuRMSNorm,
}
