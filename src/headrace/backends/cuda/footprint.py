"""The GPU memory a placement takes. The planner calls this, with or without a GPU."""

from headrace.backends.blocks import Attention, GatedDeltaNet
from headrace.backends.cuda import prefill as prompt
from headrace.backends.cuda import steps
from headrace.backends.cuda.offload import expert_slots as slot_cache
from headrace.backends.cuda.offload import slot_layout
from headrace.backends.cuda.ops.attention import launch as attention
from headrace.backends.cuda.ops.gated_delta import launch as delta_rule
from headrace.backends.cuda.ops.sampling import launch as sampling
from headrace.backends.cuda.weights import weight_bytes
from headrace.backends.placement import Footprint, Placement

# Measured on an H100, as 270 MiB and the kernels' spills, for which the driver reserves room in
# every thread that the GPU can hold. Attention over an 8-bit cache spills the most.
CONTEXT_BYTES = {"f16": 312 << 20, "q8": 352 << 20}
GRAPH_BYTES_PER_BLOCK = 64 << 10
CALIBRATION_GRAPHS = 2
# The driver's libraries and the buffers for loading weights and for steps.
HOST_BYTES = 400 << 20


def footprint(placement: Placement) -> Footprint:
    blocks, capacity, moes = placement.blocks, placement.capacity, placement.moes
    attentions = [block for block in blocks if isinstance(block, Attention)]
    delta_rules = [block for block in blocks if isinstance(block, GatedDeltaNet)]
    tables = sum(map(attention.table_bytes, attentions))
    tables += sum(map(delta_rule.table_bytes, delta_rules))
    workspace = steps.device_bytes(placement) + slot_cache.table_bytes(moes)
    workspace += sampling.device_bytes(placement.vocabulary_size, capacity.step_rows)
    for_prompts = prompt.borrowed_bytes(placement, capacity.window, capacity.chunk)
    borrowed = for_prompts if moes else 0
    graphs = len(steps.buckets(capacity.step_rows)) + CALIBRATION_GRAPHS
    return Footprint(
        dense=weight_bytes(blocks) + tables,
        kv=sum(attention.kv_bytes(block, capacity) for block in attentions),
        state=sum(delta_rule.state_bytes(block, capacity) for block in delta_rules),
        workspace=workspace + for_prompts - borrowed,
        runtime=CONTEXT_BYTES[capacity.kv_type] + graphs * len(blocks) * GRAPH_BYTES_PER_BLOCK,
        # With fewer slots a step would run in waves, and its graph would outgrow its allowance.
        least_slot_bytes=slot_layout.least_bytes(moes, capacity.step_rows) + borrowed,
        full_slot_bytes=sum(slot_layout.expert_sizes(moes)) + borrowed,
        host=HOST_BYTES + 4 * capacity.step_rows * placement.hidden_size,
    )
