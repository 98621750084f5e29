"""What each operation computes, one plain step at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from headrace.arrays import Floats, Ints
from headrace.backends.caches import RING_SPARE_TOKENS, between_snapshots, recurrent_arrays
from headrace.backends.placement import Placement
from headrace.backends.protocol import Span
from headrace.backends.reference import elementwise, maths, sparse, streams
from headrace.backends.reference.convolution import convolve
from headrace.backends.reference.latent import latent_attention
from headrace.backends.reference.maths import Mask
from headrace.backends.reference.stores import KeysAndValues, ReferenceStore
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_floats
from headrace.layers.elementwise import GroupedRMSNorm, Multiply, Reorder, Scale, Slice, Unary
from headrace.layers.latent import LatentAttention
from headrace.layers.ngrams import Convolution
from headrace.layers.ops import (
    MLP,
    Attention,
    Concat,
    GatedDeltaNet,
    Linear,
    MergedLinear,
    MoE,
    RMSNorm,
    Router,
)
from headrace.layers.sparse import Indexer, SparseAttention
from headrace.layers.streams import GateStreams, InjectStreams, MixStreams
from headrace.layers.values import Add, Op

# A small model's weights are decoded once, and a large one's on every use.
CACHED_TENSORS = 512
CACHED_TENSOR_BYTES = 1 << 19


class ReferenceOps:
    def __init__(self, placement: Placement) -> None:
        self._capacity = capacity = placement.capacity
        self.stores = {cache: ReferenceStore(cache, capacity) for cache in placement.stage.caches}
        self._read_cached = lru_cache(CACHED_TENSORS)(read_floats)

    def apply(self, op: Op, spans: Sequence[Span], *inputs: Floats) -> Floats:
        match op:
            case Add():
                return inputs[0] + np.float32(op.scale) * inputs[1]
            case Concat():
                return np.hstack(inputs)
            case RMSNorm():
                return self.rms_norm(op, *inputs)
            case Slice() | Reorder() | Multiply() | Scale() | Unary() | GroupedRMSNorm():
                return elementwise.apply(op, self.read, *inputs)
            case Linear() | MergedLinear():
                return np.hstack([self.linear(part, *inputs) for part in op.linears])
            case MLP():
                return self.mlp(op, *inputs)
            case MoE():
                return self.moe(op, *inputs)
            case Attention():
                return self._by_span(op, partial(self.attention, op), spans, inputs)
            case LatentAttention():
                cache = self.stores[op.cache], self._capacity.kv_type
                run = partial(latent_attention, op, self.read, *cache)
                return self._by_span(op, run, spans, inputs)
            case MixStreams() | InjectStreams() | GateStreams():
                return streams.apply(op, *inputs)
            case Convolution():
                convolution = partial(convolve, op, self.read, self.stores[op.cache])
                return self._by_span(op, convolution, spans, inputs)
            case Indexer():
                index = partial(sparse.index, op, self.rms_norm, self.stores[op.cache])
                return self._by_span(op, index, spans, inputs)
            case SparseAttention():
                return self._by_span(op, partial(self.sparse_attention, op), spans, inputs)
            case GatedDeltaNet():
                return self._by_span(op, partial(self.gated_delta, op), spans, inputs)
        raise NotImplementedError(type(op).__name__)

    def read(self, tensor: Tensor) -> Floats:
        small = tensor.nbytes <= CACHED_TENSOR_BYTES
        return self._read_cached(tensor) if small else read_floats(tensor)

    def rms_norm(self, op: RMSNorm, x: Floats) -> Floats:
        return maths.rms_norm(x, self.read(op.weight) + np.float32(op.offset), op.epsilon)

    def linear(self, op: Linear, x: Floats) -> Floats:
        bias = self.read(op.bias) if op.bias else np.float32(0)
        return (x @ self.read(op.weight).T + bias) * np.float32(op.scale)

    def mlp(self, op: MLP, x: Floats) -> Floats:
        gated = maths.activate(op.activation, self.linear(op.gate, x), self.linear(op.up, x))
        return self.linear(op.down, gated)

    def route(self, router: Router, x: Floats) -> tuple[Ints, Floats]:
        bias = self.read(router.choice_bias) if router.choice_bias else 0
        chosen, weights = maths.route(self.linear(router.gate, x), router, bias)
        if router.expert_scales:
            weights *= self.read(router.expert_scales)[chosen]
        return chosen, weights * np.float32(router.scale)

    def expert(self, op: MoE, expert: int, x: Floats) -> Floats:
        gate, up, down = map(Linear, op.experts.matrices(expert))
        stored = [self.read(tensor)[expert] for tensor in op.biases]
        ends = op.expert_width, 2 * op.expert_width
        biases = np.split(np.hstack(stored), ends) if stored else np.zeros(3, np.float32)
        products = self.linear(gate, x) + biases[0], self.linear(up, x) + biases[1]
        result: Floats = self.linear(down, maths.activate(op.activation, *products)) + biases[2]
        return result

    def moe(self, op: MoE, x: Floats, router_input: Floats | None = None) -> Floats:
        chosen, weights = self.route(op.router, x if router_input is None else router_input)
        outputs = np.empty((*chosen.shape, x.shape[1]), np.float32)
        for expert in np.unique(chosen).tolist():
            rows, ranks = np.nonzero(chosen == expert)
            outputs[rows, ranks] = self.expert(op, expert, x[rows])
        result: Floats = (outputs * weights[..., None]).sum(axis=1)
        if op.shared:
            shared = self.mlp(op.shared, x)
            if op.shared_gate:
                shared *= maths.sigmoid(self.linear(op.shared_gate, x))
            result += shared
        return result

    def attention(
        self, op: Attention, span: Span, projected: Floats, allowed: Mask = True
    ) -> Floats:
        heads = projected.reshape(span.length, -1, op.head_dim)
        first_key = op.heads * (2 if op.gated else 1)
        queries, keys, values = np.split(heads, [first_key, first_key + op.kv_heads], axis=1)
        queries, gates = (queries[:, 0::2], queries[:, 1::2]) if op.gated else (queries, None)
        if op.query_norm:
            queries = self.rms_norm(op.query_norm, queries)
        if op.key_norm:
            keys = self.rms_norm(op.key_norm, keys)
            if op.normalises_values:
                values = maths.rms_norm(values, np.ones(1, np.float32), op.key_norm.epsilon)

        new = np.arange(span.start, span.end, dtype=np.int32)
        cache = KeysAndValues(self.stores[op.cache], op.cache, self._capacity, span)
        if op.appends:
            cache.write(new, np.stack([maths.rotate(keys, span.rotary, op.rope), values]))
        first = max(0, span.start + 1 - op.window) if op.window else 0
        keys, values = cache.read(np.arange(first, span.end, dtype=np.int32))

        queries = maths.rotate(queries, span.rotary, op.rope)
        sinks = self.read(op.sinks) if op.sinks else None
        result = maths.causal_attention(
            queries, keys, values, op.score_scale, op.window, sinks, allowed
        )
        if gates is not None:
            result *= maths.sigmoid(gates)
        return result.reshape(span.length, -1)

    def sparse_attention(
        self, op: SparseAttention, span: Span, projected: Floats, chosen: Floats
    ) -> Floats:
        return self.attention(op.dense, span, projected, sparse.visible_tokens(op, span, chosen))

    def gated_delta(self, op: GatedDeltaNet, span: Span, projected: Floats) -> Floats:
        heads, key_width = op.value_heads, op.key_heads * op.key_dim
        inputs, gates, a, b = np.split(projected, [op.channels, -2 * heads, -heads], axis=1)
        rate = -np.exp(self.read(op.decay)) if op.decay_is_log else self.read(op.decay)
        log_decay, beta = rate * maths.softplus(a + self.read(op.time_bias)), maths.sigmoid(b)
        order = np.arange(heads)
        key_head = order % op.key_heads if op.tiled else order // (heads // op.key_heads)
        taps = self.read(op.convolution).T

        slots = self.stores[op.cache].data
        before = slots[span.state].copy() if span.start else np.zeros_like(slots[0])
        recent, memory = recurrent_arrays(op.cache, before)
        outputs = np.empty((span.length, heads, op.value_dim), np.float32)
        for token in range(span.length):
            window = np.vstack([recent, inputs[token]])
            mixed, recent = maths.silu((window * taps).sum(axis=0)), window[1:]
            query, key = maths.l2_norm(mixed[: 2 * key_width].reshape(2, op.key_heads, -1))
            memory, outputs[token] = maths.delta_step(
                memory,
                query[key_head] * np.float32(op.key_dim**-0.5),
                key[key_head],
                mixed[2 * key_width :].reshape(heads, -1),
                log_decay[token],
                beta[token],
            )
            after = recurrent_arrays(
                op.cache, slots[span.trail[token] if span.trail else span.state]
            )
            after[0][:], after[1][:] = recent, memory
        normalised = self.rms_norm(op.output_norm, outputs)
        return normalised.reshape(span.length, -1) * (
            maths.sigmoid if op.sigmoid_gate else maths.silu
        )(gates)

    def _by_span(
        self, op: Op, run: Callable[..., Floats], spans: Sequence[Span], inputs: Sequence[Floats]
    ) -> Floats:
        results, row = [], 0
        for span in spans:
            for part, slot in between_snapshots(span, RING_SPARE_TOKENS):
                results.append(run(part, *(x[row : row + part.length] for x in inputs)))
                row += part.length
                for cache in op.caches:
                    if slot is not None and not cache.paged:
                        self.stores[cache].copy(span.state, slot)
        return np.concatenate(results)
