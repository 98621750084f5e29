"""The backend that the others are tested against: float32 NumPy, one plain step at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from headrace.arrays import Floats, Ints
from headrace.backends.blocks import (
    MLP,
    Attention,
    Embedding,
    GatedDeltaNet,
    GatedUnit,
    LMHead,
    MoE,
    Projection,
    RMSNorm,
)
from headrace.backends.placement import PAGE_TOKENS, Placement
from headrace.backends.protocol import Span
from headrace.backends.reference import maths
from headrace.backends.sampling import HostSampler, SamplingMetadata, draw_token
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_floats, read_rows

# A small model's weights are decoded once, and a large one's on every use.
CACHED_TENSORS = 512
CACHED_TENSOR_BYTES = 1 << 19


@dataclass
class ReferenceBatch:
    spans: Sequence[Span]
    hidden: Floats

    def by_span(self) -> Iterator[tuple[Span, slice]]:
        row = 0
        for span in self.spans:
            yield span, slice(row, row + span.length)
            row += span.length


@dataclass(frozen=True)
class ReferenceStep:
    all_logits: Floats
    residual: Floats
    sampler: HostSampler

    def tokens(self) -> list[int]:
        return self.sampler.tokens

    def logits(self, row: int) -> Floats:
        return np.array(self.all_logits[row])

    def hidden(self) -> Floats:
        return self.residual


@dataclass(frozen=True)
class RecurrentState:
    """The convolution's latest inputs [taps - 1, channels], and [heads, key_dim, value_dim]."""

    recent: Floats
    memory: Floats

    @classmethod
    def filled(cls, block: GatedDeltaNet, value: float) -> "RecurrentState":
        return cls(
            np.full((block.taps - 1, block.channels), value, np.float32),
            np.full((block.value_heads, block.key_dim, block.value_dim), value, np.float32),
        )


