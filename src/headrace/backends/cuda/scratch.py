"""The intermediate buffers of each block. Blocks run in turn, so they share one workspace."""

from headrace.backends.blocks import MLP, Attention, Block, GatedDeltaNet, LMHead, MoE
from headrace.backends.cuda.ops.gemm.tiling import PROMPT_ITEM_TOKENS, STEP_ITEM_TOKENS
from headrace.backends.cuda.runtime.kernel import power_of_two_above, round_up

ALIGNMENT = 256
DELTA_CHUNK = 64
WORK_ITEM_BYTES = 16


def attention_splits(block: Attention, rows: int) -> int:
    """Into how many parts a step cuts each token's keys, to give a large GPU enough blocks."""
    return max(8, min(64, 256 // power_of_two_above(rows * block.kv_heads)))


def projected_width(block: Attention | GatedDeltaNet) -> int:
    return sum(matrix.shape[0] for matrix in block.inputs.matrices)


def work_items(block: MoE, rows: int, is_step: bool) -> int:
    """The most there can be: each expert in use may have one that is not full."""
    assignments = rows * block.top_k
    in_use = min(assignments, len(block.experts))
    item_tokens = STEP_ITEM_TOKENS if is_step else PROMPT_ITEM_TOKENS
    return in_use + (assignments - in_use) // item_tokens if rows > item_tokens else in_use


def buffer_sizes(block: Block, hidden_size: int, rows: int, is_step: bool) -> dict[str, int]:
    """`normalised` always comes first, so that writing it spares the last block's results."""
    per_row = {"normalised": 2 * hidden_size}
    whole: dict[str, int] = {}
    match block:
        case Attention():
            width = block.heads * block.head_dim
            parts = block.heads * attention_splits(block, rows) * is_step
            per_row |= {
                "projected": 4 * projected_width(block),
                "queries": 2 * width,
                "mixed": 2 * width,
                "partial": 4 * parts * block.head_dim,
                "log_masses": 4 * parts,
            }
        case GatedDeltaNet():
            width = block.value_heads * block.value_dim
            per_row |= {"projected": 4 * projected_width(block), "mixed": 2 * width}
            if not is_step:
                padded = round_up(rows, DELTA_CHUNK) * block.value_heads
                per_row |= {
                    "convolved": 2 * block.channels,
                    "gates": 8 * block.value_heads,
                    "results": 4 * width,
                }
                whole = {
                    "solved_keys": 2 * padded * block.key_dim,
                    "solved_values": 2 * padded * block.value_dim,
                    "running_decays": 4 * padded,
                }
        case MLP():
            per_row["activated"] = 2 * block.unit.gate.shape[0]
        case MoE():
            per_row |= {
                "logits": 4 * (len(block.experts) + 1),
                "experts": 4 * block.top_k,
                "weights": 4 * block.top_k,
                "assignments": 4 * block.top_k,
                "activated": 2 * block.top_k * block.experts.gate[0].shape[0],
                "results": 4 * block.top_k * hidden_size,
                "shared_activated": 2 * block.shared.gate.shape[0] if block.shared else 0,
                "shared_results": 4 * hidden_size if block.shared else 0,
            }
            if is_step:
                per_row |= {"next_normalised": 2 * hidden_size, "next_logits": per_row["logits"]}
            whole = {"items": WORK_ITEM_BYTES * work_items(block, rows, is_step)}
        case LMHead() if is_step:
            per_row["logits"] = 4 * block.matrix.shape[0]
    sizes = {name: rows * nbytes for name, nbytes in per_row.items()} | whole
    return {name: round_up(nbytes, ALIGNMENT) for name, nbytes in sizes.items()}


def workspace_bytes(blocks: tuple[Block, ...], hidden_size: int, rows: int, is_step: bool) -> int:
    return max(sum(buffer_sizes(block, hidden_size, rows, is_step).values()) for block in blocks)


def buffer_addresses(
    block: Block, hidden_size: int, rows: int, is_step: bool, workspace: int
) -> dict[str, int]:
    addresses = {}
    for name, nbytes in buffer_sizes(block, hidden_size, rows, is_step).items():
        addresses[name] = workspace
        workspace += nbytes
    return addresses
