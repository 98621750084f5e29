"""native/kernels/module.cpp. Objects that are given addresses or memory do not own them."""

from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes, Floats, Ints

ASSISTANT_ROWS: int
COLUMN_TILE: int
MOST_HEAD_DIM: int
MOST_INDEX_HEADS: int
MOST_SEGMENTS: int
MOST_TAPS: int
ROUNDED_STRIP_BYTES: int
SEGMENTED_ROWS: int
STRIP_WEIGHTS: int
UNIT_ROWS: int

def variants() -> list[str]: ...

class Codebook:
    def __init__(self, grid: NDArray[np.int8], /) -> None: ...

class Matrix:
    def __init__(
        self,
        quant_type: int,
        outputs: int,
        columns: int,
        row_bytes: int,
        data: int,
        codebook: Codebook | None,
        scales: int,
        scale_type: int,
        tile_rows: int,
        tile_columns: int,
        zeros: int,
        zeros_less_one: bool,
        factor: float,
        bias: int,
    ) -> None: ...

class RMSNorm:
    def __init__(self, weights: Floats, epsilon: float, /) -> None: ...

class Activation(Enum):
    SILU = 0
    GELU_TANH = 1
    SWIGLU_OAI = 2

class Unit:
    def __init__(
        self, gate: Matrix, up: Matrix, down: Matrix, activation: Activation, alternating: bool, /
    ) -> None: ...

class Experts:
    def __init__(self, shape: Unit, factors: Floats, biases: Floats, /) -> None: ...

class Router:
    def __init__(
        self,
        gate: Matrix,
        top_k: int,
        renormalise: bool,
        sigmoid: bool,
        choice_bias: Sequence[float],
        groups: int,
        chosen_groups: int,
        scales: Sequence[float],
    ) -> None: ...

class MoE:
    def __init__(
        self,
        router: Router,
        experts: Experts,
        shared: Unit | None,
        shared_gate: Matrix | None,
    ) -> None: ...

class Table:
    """Rows as the kernels read and write them. It keeps its array alive."""

    def __init__(self, array: Floats) -> None: ...

class Runner:
    def __init__(
        self,
        variant: str,
        threads: int,
        inputs: Bytes,
        unit_inputs: Bytes,
        gate_up: Bytes,
        router: Bytes,
        expert_outputs: Bytes,
        partials: Bytes,
        remainders: Bytes,
    ) -> None: ...
    def project(
        self,
        inputs: Table,
        norm: RMSNorm | None,
        matrices: Sequence[Matrix],
        out: Table,
        scale: float,
        accumulate: bool,
    ) -> None: ...
    def mlp(
        self,
        inputs: Table,
        norm: RMSNorm | None,
        unit: Unit,
        out: Table,
        scale: float,
        accumulate: bool,
    ) -> None: ...
    def normalise(self, inputs: Table, norm: RMSNorm, out: Table, /) -> None: ...
    def add(self, inputs: Table, scale: float, out: Table, /) -> None: ...
    def read_rows(
        self, matrix: Matrix, file: int, offset: int, ids: Ints, out: Table, /
    ) -> int: ...
    def draw(
        self,
        logits: Floats,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        uniform: float,
        /,
    ) -> int: ...

class Spans:
    def add(
        self,
        start: int,
        length: int,
        pages: Sequence[int],
        state: int,
        trail: Sequence[int],
        rotary: Sequence[int],
        /,
    ) -> None: ...

class RoPE:
    def __init__(
        self, frequencies: Sequence[float], interleaved: bool, gain: float, axes: Sequence[int], /
    ) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        score_scale: float,
        rope: RoPE,
        query_norm: RMSNorm | None,
        key_norm: RMSNorm | None,
        gated: bool,
        window: int,
        ring_pages: int,
        normalises_values: bool,
        sinks: Sequence[float],
        appends: bool,
        eight_bit: bool,
        pages: Bytes,
    ) -> None: ...
    def run(self, runner: Runner, spans: Spans, projected: Table, out: Table, /) -> None: ...
    def run_sparse(
        self,
        runner: Runner,
        spans: Spans,
        projected: Table,
        chosen: Table,
        block: int,
        out: Table,
        /,
    ) -> None: ...

class Indexer:
    def __init__(
        self,
        heads: int,
        block: int,
        top_blocks: int,
        rope: RoPE,
        query_norm: RMSNorm,
        key_norm: RMSNorm,
        pages: Bytes,
    ) -> None: ...
    def run(self, runner: Runner, spans: Spans, projected: Table, chosen: Table, /) -> None: ...

class HeadMatrices:
    def __init__(
        self, stored: Matrix, heads: int, first_row: int, rows: int, transposed: bool, /
    ) -> None: ...

class LatentAttention:
    def __init__(
        self,
        absorb: HeadMatrices,
        expand: HeadMatrices,
        norm: RMSNorm,
        rope: RoPE,
        score_scale: float,
        eight_bit: bool,
        pages: Bytes,
    ) -> None: ...
    def run(
        self,
        runner: Runner,
        spans: Spans,
        queries: Table,
        compressed: Table,
        absorbed: Table,
        out: Table,
        /,
    ) -> None: ...

class GatedDeltaNet:
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        convolution: Floats,
        rates: Floats,
        time_bias: Floats,
        output_norm: RMSNorm,
        tiled: bool,
        sigmoid_gate: bool,
        states: Bytes,
        slots: int,
    ) -> None: ...
    def run(self, runner: Runner, spans: Spans, projected: Table, out: Table, /) -> None: ...

class Dispatch:
    def __init__(self, runner: Runner, /) -> None: ...
    def route(
        self,
        moe: MoE,
        inputs: Table,
        norm: RMSNorm | None,
        router_inputs: Table,
        router_norm: RMSNorm | None,
        row_heat: Floats,
    ) -> tuple[Ints, Floats]: ...
    def guess(self, moe: MoE, inputs: Table, norm: RMSNorm | None) -> Ints: ...
    def apply_shared(self) -> None: ...
    def apply(self, indices: Ints, addresses: NDArray[np.uint64], /) -> None: ...
    def add_to(self, hidden: Table, scale: float, /) -> None: ...

class Assistant:
    def __init__(self, runner: Runner, layers: Mapping[int, Experts], hidden: int, /) -> None: ...
    def capsule(self) -> object: ...
