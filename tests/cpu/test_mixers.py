"""Attention and the delta rule against the reference backend, on the same projected inputs."""

import numpy as np
import pytest
from support.cpu import cpu_backend, forward, place

from headrace.backends.protocol import Span
from headrace.backends.reference.backend import ReferenceBackend
from headrace.layers.caches import Full, Window
from headrace.layers.ops import Attention, GatedDeltaNet, RMSNorm, RoPE


def attention(tensors, heads, kv_heads, head_dim, qwen, window=0):
    norms = [RMSNorm(tensors.vector(head_dim, 0), 1e-6, 1.0) for _ in range(2 * qwen)]
    pairs = head_dim // (8 if qwen else 2)
    return Attention(
        heads,
        Window(kv_heads, head_dim, window) if window else Full(kv_heads, head_dim),
        2 * head_dim**-0.5,
        RoPE(tuple(0.5 ** np.arange(pairs)), interleaved=not qwen),
        *norms,
        gated=qwen,
    )


def delta_rule(tensors, key_dim, value_dim, tiled):
    channels = 4 * key_dim + 6 * value_dim
    return GatedDeltaNet(
        key_heads=2,
        value_heads=6,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution=tensors.matrix(channels, 4),
        decay=tensors.vector(6, -0.3 if tiled else -1, 0.05),
        decay_is_log=not tiled,
        time_bias=tensors.vector(6, 0),
        output_norm=RMSNorm(tensors.vector(value_dim), 1e-6),
        tiled=tiled,
    )


def placed(op, **sizes):
    if isinstance(op, Attention):
        return place(op, (op.heads * (1 + op.gated) + 2 * op.kv_heads) * op.head_dim, **sizes)
    return place(op, op.channels + op.width() + 2 * op.value_heads, **sizes)


def mix(backend, spans):
    shape = sum(span.length for span in spans), backend.placement.stage.step.input.width
    return forward(
        backend, np.random.default_rng(spans[0].start).standard_normal(shape, np.float32), spans
    )


def assert_agree(backends, spans, tolerance):
    result, expected = (mix(backend, spans) for backend in backends)
    np.testing.assert_allclose(result, expected, atol=tolerance, err_msg=str(spans))


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize(
    "shape", [(4, 2, 64, False), (16, 2, 64, False), (7, 1, 96, True), (3, 3, 20, False)]
)
def test_attention(variant, tensors, shape, kv_type):
    block = attention(tensors, *shape)
    placement = placed(block, rows=256, pages=12, kv_type=kv_type)
    long, short, fork = [7, 2, 9, 0, 4], [1, 11], [7, 2, 9, 0, 5]
    # A key on the edge of rounding may go either way.
    tolerance = 2e-3 if kv_type == "f16" else 2e-2
    with cpu_backend(placement) as cpu:
        backends = cpu, ReferenceBackend(placement)
        for spans in [
            [Span(0, 70, long, 0)],
            [Span(70, 183, long, 0), Span(0, 63, short, 1)],
            # With many heads the second span straddles two segments, and its first rows see one.
            [Span(63, 1, short, 1), Span(253, 6, long, 0)],
            [Span(259, 1, long, 0), Span(64, 1, short, 1)],
        ]:
            assert_agree(backends, spans, tolerance)
        for backend in backends:
            backend.stores[block.cache].copy(4, 5)
        assert_agree(backends, [Span(260, 2, fork, 0), Span(260, 1, long, 1)], tolerance)


@pytest.mark.parametrize("window", [1, 37, 64, 330])
def test_a_window_as_its_ring_turns(variant, tensors, window):
    placement = placed(attention(tensors, 32, 2, 32, False, window), rows=200)
    with cpu_backend(placement) as cpu:
        backends, at = (cpu, ReferenceBackend(placement)), 0
        for length in 200, 1, 130, 31, 200, 5, 190, 1:
            assert_agree(backends, [Span(at, length, [], 5)], 2e-3)
            at += length
        # A rejected draft, beside a sequence that starts.
        assert_agree(backends, [Span(at, 7, [], 5), Span(0, 3, [], 4)], 2e-3)
        assert_agree(backends, [Span(3, 1, [], 4), Span(at + 1, 1, [], 5)], 2e-3)


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_attention_ignores_what_an_earlier_sequence_left_in_a_page(variant, tensors, kv_type):
    block = attention(tensors, 2, 1, 32, qwen=False)
    spans = [Span(0, 5, [0], 0)]
    with cpu_backend(placed(block, kv_type=kv_type)) as cpu:
        clean = mix(cpu, spans)
        assert np.isnan(forward(cpu, np.full((64, 128), np.nan), [Span(0, 64, [0], 0)])).all()
        np.testing.assert_array_equal(mix(cpu, spans), clean)


@pytest.mark.parametrize("shape", [(128, 128, True), (32, 64, False), (24, 44, True)])
def test_delta_rule(variant, tensors, shape):
    block = delta_rule(tensors, *shape)
    placement = placed(block)
    with cpu_backend(placement) as cpu:
        backends = cpu, ReferenceBackend(placement)
        for spans in [
            [Span(0, 21, [], 3)],
            [Span(21, 1, [], 3), Span(0, 2, [], 0)],
            [Span(22, 3, [], 3, trail=[4, 3, 5]), Span(2, 1, [], 0)],
            # Each step of the trail can be resumed, and a used slot can start afresh.
            [Span(23, 2, [], 4), Span(24, 1, [], 3), Span(25, 1, [], 5), Span(0, 2, [], 0, [6, 7])],
            [Span(3, 1, [], 0), Span(1, 1, [], 6)],
        ]:
            assert_agree(backends, spans, 2e-4)
        for backend in backends:
            backend.stores[block.cache].copy(4, 1)
        assert_agree(backends, [Span(25, 2, [], 1)], 2e-4)


def test_spans_that_point_outside_the_memory_are_refused(tensors):
    with cpu_backend(placed(attention(tensors, 2, 1, 32, qwen=False))) as cpu:
        for span in Span(0, 1, [8], 0), Span(64, 1, [0], 0), Span(0, 1, [-1], 0):
            with pytest.raises(ValueError, match="pages"):
                mix(cpu, [span])
    with cpu_backend(placed(delta_rule(tensors, 32, 32, tiled=True))) as cpu:
        for span in Span(0, 1, [], 8), Span(0, 2, [], 0, [1]), Span(0, 1, [], 0, [9]):
            with pytest.raises(ValueError, match="state slots"):
                mix(cpu, [span])
