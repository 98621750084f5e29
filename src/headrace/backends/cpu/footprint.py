"""The memory a placement takes on the CPU. The backend allocates from these same figures."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from headrace.backends.blocks import (
    MLP,
    Attention,
    Block,
    GatedDeltaNet,
    LMHead,
    MoE,
    matrices_of,
    norms_of,
)
from headrace.backends.placement import PAGE_TOKENS, Footprint, KvType, Placement
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.experts.layout import full_slot_bytes, least_slot_bytes

FLOAT_BYTES = 4
CACHE_LINE = 64

# These mirror native/kernels/kernels.h. The kernels refuse a buffer that is too small.
STRIP_WEIGHTS = 256
STRIP_BYTES = STRIP_WEIGHTS * FLOAT_BYTES + 448  # an input strip, as floats and rounded to 8 bits
UNIT_ROWS = 512
COLUMN_TILE = 32
MOST_SEGMENTS = 16
SEGMENTED_ROWS = 32

THREAD_BYTES = 384 << 10  # the stack that a kernel's panels and tiles live on
LIBRARY_BYTES = 4 << 20  # the module's code, task lists, and one huge page of rounding
ROUTE_BYTES = 16  # bookkeeping for one token's choice of one expert


class Workspace(NamedTuple):
    """Bytes in each of the buffers that the operations share."""

    inputs: int = 0
    unit_inputs: int = 0
    gate_up: int = 0
    router: int = 0
    expert_outputs: int = 0
    partials: int = 0
    remainders: int = 0
    projected: int = 0
    mixed: int = 0
    logits: int = 0

    @classmethod
    def covering(cls, needs: Iterable["Workspace"]) -> "Workspace":
        return cls(*map(max, zip(*needs, strict=True)))


def footprint(placement: Placement, threads: int) -> Footprint:
    """`runtime` covers this backend alone, not the interpreter or the tokenizer."""
    capacity, blocks = placement.capacity, placement.blocks
    pages = sum(page_bytes(b, capacity.kv_type) for b in blocks if isinstance(b, Attention))
    states = sum(state_bytes(block) for block in blocks if isinstance(block, GatedDeltaNet))
    experts = {moe.layer: moe.experts for moe in placement.moes}
    top_k = max((moe.top_k for moe in placement.moes), default=0)
    return Footprint(
        dense=sum(map(stored_bytes, dense_extents(blocks))) + sum(map(_vector_bytes, blocks)),
        kv=capacity.pages * pages,
        state=capacity.state_slots * states,
        workspace=sum(workspace(placement)) + _stream_bytes(placement),
        runtime=LIBRARY_BYTES + threads * THREAD_BYTES + _rows(placement) * top_k * ROUTE_BYTES,
        least_slot_bytes=least_slot_bytes(experts, top_k) if experts else 0,
        full_slot_bytes=full_slot_bytes(experts) if experts else 0,
    )


def workspace(placement: Placement) -> Workspace:
    return Workspace.covering(_needs(block, placement) for block in placement.blocks)


def unit_workspace(width: int, rows: int) -> Workspace:
    """What `rows` applications of gated units need between their two halves."""
    rows = min(rows, UNIT_ROWS)
    return Workspace(unit_inputs=input_bytes(rows, width), gate_up=rows * 2 * width * FLOAT_BYTES)


def input_bytes(rows: int, width: int) -> int:
    return rows * _round_up(width, STRIP_WEIGHTS) // STRIP_WEIGHTS * STRIP_BYTES


def dense_extents(blocks: Iterable[Block]) -> list[Extent]:
    """The file ranges that stay resident, each once however many blocks share it."""
    matrices = (matrix for block in blocks for matrix in matrices_of(block))
    return list(dict.fromkeys(extent for matrix in matrices for extent in matrix.extents))


def stored_bytes(extent: Extent) -> int:
    return _round_up(extent.nbytes, CACHE_LINE)


def page_bytes(block: Attention, kv_type: KvType) -> int:
    values = block.head_dim + _round_up(block.head_dim, COLUMN_TILE)
    token = values + 2 * FLOAT_BYTES if kv_type == "q8" else 2 * values
    return PAGE_TOKENS * block.kv_heads * token


def state_bytes(block: GatedDeltaNet) -> int:
    matrices = block.value_heads * block.key_dim * _round_up(block.value_dim, COLUMN_TILE)
    return _round_up((matrices + (block.taps - 1) * block.channels) * FLOAT_BYTES, CACHE_LINE)


def _needs(block: Block, placement: Placement) -> Workspace:
    rows, hidden = _rows(placement), placement.hidden_size
    normed = input_bytes(rows, hidden)
    match block:
        case Attention() | GatedDeltaNet():
            mixed = block.output.shape[1]
            projected = sum(matrix.shape[0] for matrix in block.inputs.matrices)
            return Workspace(
                inputs=max(normed, input_bytes(rows, mixed)),
                partials=_partial_bytes(block, rows) if isinstance(block, Attention) else 0,
                projected=rows * projected * FLOAT_BYTES,
                mixed=rows * mixed * FLOAT_BYTES,
            )
        case MLP():
            unit = unit_workspace(block.unit.gate.shape[0], rows)
            return Workspace.covering([unit, Workspace(inputs=normed)])
        case MoE():
            shared = block.shared.gate.shape[0] if block.shared else 0
            routing = Workspace(
                inputs=normed,
                router=rows * (len(block.experts) + 1) * FLOAT_BYTES,
                expert_outputs=rows * (block.top_k + bool(shared)) * hidden * FLOAT_BYTES,
                remainders=input_bytes(min(rows, UNIT_ROWS), max(hidden, shared)) if shared else 0,
            )
            experts = unit_workspace(block.experts.gate[0].shape[0], rows * block.top_k)
            return Workspace.covering([routing, experts, unit_workspace(shared, rows)])
        case LMHead():
            logits = placement.capacity.step_rows * block.matrix.shape[0] * FLOAT_BYTES
            # Drawing a token takes a mass and an id for each entry of the vocabulary.
            return Workspace(inputs=normed, router=8 * block.matrix.shape[0], logits=logits)


def _partial_bytes(block: Attention, rows: int) -> int:
    partial = (_round_up(block.head_dim, COLUMN_TILE) + 2) * FLOAT_BYTES
    return min(rows, SEGMENTED_ROWS) * block.heads * MOST_SEGMENTS * partial


def _stream_bytes(placement: Placement) -> int:
    """The residual stream of a prompt's window and of a step, and the embeddings it copies."""
    capacity = placement.capacity
    rows = capacity.window + capacity.chunk + 2 * capacity.step_rows
    return (rows if placement.blocks else capacity.chunk) * placement.hidden_size * FLOAT_BYTES


def _vector_bytes(block: Block) -> int:
    """Norm weights and other small tensors are held as floats."""
    vectors: list[Tensor] = [norm.weight for norm in norms_of(block)]
    if isinstance(block, GatedDeltaNet):
        vectors += [block.convolution, block.decay, block.time_bias]
    factors = 3 * len(block.experts) if isinstance(block, MoE) else 0
    return (sum(prod(vector.shape) for vector in vectors) + factors) * FLOAT_BYTES


def _rows(placement: Placement) -> int:
    return max(placement.capacity.chunk, placement.capacity.step_rows)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
