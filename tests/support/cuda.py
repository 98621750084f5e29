"""Running a model on the CUDA backend, with the CPU backend ahead of it."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.cuda.backend import CudaBackend
from headrace.backends.cuda.footprint import footprint
from headrace.backends.cuda.offload.slot_layout import least_bytes
from headrace.backends.placement import PAGE_TOKENS, Capacity, Placement
from headrace.backends.protocol import Span
from headrace.backends.sampling import GREEDY
from headrace.checkpoint.quant_types import QuantType
from headrace.engine.model_runner import ModelRunner
from headrace.engine.prefill import cut
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.experts.store import ExpertStore
from support.tiny_models import TinyModel, load_model


@contextmanager
def gpu_runner(
    model, device, *, slots=1.0, ram="all", host_layers=0, cpu_share=0.0, context=192, chunk=80,
    sequences=3, kv_type="f16", **options,
):  # fmt: skip
    """`slots` goes from 0, one token's experts, to 1, all resident. `ram` is "all" or "least"."""
    pages = sequences * -(-context // PAGE_TOKENS)
    step_rows = max(4, sequences)
    capacity = Capacity(
        context, pages, sequences + 4, sequences, step_rows, chunk, context, kv_type
    )

    def placed(layers, *head):
        blocks = (*(block for layer in layers for block in layer.blocks), *head)
        placement = Placement(model.hidden_size, blocks, capacity)
        return placement, {block.layer: block.experts for block in placement.moes}

    first, first_experts = placed(model.layers[:host_layers])
    rest, experts = placed(model.layers[host_layers:], model.head)
    needs = footprint(rest)
    least = needs.least_slot_bytes - least_bytes(rest.moes, step_rows) + least_bytes(rest.moes)
    rest = replace(rest, slot_bytes=least + int(slots * (needs.full_slot_bytes - least)))
    host_bytes = full_slot_bytes(experts) if ram == "all" else least_slot_bytes(experts, 2)
    with ExitStack() as opened:
        store = None
        if first_experts:
            store = ExpertStore(first_experts, full_slot_bytes(first_experts))
            opened.callback(store.close)
        host = opened.enter_context(closing(CpuBackend(first, store, 1)))
        gpu = CudaBackend(
            rest, host_bytes, threads=1, cpu_share=cpu_share, device=device, **options
        )
        opened.callback(gpu.close)
        runner = ModelRunner(model, capacity, host, gpu, host_layers=host_layers, tiers=[gpu])
        gpu.prepare(runner.last, model.head)
        yield runner


def span_of(runner, sequence, start, length, **fields):
    """Sequences' pages are interleaved, and out of order."""
    capacity = runner.capacity
    pages = tuple(range(capacity.pages)[sequence :: capacity.sequences])[::-1]
    return replace(Span(start, length, pages, sequence), **fields)


def prefill(runner, tokens, sequence=0, start=0, between=lambda: None, cuts=None):
    """The logits of `tokens`, which follow `start` others. `between` runs after each piece."""
    bounds = cut(0, len(tokens), runner.capacity.chunk, cuts or ())
    parts = {start + first: tokens[first:last] for first, last in bounds}
    pieces = [span_of(runner, sequence, at, len(part)) for at, part in parts.items()]
    longest = max(piece.length for piece in pieces)
    hidden = map(runner.embed, parts.values())
    with ExitStack() as prompts:
        for stage in runner.stages:
            backend = stage.backend
            prompts.callback(backend.end_prompt)
            backend.begin_prompt(span_of(runner, sequence, start, len(tokens)), longest)
            batches = [backend.batch([piece], next(hidden)) for piece in pieces]
            for layer in stage.layers:
                for batch in batches:
                    layer.forward(backend, batch)
                    backend.end_piece(batch)
                    between()
            hidden = map(backend.read_hidden, batches)
        rows = (range(piece.length) for piece in pieces)
        return np.concatenate(
            [backend.logits(batch, runner.model.head, next(rows)) for batch in batches]
        )


def step(runner, spans, tokens):
    """Every row's logits. The drawn tokens must be their maxima."""
    started = runner.start_step(spans, tokens, [GREEDY] * len(tokens))
    drawn = started.tokens()
    logits = np.array([started.logits(row) for row in range(len(tokens))])
    assert drawn == logits.argmax(axis=1).tolist()
    return logits


def prefill_then_decode(runner, tokens, steps):
    """The logits of all tokens, of which the last `steps` go one at a time."""
    prompt = len(tokens) - steps
    logits = [prefill(runner, tokens[:prompt])]
    for at in range(prompt, len(tokens)):
        logits.append(step(runner, [span_of(runner, 0, at, 1)], [tokens[at]]))
    return np.concatenate(logits)


def small_mixture(directory, quant_type=QuantType.Q8_0):
    """Quick enough to emulate many times over."""
    sizes = {
        "num_hidden_layers": 3,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 32,
    }
    return TinyModel(directory, "granitemoe", quant_type, **sizes)


def wide_model(directory, quant_type, experts=32):
    """One delta-rule and one attention layer with Qwen3.6-35B-A3B's head and expert sizes."""
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    return load_model(TinyModel(directory, "qwen35moe", quant_type, **sizes).gguf)
