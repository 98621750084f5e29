"""Running a model on one host backend without the engine, and judging its logits."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from headrace.backends.placement import PAGE_TOKENS, Capacity, Placement
from headrace.backends.protocol import Span
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint.expert_set import ExpertSet
from support.random_tensors import TensorFile


def whole_placement(model, context, *, sequences=1, state_slots=None, kv_type="f16"):
    capacity = Capacity(
        context=context,
        pages=sequences * -(-context // PAGE_TOKENS),
        state_slots=state_slots or sequences,
        sequences=sequences,
        step_rows=8 * sequences,
        chunk=context,
        window=context,
        kv_type=kv_type,
    )
    blocks = [block for layer in model.layers for block in layer.blocks]
    return Placement(model.hidden_size, (*blocks, model.head), capacity)


def prompt_logits(backend, model, tokens, chunk=None, host=None):
    """Every token's logits, with the prompt going layer by layer in pieces of `chunk`.

    `host` embeds the tokens for a backend that cannot.
    """
    chunk = chunk or len(tokens)
    pages = range(-(-len(tokens) // PAGE_TOKENS))
    hidden = (host or backend).embed(model.embedding, tokens)
    backend.begin_prompt(Span(0, len(tokens), pages, 0), chunk)
    try:
        pieces = {start: hidden[start : start + chunk] for start in range(0, len(tokens), chunk)}
        batches = [
            (backend.batch([Span(start, len(rows), pages, 0)], rows), range(len(rows)))
            for start, rows in pieces.items()
        ]
        for layer in model.layers:
            for batch, _ in batches:
                layer.forward(backend, batch)
                backend.end_piece(batch)
        logits = [np.array(backend.logits(batch, model.head, rows)) for batch, rows in batches]
    finally:
        backend.end_prompt()
    return np.concatenate(logits)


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
        if layers := {block.layer: block.experts for block in placement.moes}:
            least, full = least_slot_bytes(layers, 1), full_slot_bytes(layers)
            slot_bytes = {"all": full, "half": max(least, full // 2), "least": least}[slots]
            placement = replace(placement, slot_bytes=slot_bytes)
            store = stack.enter_context(closing(ExpertStore(layers, slot_bytes)))
        backend = stack.enter_context(closing(CpuBackend(placement, store, threads)))
        return prompt_logits(backend, model, tokens, chunk)


def median_error(logits, expected):
    """The median over tokens of each one's relative error. A flipped expert spoils only a few."""
    errors = np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.median(errors))


def with_experts_rotated(model):
    """A broken model whose expert e has the weights of expert e + 1."""

    def rotated(layer):
        old = layer.feed_forward.experts
        experts = ExpertSet(*([*part[1:], part[0]] for part in (old.gate, old.up, old.down)))
        return replace(layer, feed_forward=replace(layer.feed_forward, experts=experts))

    return replace(model, layers=tuple(map(rotated, model.layers)))


def with_mixer_zeroed(model, index, directory):
    """A broken model in which one layer's attention or delta rule adds nothing."""
    layers, mixer = list(model.layers), model.layers[index].mixer
    zeros = TensorFile(directory / f"zeros-{index}.bin").floats(np.zeros(mixer.output.shape))
    layers[index] = replace(layers[index], mixer=replace(mixer, output=zeros))
    return replace(model, layers=tuple(layers))
