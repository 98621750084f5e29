"""Estimating what `bench` would measure under a plan: one sequence, after `PROMPT` tokens.

The constants were fitted to Granite 3.1 1B-A400M and to the synthetic models.
"""

from collections.abc import Callable, Iterable
from math import exp, prod
from typing import NamedTuple

from headrace.backends.caches import exported_bytes
from headrace.backends.cuda.offload.calibration import GREATEST_SHARE
from headrace.backends.placement import PAGE_TOKENS, Placement
from headrace.checkpoint.tensor import Tensor
from headrace.layers.ops import MoE
from headrace.layers.trace import Trace
from headrace.planner.plan import Plan, PlannedStage
from headrace.planner.rates import Rates

PROMPT = 1024
# The share of uses that miss falls from the first at this rate, as the share that is held grows.
# The published hit rates of Qwen3.6 lie on the same curve.
SMALL_CACHE_MISSES, MISS_DECAY = 0.65, 4.2
TINY_CACHE_HITS = 0.6  # for each token's experts that it holds, where that is about one
# The share of the time that goes to matrices at the probes' speed.
CPU_DECODE_EFFICIENCY, CPU_PREFILL_EFFICIENCY = 0.95, 0.75
CPU_STEP_SECONDS_PER_OP, CPU_SECONDS_PER_MATRIX = 10e-6, 2.5e-6
GPU_STEP_SECONDS_PER_OP, GPU_CHUNK_SECONDS_PER_LAYER = 2.5e-6, 300e-6
LOOKUP_SECONDS = 8e-6  # in each layer, where the GPU lacks some experts
MAILBOX_SECONDS = 25e-6  # in each layer, where the host must say where RAM has an expert
UNHIDDEN_MISSES = 0.75  # prefetching hides the rest behind computing
CPU_SHARE_SLOWDOWN = 3  # of a miss that the CPU computes, against a hit in its own layers

Estimator = Callable[[Plan], dict[str, float] | None]  # a `Speed`'s fields, if it can be told


class Speed(NamedTuple):
    prefill_tok_s: float
    decode_tok_s: float


