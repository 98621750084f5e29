"""Attention and the delta rule against the reference backend, on the same projected inputs."""

import numpy as np
import pytest
from support.cpu import cpu_backend, place

from headrace.backends.blocks import Attention, GatedDeltaNet, Projection, RMSNorm, RoPE
from headrace.backends.protocol import Span
from headrace.backends.reference.backend import ReferenceBackend

HIDDEN = 32


def projection(tensors, outputs):
    return Projection(RMSNorm(tensors.vector(HIDDEN), 1e-6), (tensors.matrix(outputs, HIDDEN),))


def attention(tensors, heads, kv_heads, head_dim, qwen):
    norms = [RMSNorm(tensors.vector(head_dim, 0), 1e-6, 1.0) for _ in range(2 * qwen)]
    pairs = head_dim // (8 if qwen else 2)
    return Attention(
        projection(tensors, (heads * (1 + qwen) + 2 * kv_heads) * head_dim),
        tensors.matrix(HIDDEN, heads * head_dim),
        heads,
        kv_heads,
        head_dim,
        2 * head_dim**-0.5,
        RoPE(tuple(0.5 ** np.arange(pairs)), interleaved=not qwen),
        *norms,
        gated=qwen,
    )


def delta_rule(tensors, key_dim, value_dim, tiled):
    channels = 4 * key_dim + 6 * value_dim
    return GatedDeltaNet(
        inputs=projection(tensors, channels + 6 * value_dim + 12),
        output=tensors.matrix(HIDDEN, 6 * value_dim),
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


def mix(backend, block, spans):
    rows = sum(span.length for span in spans)
    shape = rows, block.inputs.matrices[0].shape[0]
    projected = np.random.default_rng(spans[0].start).standard_normal(shape, np.float32)
    operation = backend.attend if isinstance(block, Attention) else backend.delta_rule
    return operation(backend.batch(spans, np.zeros((rows, HIDDEN))), block, projected).copy()


def assert_agree(backends, block, spans, tolerance):
    result, expected = (mix(backend, block, spans) for backend in backends)
    np.testing.assert_allclose(result, expected, atol=tolerance, err_msg=str(spans))


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize("shape", [(4, 2, 64, False), (7, 1, 96, True), (3, 3, 20, False)])
def test_attention(variant, tensors, shape, kv_type):
    block = attention(tensors, *shape)
    placement = place(HIDDEN, block, rows=256, pages=12, kv_type=kv_type)
    long, short, fork = [7, 2, 9, 0, 4], [1, 11], [7, 2, 9, 0, 5]
    # A key on the edge of rounding may go either way.
    tolerance = 2e-3 if kv_type == "f16" else 2e-2
    with cpu_backend(placement) as cpu:
        backends = cpu, ReferenceBackend(placement)
        for spans in [
            [Span(0, 70, long, 0)],
            [Span(70, 183, long, 0), Span(0, 63, short, 1)],
            # The second span straddles two segments; the first rows see none of the later one.
            [Span(63, 1, short, 1), Span(253, 6, long, 0)],
            [Span(259, 1, long, 0), Span(64, 1, short, 1)],
        ]:
            assert_agree(backends, block, spans, tolerance)
        for backend in backends:
            backend.copy_page(4, 5)
        assert_agree(backends, block, [Span(260, 2, fork, 0), Span(260, 1, long, 1)], tolerance)


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_attention_ignores_what_an_earlier_sequence_left_in_a_page(variant, tensors, kv_type):
    block = attention(tensors, 2, 1, 32, qwen=False)
    spans = [Span(0, 5, [0], 0)]
    with cpu_backend(place(HIDDEN, block, kv_type=kv_type)) as cpu:
        clean = mix(cpu, block, spans)
        failed = cpu.batch([Span(0, 64, [0], 0)], np.zeros((64, HIDDEN)))
        assert np.isnan(cpu.attend(failed, block, np.full((64, 128), np.nan, np.float32))).all()
        np.testing.assert_array_equal(mix(cpu, block, spans), clean)


@pytest.mark.parametrize("shape", [(128, 128, True), (32, 64, False), (24, 44, True)])
def test_delta_rule(variant, tensors, shape):
    block = delta_rule(tensors, *shape)
    placement = place(HIDDEN, block)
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
            assert_agree(backends, block, spans, 2e-4)
        for backend in backends:
            backend.copy_state(block, 4, 1)
        assert_agree(backends, block, [Span(25, 2, [], 1)], 2e-4)


def test_spans_that_point_outside_the_memory_are_refused(tensors):
    blocks = attention(tensors, 2, 1, 32, qwen=False), delta_rule(tensors, 32, 32, tiled=True)
    with cpu_backend(place(HIDDEN, *blocks)) as cpu:
        for span in Span(0, 1, [8], 0), Span(64, 1, [0], 0), Span(0, 1, [-1], 0):
            with pytest.raises(ValueError, match="pages"):
                mix(cpu, blocks[0], [span])
        for span in Span(0, 1, [], 8), Span(0, 2, [], 0, [1]), Span(0, 1, [], 0, [9]):
            with pytest.raises(ValueError, match="state slots"):
                mix(cpu, blocks[1], [span])
