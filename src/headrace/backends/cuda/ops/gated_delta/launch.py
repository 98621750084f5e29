"""One gated delta net block on the device: its states, and the kernels that advance them."""

import numpy as np

from headrace.backends.blocks import GatedDeltaNet
from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.runtime.arena import Arena, aligned
from headrace.backends.cuda.runtime.kernel import CudaKernel, TritonKernel, ceil_div, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.scratch import DELTA_CHUNK
from headrace.backends.cuda.weights import Weights
from headrace.backends.placement import Capacity
from headrace.backends.protocol import Span
from headrace.checkpoint.values import read_floats
from headrace.errors import ModelError

# These match the kernels in gated_delta.cuh.
INPUT_RUN, INPUT_WARPS, OUTPUT_WARPS = 16, 4, 8
SCAN_SLICE = 32


def head_state_floats(block: GatedDeltaNet) -> int:
    own_channels = 2 * block.key_dim + block.value_dim
    return block.value_dim * block.key_dim + (block.taps - 1) * own_channels


def state_bytes(block: GatedDeltaNet, capacity: Capacity) -> int:
    return aligned(4 * capacity.state_slots * block.value_heads * head_state_floats(block))


def table_bytes(block: GatedDeltaNet) -> int:
    return aligned(4 * block.channels * block.taps) + 2 * aligned(4 * block.value_heads)


class DeviceGatedDelta:
    def __init__(
        self,
        launcher: Launcher,
        arena: Arena,
        weights: Weights,
        block: GatedDeltaNet,
        capacity: Capacity,
    ) -> None:
        if not {block.key_dim, block.value_dim} <= {32, 64, 128} or not 1 < block.taps <= INPUT_RUN:
            raise ModelError(
                f"the GPU has no kernel for delta-rule heads of {block.key_dim} by "
                f"{block.value_dim} dimensions with {block.taps} taps; use --device cpu"
            )
        self._launcher = launcher
        self._block = block
        self._slot_bytes = 4 * block.value_heads * head_state_floats(block)
        self._states = arena.take(state_bytes(block, capacity))
        decay = read_floats(block.decay)
        self._tables = (
            arena.put(read_floats(block.convolution)),
            arena.put(-np.exp(decay) if block.decay_is_log else decay),
            arena.put(read_floats(block.time_bias)),
            weights.norms[block.output_norm],
            float(block.output_norm.epsilon),
        )
        sizes = block.key_heads, block.value_heads, block.key_dim, block.value_dim
        shape = template("DeltaShape", *sizes, block.taps, block.tiled)
        self._step, self._inputs, self._outputs = (
            CudaKernel("gated_delta.cuh", template(name, shape))
            for name in ("DeltaStep", "DeltaInputs", "DeltaOutputs")
        )
        constants = (
            *zip(("KEY_HEADS", "HEADS", "KEY_DIM", "VALUE_DIM"), sizes, strict=True),
            ("TILED", block.tiled),
            ("LOG2_CHUNK", DELTA_CHUNK.bit_length() - 1),
        )
        # With four warps Triton takes Hopper's own matrix instructions, and 3.6 then builds a
        # kernel that faults for heads of 32 dimensions.
        warps = 4 if block.key_dim == block.value_dim == 128 else 2
        types = "*fp16", "*fp32", "*fp16", "*fp16", "*fp32", "i32"
        self._solve = TritonKernel(
            "gated_delta.chunked", "solve_chunks", types, constants, warps, 1
        )
        constants += ("HEAD_STATE", head_state_floats(block)), ("SLICE", SCAN_SLICE)
        scan_types = "*fp16", "*fp16", "*fp16", "*fp32", "*fp32", "*fp32", "i32", "i32"
        self._scan = TritonKernel(
            "gated_delta.chunked", "scan_chunks", scan_types, constants, warps, 3
        )

    def advance(self, batch: DeviceBatch) -> int:
        buffers = batch.buffers(self._block)
        shared = buffers["projected"], batch.rows, *self._tables, self._states, buffers["mixed"]
        if batch.piece:
            self._advance_by_chunks(batch.piece, buffers, shared)
        else:
            grid = self._block.value_heads, batch.tokens, 1
            traffic = 2 * batch.tokens * self._slot_bytes
            self._launcher.launch("delta rule", self._step, grid, shared, nbytes=traffic)
        return buffers["mixed"]

    def copy_state(self, source: int, target: int) -> None:
        self._launcher.device.copy(self._state(target), self._state(source), self._slot_bytes)

    def _state(self, slot: int) -> int:
        return self._states + slot * self._slot_bytes

    def _advance_by_chunks(
        self, piece: Span, buffers: dict[str, int], shared: tuple[float, ...]
    ) -> None:
        block, tokens, launch = self._block, piece.length, self._launcher.launch
        convolved, gates, results = buffers["convolved"], buffers["gates"], buffers["results"]
        solved = buffers["solved_keys"], buffers["solved_values"], buffers["running_decays"]
        units = ceil_div(2 * block.key_heads + block.value_heads, INPUT_WARPS)
        grid = ceil_div(tokens, INPUT_RUN), units, 1
        launch("delta rule: convolve", self._inputs, grid, (*shared, tokens, convolved, gates))
        grid = ceil_div(tokens, DELTA_CHUNK), block.value_heads, 1
        launch("delta rule: solve", self._solve, grid, (convolved, gates, *solved, tokens))
        grid = block.value_dim // SCAN_SLICE, block.value_heads, 1
        scanned = convolved, *solved, self._state(piece.state), results, tokens, piece.start > 0
        launch("delta rule: scan", self._scan, grid, scanned)
        grid = tokens, ceil_div(block.value_heads, OUTPUT_WARPS), 1
        launch("delta rule: gated norm", self._outputs, grid, (*shared, tokens, results))