class _Work:
    """What one token does in a placement's layers. Each matrix has its uses a token."""

    def __init__(self, placement: Placement) -> None:
        stage, capacity = placement.stage, placement.capacity
        self.layers = len(stage.layers)
        self.ops = sum(len(layer.values) for layer in stage.layers)
        self.moes = [moe for layer in stage.layers for moe in layer.moes]
        self.experts = [(each, moe.top_k) for moe in self.moes for each in moe.experts.matrices(0)]
        self.in_prompts = [*_dense(stage.layers), *self.experts]
        self.in_steps = [*self.in_prompts, *_dense(filter(None, [stage.head]))]
        self.dense_bytes = _nbytes(_dense(stage.layers))
        self.token_bytes = _nbytes(self.experts)
        self.expert_bytes = sum(map(_all_bytes, self.moes))
        self.cache_bytes = sum(
            exported_bytes(cache, capacity) * (PROMPT // PAGE_TOKENS if cache.paged else 1)
            for cache in stage.caches
        )

    def missed_by_a_token(self, slot_bytes: int) -> float:
        if slot_bytes >= self.expert_bytes:
            return 0
        held, tokens = slot_bytes / self.expert_bytes, slot_bytes / self.token_bytes
        share = max(SMALL_CACHE_MISSES * exp(-MISS_DECAY * held), 1 - TINY_CACHE_HITS * tokens)
        return self.token_bytes * min(share, 1 - held)

    def missed_by_a_pass(self, slot_bytes: int) -> int:
        """A long prompt uses every expert."""
        return max(0, self.expert_bytes - slot_bytes)


def estimate(plan: Plan, rates: Rates) -> Speed:
    tokens = min(PROMPT, plan.capacity.context)
    passes = -(-tokens // plan.capacity.pass_tokens)
    host = _Work(plan.host)
    step = _cpu_step(host, plan.host.slot_bytes, rates)
    if plan.layer_buffers:
        running = _gpu_products(host, plan, tokens, rates)
        linked = passes * host.dense_bytes / rates.gpu.link
        # The prompt's last token takes a step on the CPU.
        prompt = step + (max(running, linked) if plan.layer_buffers > 1 else running + linked)
    else:
        missed = passes * host.missed_by_a_pass(plan.host.slot_bytes)
        prompt = _overlapped(tokens * _cpu_products(host, rates), _from_disk(missed, rates))
    for stage in plan.gpus:
        gpu, slot_bytes = _Work(stage.placement), stage.expert_bytes(PROMPT)
        step += _gpu_step(gpu, stage, plan, rates)
        linked = passes * gpu.missed_by_a_pass(slot_bytes) / rates.gpu.link
        computing = _gpu_products(gpu, plan, tokens, rates)
        reading = _from_disk(
            passes * gpu.missed_by_a_pass(slot_bytes + stage.host_slot_bytes), rates
        )
        prompt += _overlapped(max(computing, linked), reading)
    return Speed(_rounded(tokens / prompt), _rounded(1 / step))


def _cpu_step(work: _Work, slot_bytes: int, rates: Rates) -> float:
    if not work.layers:
        return 0
    seconds = _cpu_reading(work.in_steps, rates) + work.cache_bytes / rates.memory
    seconds += work.ops * CPU_STEP_SECONDS_PER_OP
    seconds += sum(uses for _, uses in work.in_steps) * CPU_SECONDS_PER_MATRIX
    experts = _cpu_reading(work.experts, rates)
    reading = _from_disk(work.missed_by_a_token(slot_bytes), rates)
    return seconds - experts + _overlapped(experts, reading)


def _cpu_reading(matrices: Iterable[tuple[Tensor, int]], rates: Rates) -> float:
    seconds = sum(uses * each.nbytes / rates.decode(each.quant_type) for each, uses in matrices)
    return seconds / CPU_DECODE_EFFICIENCY


def _cpu_products(work: _Work, rates: Rates) -> float:
    each_takes = (n * prod(m.shape) / rates.prefill(m.quant_type) for m, n in work.in_prompts)
    return sum(each_takes) / CPU_PREFILL_EFFICIENCY


def _gpu_step(work: _Work, stage: PlannedStage, plan: Plan, rates: Rates) -> float:
    seconds = (_nbytes(work.in_steps) + work.cache_bytes) / rates.gpu.memory
    seconds += work.ops * GPU_STEP_SECONDS_PER_OP
    if not (missed := work.missed_by_a_token(stage.expert_bytes(PROMPT))):
        return seconds
    layers = len(work.moes)
    seconds += layers * LOOKUP_SECONDS
    if stage.host_slot_bytes < work.expert_bytes:
        seconds += layers * MAILBOX_SECONDS
    from_disk = work.missed_by_a_token(stage.expert_bytes(PROMPT) + stage.host_slot_bytes)
    fetching = missed / rates.gpu.link * UNHIDDEN_MISSES
    if plan.cpu_share is None:
        computing = _cpu_reading(work.experts, rates) * missed / work.token_bytes
        shared = GREATEST_SHARE * CPU_SHARE_SLOWDOWN * computing + (1 - GREATEST_SHARE) * fetching
        fetching = min(fetching, shared)
    return seconds + fetching + _from_disk(from_disk, rates)


def _gpu_products(work: _Work, plan: Plan, tokens: int, rates: Rates) -> float:
    multiply_adds = tokens * sum(uses * prod(each.shape) for each, uses in work.in_prompts)
    reading = (work.dense_bytes + work.expert_bytes) / rates.gpu.memory
    each_chunk = reading + work.layers * GPU_CHUNK_SECONDS_PER_LAYER
    return multiply_adds / rates.gpu.multiply_adds + -(-tokens // plan.capacity.chunk) * each_chunk


def _overlapped(computing: float, reading: float) -> float:
    """Reads start only a layer ahead, so about half of the shorter still shows."""
    return max(computing, reading) + min(computing, reading) / 2


def _from_disk(nbytes: float, rates: Rates) -> float:
    return nbytes and nbytes / rates.disk


def _dense(traces: Iterable[Trace]) -> list[tuple[Tensor, int]]:
    ops = (value.op for trace in traces for value in trace.values)
    return [(linear.weight, 1) for op in ops for linear in op.linears]


def _nbytes(matrices: Iterable[tuple[Tensor, int]]) -> int:
    return sum(uses * each.nbytes for each, uses in matrices)


def _all_bytes(moe: MoE) -> int:
    return len(moe.experts) * moe.experts.expert_bytes


def _rounded(speed: float) -> float:
    return float(f"{speed:.2g}")
