"""The backend protocol on the CPU kernels. Each operation is one or a few native calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.arrays import Floats
from headrace.backends.blocks import (
    MLP,
    Attention,
    Block,
    Embedding,
    GatedDeltaNet,
    LMHead,
    Mixer,
    MoE,
    Projection,
    RMSNorm,
)
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.embedding import EmbeddingFile
from headrace.backends.cpu.footprint import dense_extents, workspace
from headrace.backends.cpu.memory import allocate, start_runner
from headrace.backends.cpu.mixers import LoadedMixer, load_mixer
from headrace.backends.cpu.moe import RoutedExperts
from headrace.backends.cpu.sampler import draw_token
from headrace.backends.cpu.weights import Weights, load_norm
from headrace.backends.placement import Placement
from headrace.backends.protocol import Span
from headrace.backends.sampling import HostSampler, SamplingMetadata
from headrace.checkpoint.tensor import Tensor
from headrace.experts.heat import HALF_LIFE
from headrace.experts.store import ExpertStore


@dataclass(frozen=True, slots=True)
class CpuBatch:
    spans: _kernels.Spans
    hidden: Floats
    heat: Floats  # what each row's use of an expert still counts for at the end of its span
    prefetch: bool  # not while later pieces of a prompt still need this layer's experts


@dataclass(frozen=True, slots=True)
class CpuStep:
    sampler: HostSampler
    all_logits: Floats
    residual: Floats

    def tokens(self) -> list[int]:
        return self.sampler.tokens

    def logits(self, row: int) -> Floats:
        return np.array(self.all_logits[row])

    def hidden(self) -> Floats:
        return self.residual


@dataclass(frozen=True, slots=True)
class LoadedProjection:
    norm: _kernels.RMSNorm
    matrices: list[_kernels.Matrix]
    outputs: int


class CpuBackend:
    """`store` holds the experts of the placement's mixtures, and is the caller's to close."""

    def __init__(
        self,
        placement: Placement,
        store: ExpertStore | None,
        threads: int,
        *,
        prefetch: bool = True,
    ) -> None:
        if placement.moes and store is None:
            raise ValueError("a placement with routed experts needs a store")
        self._capacity = placement.capacity
        self._prefetch = prefetch
        self._prompt_end = 0
        sizes = workspace(placement)
        self._runner = start_runner(sizes, threads)
        self._projected = allocate(sizes.projected).view(np.float32)
        self._mixed = allocate(sizes.mixed).view(np.float32)
        self._logits = allocate(sizes.logits).view(np.float32)

        self._weights = Weights(dense_extents(placement.blocks), threads)
        self._projections: dict[Projection | LMHead, LoadedProjection] = {}
        self._outputs: dict[Tensor, list[_kernels.Matrix]] = {}
        self._mixers: dict[Mixer, LoadedMixer] = {}
        self._feed_forwards: dict[MLP, tuple[_kernels.RMSNorm, _kernels.Unit]] = {}
        self._embeddings: dict[Embedding, EmbeddingFile] = {}
        for block in placement.blocks:
            self._load(block)
        self._routed = store and RoutedExperts(placement.moes, self._weights, store, self._runner)

    def _load(self, block: Block) -> None:
        weights = self._weights

        def projection(norm: RMSNorm, tensors: Sequence[Tensor], scale: float) -> LoadedProjection:
            matrices = [weights.matrix(tensor, scale) for tensor in tensors]
            return LoadedProjection(load_norm(norm), matrices, sum(t.shape[0] for t in tensors))

        match block:
            case Attention(inputs=inputs) | GatedDeltaNet(inputs=inputs):
                self._projections[inputs] = projection(inputs.norm, inputs.matrices, 1.0)
                self._outputs[block.output] = [weights.matrix(block.output)]
                self._mixers[block] = load_mixer(block, self._capacity)
            case MLP():
                self._feed_forwards[block] = load_norm(block.norm), weights.unit(block.unit)
            case LMHead():
                self._projections[block] = projection(block.norm, [block.matrix], block.scale)

    @property
    def store_wait_seconds(self) -> float:
        """The time spent so far asking the store for experts and waiting for them."""
        return self._routed.wait_seconds if self._routed else 0.0

    def embed(self, embedding: Embedding, tokens: Sequence[int]) -> Floats:
        if embedding not in self._embeddings:
            self._embeddings[embedding] = EmbeddingFile(embedding)
        return self._embeddings[embedding].rows(self._runner, tokens)

    def project(self, batch: CpuBatch, projection: Projection) -> Floats:
        return self._project(batch.hidden, self._projections[projection], self._projected)

    def _project(self, hidden: Floats, loaded: LoadedProjection, buffer: Floats) -> Floats:
        out = _table(buffer, len(hidden), loaded.outputs)
        self._runner.project(hidden, loaded.norm, loaded.matrices, out, 1.0, False)
        return out

    def attend(self, batch: CpuBatch, block: Attention, projected: Floats) -> Floats:
        return self._mix(batch, block, projected)

    def delta_rule(self, batch: CpuBatch, block: GatedDeltaNet, projected: Floats) -> Floats:
        return self._mix(batch, block, projected)

    def _mix(self, batch: CpuBatch, block: Mixer, projected: Floats) -> Floats:
        out = _table(self._mixed, len(projected), block.output.shape[1])
        self._mixers[block].kernel.run(self._runner, batch.spans, projected, out)
        return out

    def add_projection(self, batch: CpuBatch, matrix: Tensor, inputs: Floats, scale: float) -> None:
        self._runner.project(inputs, None, self._outputs[matrix], batch.hidden, scale, True)

    def add_feed_forward(self, batch: CpuBatch, block: MLP, scale: float) -> None:
        self._runner.add_feed_forward(batch.hidden, *self._feed_forwards[block], scale)

    def add_mixture(self, batch: CpuBatch, block: MoE, scale: float) -> None:
        assert self._routed
        self._routed.add(block, batch.hidden, batch.heat, scale)
        if batch.prefetch:
            self._routed.read_ahead(block, batch.hidden)

    def start_step(
        self,
        spans: Sequence[Span],
        hidden: Floats,
        forward: Callable[[CpuBatch], None],
        head: LMHead,
        draws: Sequence[SamplingMetadata],
    ) -> CpuStep:
        batch = self._batch(spans, hidden, self._prefetch)
        forward(batch)
        logits = self._project(batch.hidden, self._projections[head], self._logits)
        return CpuStep(HostSampler(logits, draws, self.draw), logits, batch.hidden)

    def draw(self, logits: Floats, draw: SamplingMetadata) -> int:
        return draw_token(self._runner, logits, draw)

    def begin_prompt(self, prompt: Span, longest_piece: int) -> None:
        """Each batch holds its own residual stream, so there is no room to make."""
        self._prompt_end = prompt.start + prompt.length

    def batch(self, spans: Sequence[Span], hidden: Floats) -> CpuBatch:
        last_piece = spans[-1].start + spans[-1].length >= self._prompt_end
        return self._batch(spans, hidden, self._prefetch and last_piece)

    def _batch(self, spans: Sequence[Span], hidden: Floats, prefetch: bool) -> CpuBatch:
        native = _kernels.Spans()
        for span in spans:
            native.add(span.start, span.length, span.pages, span.state, span.trail)
        ages = np.concatenate([np.arange(span.length)[::-1] for span in spans])
        heat = np.exp2(ages / -HALF_LIFE, dtype=np.float32)
        return CpuBatch(native, np.array(hidden, np.float32, order="C"), heat, prefetch)

    def end_piece(self, batch: CpuBatch) -> None:
        """Nothing is deferred."""

    def end_prompt(self) -> None:
        self._prompt_end = 0

    def read_hidden(self, batch: CpuBatch) -> Floats:
        return batch.hidden.copy()

    def logits(self, batch: CpuBatch, head: LMHead, rows: range) -> Floats:
        loaded = self._projections[head]
        out = np.empty(len(rows) * loaded.outputs, np.float32)
        return self._project(batch.hidden[list(rows)], loaded, out)

    def copy_state(self, block: GatedDeltaNet, source: int, target: int) -> None:
        states = self._mixers[block].memory
        states[target] = states[source]

    def copy_page(self, source: int, target: int) -> None:
        for block, mixer in self._mixers.items():
            if isinstance(block, Attention):
                mixer.memory[target] = mixer.memory[source]

    def close(self) -> None:
        """End the threads and give back the memory."""
        for embedding in vars(self).get("_embeddings", {}).values():
            embedding.close()
        vars(self).clear()


def _table(buffer: Floats, rows: int, width: int) -> Floats:
    return buffer[: rows * width].reshape(rows, width)
