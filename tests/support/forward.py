"""Running a model on one host backend without the engine, and judging its logits."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from headrace.backends.placement import PAGE_TOKENS, Capacity, Placement
from headrace.backends.protocol import Span
from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.sampling import GREEDY
from headrace.checkpoint.expert_set import ExpertSet
from headrace.engine.model_runner import ModelRunner
from headrace.engine.prefill import cut
from support.random_tensors import TensorFile

# The worst twentieth of the tokens may be this much further off than the median is allowed to be.
TAIL = 4


def whole_placement(model, context, *, sequences=1, state_slots=None, kv_type="f16", mtp=False):
    capacity = Capacity(
        context=context,
        pages=sequences * -(-context // PAGE_TOKENS),
        state_slots=state_slots or sequences,
        sequences=sequences,
        step_rows=8 * sequences,
        chunk=context,
        pass_tokens=context,
        kv_type=kv_type,
        ram_state_slots=2,
    )
    return Placement(model.stages(mtp=mtp)[0], capacity)


def runner_on(backend, model):
    mtp = backend.placement.stage.mtp_step is not None
    return ModelRunner(model, backend.placement.capacity, backend, mtp=mtp)


def span_of(runner, sequence, start, length, **fields):
    """Sequences' pages are interleaved, and out of order."""
    capacity = runner.capacity
    pages = tuple(range(capacity.pages)[sequence :: capacity.sequences])[::-1]
    return replace(Span(start, length, pages, sequence), **fields)


def prefill(runner, tokens, sequence=0, start=0, between=lambda: None, snapshots=(), chunk=None):
    """The logits of `tokens`, which follow `start` others. `between` runs after each chunk."""
    texts = [] if start else [tokens]
    chunks = [
        span_of(runner, sequence, a, b - a, snapshots=[s for s in snapshots if a < s[0] <= b])
        for a, b in cut(start, start + len(tokens), chunk or runner.capacity.chunk)
    ]
    with ExitStack() as passes:
        before = None
        for backend, stage in runner.prefill_stages(len(tokens)):
            whole = span_of(runner, sequence, start, len(tokens), snapshots=snapshots)
            own = passes.enter_context(closing(backend.begin_prefill(whole, chunks[0].length)))
            for layer in stage.layers:
                for span in chunks:
                    own_tokens = tokens[span.start - start : span.end - start]
                    inputs = runner.lookups(layer, own_tokens, [span], texts)
                    if before and layer is stage.layers[0]:
                        inputs[layer.input] = before.read(span)
                    own.run(layer, span, inputs)
                    between()
            before = own
        return np.concatenate([own.logits(stage.head, span.start, span.end) for span in chunks])


def step(runner, spans, tokens, texts=()):
    """Every row's logits. The drawn tokens must be their maxima."""
    started = runner.start_step(spans, tokens, [GREEDY] * len(tokens), texts)
    drawn = started.tokens()
    logits = np.array([started.logits(row) for row in range(len(tokens))])
    assert drawn == logits.argmax(axis=1).tolist()
    return logits


def prefill_then_decode(runner, tokens, steps):
    """The logits of all tokens, of which the last `steps` go one at a time."""
    prompt = len(tokens) - steps
    logits = [prefill(runner, tokens[:prompt])]
    for at in range(prompt, len(tokens)):
        logits.append(step(runner, [span_of(runner, 0, at, 1)], [tokens[at]], [tokens]))
    return np.concatenate(logits)


def prompt_logits(backend, model, tokens, chunk=None):
    """Every token's logits, with the prompt going layer by layer in chunks."""
    return prefill(runner_on(backend, model), tokens, chunk=chunk)


def reference_logits(model, tokens, chunk=None, kv_type="f16"):
    backend = ReferenceBackend(whole_placement(model, len(tokens), kv_type=kv_type))
    return prompt_logits(backend, model, tokens, chunk)


def cpu_logits(model, tokens, chunk=None, slots="all", threads=2):
    """`slots` is "all", "half" or "least": how many of the experts stay in memory."""
    from headrace.backends.cpu.backend import CpuBackend
    from headrace.experts.layout import full_slot_bytes, least_slot_bytes
    from headrace.experts.store import ExpertStore

    placement, store = whole_placement(model, len(tokens)), None
    with ExitStack() as stack:
        if layers := {moe.layer: moe.experts for moe in placement.moes}:
            least, full = least_slot_bytes(layers, 1), full_slot_bytes(layers)
            slot_bytes = {"all": full, "half": max(least, full // 2), "least": least}[slots]
            placement = replace(placement, slot_bytes=slot_bytes)
            store = stack.enter_context(closing(ExpertStore(layers, slot_bytes)))
        backend = stack.enter_context(closing(CpuBackend(placement, store, threads)))
        return prompt_logits(backend, model, tokens, chunk)


def token_errors(logits, expected):
    return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def logit_error(logits, expected):
    """Bounds the median of the tokens' relative errors, and their 95th percentile too. The rest
    are left for near-ties in a router, which flip an expert. NaN passes no bound."""
    errors = token_errors(logits, expected)
    return float(np.max([np.median(errors), np.quantile(errors, 0.95, method="lower") / TAIL]))


def median_error(logits, expected):
    """For showing that most tokens of a broken model are wrong."""
    return float(np.median(token_errors(logits, expected)))


def rotate_experts(model):
    """Breaks the model: expert e gets the weights of expert e + 1."""
    for moe in model.stages()[0].moes:
        old = moe.experts
        rotated = ExpertSet(*([*part[1:], part[0]] for part in (old.gate, old.up, old.down)))
        object.__setattr__(moe, "experts", rotated)
    return model


def zero_mixer(model, index, directory):
    """Breaks the model: one layer's attention or delta rule adds nothing."""
    values = model.layers[index].values
    mixed = max(place for place, value in enumerate(values) if value.op.caches)
    output = next(value.op for value in values[mixed + 1 :] if value.op.linears)
    zeros = TensorFile(directory / f"zeros-{index}.bin").floats(np.zeros(output.weight.shape))
    object.__setattr__(output, "weight", zeros)
    return model
