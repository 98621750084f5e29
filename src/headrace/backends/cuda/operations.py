"""The operations that layers are written in, as kernel launches."""

from collections.abc import Sequence
from itertools import zip_longest

from headrace.backends.blocks import (
    MLP,
    Attention,
    GatedDeltaNet,
    LMHead,
    Mixer,
    MoE,
    Projection,
)
from headrace.backends.cuda.batch import DeviceBatch, normalise, settle
from headrace.backends.cuda.offload.expert_slots import ExpertSlots
from headrace.backends.cuda.ops.attention.launch import DeviceAttention
from headrace.backends.cuda.ops.gated_delta.launch import DeviceGatedDelta
from headrace.backends.cuda.ops.gemm.launch import Gemm, multiply
from headrace.backends.cuda.ops.moe.launch import DeviceMoE
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.weights import Weights
from headrace.backends.placement import Placement
from headrace.checkpoint.tensor import Tensor

# A prompt this many times as long as it takes to choose every expert once leaves few unused, so
# whole layers set out ahead of it, rather than what it turns out to miss.
STREAMING_LENGTH = 16


class CudaOperations:
    """Activations are device addresses in the batch's workspace."""

    def __init__(
        self, launcher: Launcher, arena: Arena, placement: Placement, cache: ExpertSlots | None
    ) -> None:
        self._launcher = launcher
        self.cache = cache
        self._weights = weights = Weights(arena, placement.blocks)
        self._attentions = {
            block: DeviceAttention(launcher, arena, weights, block, placement.capacity)
            for block in placement.blocks
            if isinstance(block, Attention)
        }
        self._delta_rules = {
            block: DeviceGatedDelta(launcher, arena, weights, block, placement.capacity)
            for block in placement.blocks
            if isinstance(block, GatedDeltaNet)
        }
        mixers: list[Mixer] = [*self._attentions, *self._delta_rules]
        self._mixers = {block.inputs: block for block in mixers}
        self._moes = {
            block: DeviceMoE(launcher, arena, weights, block, cache, layer, following)
            for layer, (block, following) in enumerate(
                zip_longest(placement.moes, placement.moes[1:])
            )
            if cache
        }
        self._layers = {block: layer for layer, block in enumerate(placement.moes)}
        self.cpu_share = 0.0
        # In tokens. Unused experts start at warmth 0, which must lie well in the past.
        self._clock = 1 << 12
        self._prompt_tokens = 0

    def project(self, batch: DeviceBatch, projection: Projection) -> int:
        inputs = normalise(
            self._launcher, batch, projection.norm, self._weights.norms[projection.norm]
        )
        first = output = batch.buffers(self._mixers[projection])["projected"]
        stride = 4 * sum(matrix.shape[0] for matrix in projection.matrices)
        products = []
        for matrix in projection.matrices:
            products.append(Gemm(self._weights.matrices[matrix], inputs, output, stride))
            output += 4 * matrix.shape[0]
        # The smallest first: they are often unquantised, and then their blocks take longest.
        products.sort(key=lambda product: product.matrix.form.rows)
        self._multiply("mixer: inputs", batch, products)
        return first

    def attend(self, batch: DeviceBatch, block: Attention, projected: int) -> int:
        return self._attentions[block].attend(batch)

    def delta_rule(self, batch: DeviceBatch, block: GatedDeltaNet, projected: int) -> int:
        return self._delta_rules[block].advance(batch)

    def add_projection(self, batch: DeviceBatch, matrix: Tensor, inputs: int, scale: float) -> None:
        self._add("mixer: output", batch, matrix, inputs, scale)

    def add_feed_forward(self, batch: DeviceBatch, block: MLP, scale: float) -> None:
        inputs = normalise(self._launcher, batch, block.norm, self._weights.norms[block.norm])
        gate, up = self._weights.matrices[block.unit.gate], self._weights.matrices[block.unit.up]
        activated = batch.buffers(block)["activated"]
        gating = Gemm(gate, inputs, activated, 2 * gate.form.rows, "GATE", up=up)
        self._multiply("feed-forward: gate and up", batch, [gating])
        self._add("feed-forward: down", batch, block.unit.down, activated, scale)

    def add_mixture(self, batch: DeviceBatch, block: MoE, scale: float) -> None:
        assert self.cache
        if batch.joined:
            # One run serves every piece, and knows at once all the experts that they choose.
            if not batch.tokens_after:
                self.add_mixture(batch.joined, block, scale)
                settle(self._launcher, batch.joined)
            return
        is_long = self._prompt_tokens * block.top_k >= STREAMING_LENGTH * len(block.experts)
        stream = self.cache.stream if is_long and not batch.is_step else None
        if stream:
            stream.request(self._layers[block], self._clock)
        self._moes[block].add(
            batch,
            scale,
            stream=stream,
            is_whole_prompt=batch.tokens == self._prompt_tokens,
            cpu_share=self.cpu_share if batch.is_step else 0.0,
        )

    def copy_state(self, block: GatedDeltaNet, source: int, target: int) -> None:
        self._delta_rules[block].copy_state(source, target)

    def copy_page(self, source: int, target: int) -> None:
        for attention in self._attentions.values():
            attention.copy_page(source, target)

    def _apply_head(self, batch: DeviceBatch, head: LMHead) -> int:
        """The address of a step's logits."""
        inputs = normalise(self._launcher, batch, head.norm, self._weights.norms[head.norm])
        matrix, logits = self._weights.matrices[head.matrix], batch.buffers(head)["logits"]
        product = Gemm(matrix, inputs, logits, 4 * matrix.form.rows, scale=head.scale)
        self._multiply("head", batch, [product])
        return logits

    def _add(
        self, label: str, batch: DeviceBatch, matrix: Tensor, inputs: int, scale: float
    ) -> None:
        settle(self._launcher, batch)
        product = Gemm(
            self._weights.matrices[matrix], inputs, batch.hidden, 4 * batch.width, "ADD", scale
        )
        self._multiply(label, batch, [product])

    def _multiply(self, label: str, batch: DeviceBatch, products: Sequence[Gemm]) -> None:
        multiply(self._launcher, label, products, batch.tokens, is_step=batch.is_step)