class ReferenceBackend:
    """Pages and state slots start as NaN, so that reading one before writing it shows."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        capacity = placement.capacity
        self._pages: dict[Attention, Floats] = {}  # [keys or values, page, token, head, head_dim]
        self._states: dict[GatedDeltaNet, list[RecurrentState]] = {}
        for block in placement.blocks:
            if isinstance(block, Attention):
                shape = 2, capacity.pages, PAGE_TOKENS, block.kv_heads, block.head_dim
                self._pages[block] = np.full(shape, np.nan, np.float32)
            elif isinstance(block, GatedDeltaNet):
                self._states[block] = [RecurrentState.filled(block, np.nan)] * capacity.state_slots
        self._read_cached = lru_cache(CACHED_TENSORS)(read_floats)

    def read(self, tensor: Tensor) -> Floats:
        small = tensor.nbytes <= CACHED_TENSOR_BYTES
        return self._read_cached(tensor) if small else read_floats(tensor)

    def linear(self, inputs: Floats, matrix: Tensor) -> Floats:
        return inputs @ self.read(matrix).T

    def normalise(self, inputs: Floats, norm: RMSNorm) -> Floats:
        return maths.rms_norm(
            inputs, self.read(norm.weight) + np.float32(norm.offset), norm.epsilon
        )

    def gated_unit(self, inputs: Floats, unit: GatedUnit) -> Floats:
        gated = maths.silu(self.linear(inputs, unit.gate)) * self.linear(inputs, unit.up)
        return self.linear(gated, unit.down)

    def route(self, inputs: Floats, block: MoE) -> tuple[Ints, Floats]:
        return maths.route(self.linear(inputs, block.router), block.top_k, block.renormalise)

    def embed(self, embedding: Embedding, tokens: Sequence[int]) -> Floats:
        return read_rows(embedding.table, tokens) * np.float32(embedding.scale)

    def project(self, batch: ReferenceBatch, projection: Projection) -> Floats:
        inputs = self.normalise(batch.hidden, projection.norm)
        return np.concatenate([self.linear(inputs, m) for m in projection.matrices], axis=1)

    def attend(self, batch: ReferenceBatch, block: Attention, projected: Floats) -> Floats:
        spans = batch.by_span()
        return np.concatenate([self._attend(span, block, projected[rows]) for span, rows in spans])

    def _attend(self, span: Span, block: Attention, projected: Floats) -> Floats:
        heads = projected.reshape(span.length, -1, block.head_dim)
        queries, keys, values = np.split(heads, [-2 * block.kv_heads, -block.kv_heads], axis=1)
        queries, gates = (queries[:, 0::2], queries[:, 1::2]) if block.gated else (queries, None)
        if block.query_norm:
            queries = self.normalise(queries, block.query_norm)
        if block.key_norm:
            keys = self.normalise(keys, block.key_norm)

        positions = np.arange(span.start + span.length, dtype=np.int32)
        pages, offsets = np.array(span.pages)[positions // PAGE_TOKENS], positions % PAGE_TOKENS
        new = slice(span.start, None)
        queries = maths.rotate(queries, positions[new], block.rotary)
        keys = maths.rotate(keys, positions[new], block.rotary)
        cache, kv_type = self._pages[block], self.placement.capacity.kv_type
        cache[:, pages[new], offsets[new]] = maths.as_cached(np.stack([keys, values]), kv_type)

        keys, values = cache[:, pages, offsets]
        result = maths.causal_attention(queries, keys, values, block.score_scale)
        if gates is not None:
            result *= maths.sigmoid(gates)
        return result.reshape(span.length, -1)

    def delta_rule(self, batch: ReferenceBatch, block: GatedDeltaNet, projected: Floats) -> Floats:
        spans = batch.by_span()
        return np.concatenate([self._recur(span, block, projected[rows]) for span, rows in spans])

    def _recur(self, span: Span, block: GatedDeltaNet, projected: Floats) -> Floats:
        heads, key_width = block.value_heads, block.key_heads * block.key_dim
        inputs, gates, a, b = np.split(projected, [block.channels, -2 * heads, -heads], axis=1)
        rate = -np.exp(self.read(block.decay)) if block.decay_is_log else self.read(block.decay)
        log_decay, beta = rate * maths.softplus(a + self.read(block.time_bias)), maths.sigmoid(b)
        order = np.arange(heads)
        key_head = order % block.key_heads if block.tiled else order // (heads // block.key_heads)
        taps = self.read(block.convolution).T

        slots = self._states[block]
        state = slots[span.state] if span.start else RecurrentState.filled(block, 0)
        outputs = np.empty((span.length, heads, block.value_dim), np.float32)
        for token in range(span.length):
            window = np.vstack([state.recent, inputs[token]])
            mixed = maths.silu((window * taps).sum(axis=0))
            query, key = maths.l2_norm(mixed[: 2 * key_width].reshape(2, block.key_heads, -1))
            memory, outputs[token] = maths.delta_step(
                state.memory,
                query[key_head] * np.float32(block.key_dim**-0.5),
                key[key_head],
                mixed[2 * key_width :].reshape(heads, -1),
                log_decay[token],
                beta[token],
            )
            state = RecurrentState(window[1:], memory)
            slots[span.trail[token] if span.trail else span.state] = state
        normalised = self.normalise(outputs, block.output_norm)
        return normalised.reshape(span.length, -1) * maths.silu(gates)

    def add_projection(
        self, batch: ReferenceBatch, matrix: Tensor, inputs: Floats, scale: float
    ) -> None:
        batch.hidden += scale * self.linear(inputs, matrix)

    def add_feed_forward(self, batch: ReferenceBatch, block: MLP, scale: float) -> None:
        batch.hidden += scale * self.gated_unit(
            self.normalise(batch.hidden, block.norm), block.unit
        )

    def add_mixture(self, batch: ReferenceBatch, block: MoE, scale: float) -> None:
        inputs = self.normalise(batch.hidden, block.norm)
        chosen, weights = self.route(inputs, block)
        outputs = np.empty((*chosen.shape, inputs.shape[1]), np.float32)
        for expert in np.unique(chosen).tolist():
            rows, ranks = np.nonzero(chosen == expert)
            unit = GatedUnit(*block.experts.matrices(expert))
            outputs[rows, ranks] = self.gated_unit(inputs[rows], unit)
        result = (outputs * weights[..., None]).sum(axis=1)
        if block.shared:
            shared = self.gated_unit(inputs, block.shared)
            if block.shared_gate:
                shared *= maths.sigmoid(self.linear(inputs, block.shared_gate))
            result += shared
        batch.hidden += scale * result

    def start_step(
        self,
        spans: Sequence[Span],
        hidden: Floats,
        forward: Callable[[ReferenceBatch], None],
        head: LMHead,
        draws: Sequence[SamplingMetadata],
    ) -> ReferenceStep:
        batch = self.batch(spans, hidden)
        forward(batch)
        logits = self.logits(batch, head, range(len(hidden)))
        return ReferenceStep(logits, batch.hidden, HostSampler(logits, draws, draw_token))

    def begin_prompt(self, prompt: Span, longest_piece: int) -> None:
        """Each batch holds its own residual stream, so there is no room to make."""

    def batch(self, spans: Sequence[Span], hidden: Floats) -> ReferenceBatch:
        if sum(span.length for span in spans) != len(hidden):
            raise ValueError("a batch needs one row of the residual stream for each token")
        return ReferenceBatch(spans, np.array(hidden, np.float32))

    def end_piece(self, batch: ReferenceBatch) -> None:
        """Nothing is deferred."""

    def end_prompt(self) -> None:
        """Nothing was borrowed."""

    def read_hidden(self, batch: ReferenceBatch) -> Floats:
        return batch.hidden.copy()

    def logits(self, batch: ReferenceBatch, head: LMHead, rows: range) -> Floats:
        inputs = self.normalise(batch.hidden[list(rows)], head.norm)
        return self.linear(inputs, head.matrix) * np.float32(head.scale)

    def copy_state(self, block: GatedDeltaNet, source: int, target: int) -> None:
        self._states[block][target] = self._states[block][source]

    def copy_page(self, source: int, target: int) -> None:
        for cache in self._pages.values():
            cache[:, target] = cache[:, source]

    def close(self) -> None:
        self._read_cached.cache_clear()
