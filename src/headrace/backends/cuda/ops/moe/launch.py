"""One mixture block on the device: routing, fetching the misses, and the experts' products."""

from headrace.backends.blocks import MoE
from headrace.backends.cuda.batch import DeviceBatch, ExpertResults, normalise
from headrace.backends.cuda.offload import prefetch
from headrace.backends.cuda.offload.expert_slots import ExpertSlots
from headrace.backends.cuda.offload.slot_layout import first_segments, part_offsets
from headrace.backends.cuda.offload.streaming import LayerStream
from headrace.backends.cuda.ops.gemm.launch import (
    Finder,
    Gemm,
    Matrix,
    Routed,
    form_of,
    multiply,
)
from headrace.backends.cuda.ops.gemm.tiling import PROMPT_ITEM_TOKENS, STEP_ITEM_TOKENS
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.kernel import CudaKernel, ceil_div, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.scratch import work_items
from headrace.backends.cuda.weights import Weights, put_factors
from headrace.errors import ModelError

MOST_EXPERTS, MOST_CHOICES = 1024, 32
TOP_K_WARPS = 8
COLLECT = CudaKernel("fetching.cuh", "CollectAssists")
COLLECT_BLOCKS = 8


class DeviceMoE:
    """`layer` is the block's number in the cache, and `following` the block after it."""

    def __init__(
        self,
        launcher: Launcher,
        arena: Arena,
        weights: Weights,
        block: MoE,
        cache: ExpertSlots,
        layer: int,
        following: MoE | None,
    ) -> None:
        if len(block.experts) > MOST_EXPERTS or block.top_k > MOST_CHOICES:
            raise ModelError(
                f"the GPU has no kernel to choose {block.top_k} of {len(block.experts)} experts; "
                "use --device cpu"
            )
        self._launcher = launcher
        self._weights = weights
        self._block = block
        self._cache = cache
        self._layer = layer
        is_alike = following and len(following.experts) == len(block.experts)
        self._following = following if is_alike else None
        self._segments = first_segments(block)[-1]
        self._routing = len(block.experts), block.top_k, block.renormalise
        self._logit_stride = len(block.experts) + 1  # the shared expert's gate comes last
        offsets = iter(part_offsets(block))
        self._gate, self._up, self._down = (
            Matrix(
                form_of(tensors[0]),
                next(offsets),
                next(offsets) if tensors[0].scales else 0,
                put_factors(arena, tensors),
            )
            for tensors in (block.experts.gate, block.experts.up, block.experts.down)
        )

    def add(
        self,
        batch: DeviceBatch,
        scale: float,
        *,
        stream: LayerStream | None,
        is_whole_prompt: bool,
        cpu_share: float,
    ) -> None:
        """`stream` is bringing in this layer. Without one, misses are fetched as they are met."""
        block, buffers, cache = self._block, batch.buffers(self._block), self._cache
        guess = self._score(batch, buffers)
        choice = (
            buffers["logits"],
            self._logit_stride,
            batch.rows,
            batch.tokens,
            buffers["experts"],
            buffers["weights"],
        )
        if not batch.is_step:
            kernel = CudaKernel("top_k.cuh", template("TopK", *self._routing))
            self._launcher.launch(
                "top_k", kernel, (ceil_div(batch.tokens, TOP_K_WARPS), 1, 1), choice
            )
        if stream:
            if is_whole_prompt:
                stream.drop_unchosen(self._layer, buffers["experts"], batch.tokens * block.top_k)
            stream.await_layer(self._layer)

        routed = self._routed(batch, buffers, choice)
        for wave in range(
            ceil_div(min(batch.tokens * block.top_k, len(block.experts)), cache.wave)
        ):
            if cache.host or not self._is_lone(batch):
                self._route(batch, buffers, choice, guess, wave, not stream, cpu_share)
            if cache.host and not stream:
                cache.fetch(self._layer, is_step=batch.is_step)
            self._apply_experts(batch, buffers, routed, with_shared=wave == 0)
            if cpu_share:
                self._collect_assists(batch, buffers)
        batch.pending = ExpertResults(
            block.top_k,
            buffers["results"],
            buffers["weights"],
            buffers["shared_results"] if block.shared else 0,
            buffers["logits"] + 4 * len(block.experts) if block.shared_gate else 0,
            self._logit_stride,
            float(scale),
            self._notices(batch),
        )

    def _multiply(self, label: str, batch: DeviceBatch, products: list[Gemm]) -> None:
        multiply(self._launcher, label, products, batch.tokens, is_step=batch.is_step)

    def _prefetches(self, batch: DeviceBatch) -> bool:
        return batch.is_step and self._cache.prefetch is not None

    def _is_lone(self, batch: DeviceBatch) -> bool:
        """Whether this is a step of one token, whose experts fit one wave."""
        return batch.is_step and batch.tokens == 1 and self._block.top_k <= self._cache.wave

    def _notices(self, batch: DeviceBatch) -> int:
        return self._cache.notices[self._layer] if self._cache.host and self._is_lone(batch) else 0

    def _routed(
        self, batch: DeviceBatch, buffers: dict[str, int], choice: tuple[int, ...]
    ) -> Routed:
        assignments = 0
        if notices := self._notices(batch):
            finder = Finder("Announced", (buffers["items"], notices))
        elif self._is_lone(batch):
            fields = *choice, *self._cache.fixed_slots(self._layer), self._cache.counter_table
            finder = Finder(template("SelfChosen", *self._routing), fields)
        else:
            finder, assignments = Finder("Listed", (buffers["items"],)), buffers["assignments"]
        count = work_items(self._block, batch.tokens, batch.is_step)
        return Routed("TO_EXPERTS", self._block.top_k, count, assignments, finder)

    def _score(self, batch: DeviceBatch, buffers: dict[str, int]) -> tuple[int, ...]:
        """Launch the routers and half the shared expert. Returns the kernels' `GuessArgs`."""
        block, weights = self._block, self._weights
        products, other_norms, logits, breadth = self._dense_products(buffers), [], 0, 0
        if (following := self._following) and self._prefetches(batch):
            inputs, logits = buffers["next_normalised"], buffers["next_logits"]
            router, stride = weights.matrices[following.router], 4 * self._logit_stride
            products.append(Gemm(router, inputs, logits, stride, is_extra=True))
            other_norms.append((weights.norms[following.norm], inputs))
            breadth = prefetch.breadth(following)
        normalise(self._launcher, batch, block.norm, weights.norms[block.norm], *other_norms)
        self._multiply("router and shared expert", batch, products)
        return *self._cache.staging(is_step=batch.is_step), logits, breadth, self._segments

    def _dense_products(self, buffers: dict[str, int]) -> list[Gemm]:
        block, matrices = self._block, self._weights.matrices
        inputs, logits, stride = buffers["normalised"], buffers["logits"], 4 * self._logit_stride
        products = [Gemm(matrices[block.router], inputs, logits, stride)]
        if block.shared_gate:
            gate_logits = logits + 4 * len(block.experts)
            products.append(Gemm(matrices[block.shared_gate], inputs, gate_logits, stride))
        if block.shared:
            gate, up = matrices[block.shared.gate], matrices[block.shared.up]
            output = buffers["shared_activated"]
            products.append(Gemm(gate, inputs, output, 2 * gate.form.rows, "GATE", up=up))
        return products

    def _route(
        self,
        batch: DeviceBatch,
        buffers: dict[str, int],
        choice: tuple[int, ...],
        guess: tuple[int, ...],
        wave: int,
        counts_uses: bool,
        cpu_share: float,
    ) -> None:
        cache, host = self._cache, self._cache.host
        items = (
            buffers["assignments"],
            buffers["items"],
            self._notices(batch),
            work_items(self._block, batch.tokens, batch.is_step),
            STEP_ITEM_TOKENS if batch.is_step else PROMPT_ITEM_TOKENS,
        )
        to_host = (
            host.mailbox if host else 0,
            bool(host and host.serves_fetches),
            self._block.layer,
            float(cpu_share),
            buffers["normalised"],
            host.inputs if host else 0,
            batch.width // 8,
            cache.assisted,
        )
        slots = *cache.arguments(self._layer), batch.clock, batch.tokens_after, counts_uses
        struct = template("Route", *self._routing, batch.is_step, host is not None)
        arguments = *choice, *items, wave, cache.wave, *slots, *to_host, *guess
        grid = 2 if self._prefetches(batch) else 1, 1, 1
        self._launcher.launch("route", CudaKernel("routing.cuh", struct), grid, arguments)

    def _apply_experts(
        self, batch: DeviceBatch, buffers: dict[str, int], routed: Routed, *, with_shared: bool
    ) -> None:
        block, activated, row_bytes = self._block, buffers["activated"], 4 * batch.width
        stride = 2 * self._gate.form.rows
        gating = Gemm(
            self._gate, buffers["normalised"], activated, stride, "GATE", up=self._up, routed=routed
        )
        self._multiply("experts: gate and up", batch, [gating])
        routed = routed._replace(routing="FROM_EXPERTS")
        products = [Gemm(self._down, activated, buffers["results"], row_bytes, routed=routed)]
        if block.shared and with_shared:
            down = self._weights.matrices[block.shared.down]
            products.append(
                Gemm(down, buffers["shared_activated"], buffers["shared_results"], row_bytes)
            )
        self._multiply("experts: down", batch, products)

    def _collect_assists(self, batch: DeviceBatch, buffers: dict[str, int]) -> None:
        cache, host = self._cache, self._cache.host
        assert host
        arguments = (
            cache.moves, host.mailbox, cache.counter_table, cache.assisted, host.outputs,
            buffers["results"], batch.width // 4,
        )  # fmt: skip
        self._launcher.launch("wait: the CPU's share", COLLECT, (COLLECT_BLOCKS, 1, 1), arguments)
