"""Routed experts: routing, fetching the misses, the experts' products, and their sum."""

from typing import NamedTuple

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.offload.slot_layout import part_offsets
from headrace.backends.cuda.ops.gemm import launch as gemm
from headrace.backends.cuda.ops.gemm.launch import Gemm, Matrix, Routed, form_of
from headrace.backends.cuda.ops.gemm.op import gate_and_up, launch
from headrace.backends.cuda.ops.moe.routing import WORK_ITEM_BYTES, Choices, Routing, router_struct
from headrace.backends.cuda.ops.norm.launch import F16, F32, ExpertResults, SumAndNorm
from headrace.backends.lowering import Buffer
from headrace.layers.ops import MLP, MoE, RMSNorm
from headrace.layers.values import Value

MOST_EXPERTS, MOST_CHOICES, MOST_GROUPS = 1024, 32, 32


class Shared(NamedTuple):
    """The shared expert, or an MLP beside the experts."""

    op: MLP
    matrices: list[Matrix]
    inputs: Buffer
    activated: Buffer
    results: Buffer


class Buffers(NamedTuple):
    choices: Choices
    router_inputs: Buffer
    activated: Buffer
    results: Buffer
    shared: Shared | None


class Guess(NamedTuple):
    """The next layer's router, run on this layer's input."""

    router: Matrix
    inputs: Buffer
    scale: float
    choice_bias: int


class DeviceMoE(DeviceOp[MoE]):
    def __init__(self, op: MoE, context: Context) -> None:
        super().__init__(op, context)
        weights, offsets = context.weights, iter(part_offsets(op))
        self._routing = Routing(op, context.moes.index(op), weights)
        self._router = weights.matrix(op.router.gate)
        self._shared_matrices = [*map(weights.matrix, op.shared.linears if op.shared else ())]
        self._shared_gate = op.shared_gate and weights.matrix(op.shared_gate)
        self._gate, self._up, self._down = (
            Matrix(
                form_of(tensors[0]),
                next(offsets),
                next(offsets) if tensors[0].scales else 0,
                weights.factors(tensors),
                weights.expert_bias(op, index),
                zeros=next(offsets) if tensors[0].zeros else 0,
            )
            for index, tensors in enumerate((op.experts.gate, op.experts.up, op.experts.down))
        )

    @staticmethod
    def unsupported(op: MoE) -> str | None:
        if len(op.experts) > MOST_EXPERTS or op.top_k > MOST_CHOICES:
            return f"choosing {op.top_k} of {len(op.experts)} experts"
        if op.router.groups > MOST_GROUPS:
            return f"{op.router.groups} groups of experts"
        return next(filter(None, map(gemm.unsupported, op.experts.matrices(0))), None)

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        op, routing, scratch = self.op, self._routing, lowering.buffer
        x, following = lowering.read(value.inputs[0], F16), lowering.next_of(value, MoE)
        router_inputs = lowering.read(value.inputs[-1], F16)
        shared = self._shared(lowering, value, x)
        guess = self._guess(lowering, value, following) if lowering.is_step else None
        logits = scratch(4 * routing.logit_stride)
        choices = Choices(
            inputs=x,
            logits=logits,
            experts=scratch(4 * op.top_k),
            weights=scratch(4 * op.top_k),
            assignments=scratch(4 * op.top_k),
            items=scratch(WORK_ITEM_BYTES * op.top_k),
            next_logits=scratch(4 * routing.logit_stride) if guess else None,
            next_bias=guess.choice_bias if guess else 0,
        )
        buffers = Buffers(
            choices,
            router_inputs,
            scratch(2 * op.top_k * op.expert_width),
            scratch(2 * op.top_k * value.width),
            shared,
        )
        lowering.emit(lambda batch: self._run(batch, buffers, guess, is_last=not following))

        addend = shared.results if shared and op.shared else None
        for buffer in filter(None, (buffers.results, choices.weights, logits, addend)):
            lowering.touch(buffer)
        gates = logits if op.shared_gate else None
        results = ExpertResults(
            op.top_k, buffers.results, choices.weights, gates, routing.logit_stride, routing.notices
        )
        residual, scale, total = lowering.accumulator(value) or (None, 1.0, value)
        output = residual or lowering.write(value, F32)
        kernel = SumAndNorm(value.width, residual, output, addend, scale, results)
        lowering.emit_sum(kernel, total)

    def _shared(self, lowering: CudaLowering, value: Value, x: Buffer) -> Shared | None:
        if op := self.op.shared:
            matrices, results = self._shared_matrices, lowering.buffer(4 * value.width)
        elif (beside := lowering.mlps_beside.get(value)) and isinstance(beside.op, MLP):
            op, x = beside.op, lowering.read(beside.inputs[0], F16)
            matrices = [*map(self.context.weights.matrix, op.linears)]
            results = lowering.write(beside, F32)
        else:
            return None
        return Shared(op, matrices, x, lowering.buffer(2 * op.gate.width()), results)

    def _guess(self, lowering: CudaLowering, value: Value, following: Value | None) -> Guess | None:
        if not (following and isinstance(op := following.op, MoE)):
            return None
        if router_struct(op.router) != router_struct(self.op.router):
            return None
        own, later = value.inputs[-1], following.inputs[-1]
        if isinstance(own.op, RMSNorm) and isinstance(later.op, RMSNorm):
            inputs = lowering.normalised(own.inputs[0], later.op, F16, to_prefetch=True)
        else:
            inputs = lowering.read(own, F16)
        weights, gate = self.context.weights, op.router.gate
        return Guess(weights.matrix(gate), inputs, gate.scale, weights.bias(op.router.choice_bias))

    def _run(
        self, batch: DeviceBatch, buffers: Buffers, guess: Guess | None, *, is_last: bool
    ) -> None:
        self._routing.request(batch)
        launch(batch, "router and shared expert", self._dense_products(batch, buffers, guess))
        for wave, routed in enumerate(self._routing.waves(batch, buffers.choices)):
            self._apply_experts(batch, buffers, routed, with_shared=wave == 0)
            if batch.cpu_share:
                self._routing.collect_assists(batch, buffers.results)
        if is_last and batch.prefetches:
            assert batch.slots and batch.slots.prefetcher
            batch.slots.prefetcher.end_step(batch.clock)

    def _dense_products(
        self, batch: DeviceBatch, buffers: Buffers, guess: Guess | None
    ) -> list[Gemm]:
        op, choices, stride = self.op, buffers.choices, 4 * self._routing.logit_stride
        inputs, logits = batch[choices.inputs], batch[choices.logits]
        products = [
            Gemm(
                self._router,
                batch[buffers.router_inputs],
                logits,
                stride,
                scale=op.router.gate.scale,
            )
        ]
        if self._shared_gate:
            products.append(Gemm(self._shared_gate, inputs, logits + stride - 4, stride))
        if shared := buffers.shared:
            gate, up, _ = shared.matrices
            products.append(
                gate_and_up(shared.op, gate, up, batch[shared.inputs], batch[shared.activated])
            )
        if guess and batch.prefetches:
            early = Gemm(guess.router, batch[guess.inputs], batch[choices.next_logits], stride)
            products.append(early._replace(scale=guess.scale, is_extra=True))
        return products

    def _apply_experts(
        self, batch: DeviceBatch, buffers: Buffers, routed: Routed, *, with_shared: bool
    ) -> None:
        activated, row_bytes = batch[buffers.activated], 2 * self.op.width()
        inputs, output = batch[buffers.choices.inputs], batch[buffers.results]
        gating = gate_and_up(self.op, self._gate, self._up, inputs, activated, routed)
        launch(batch, "experts: gate and up", [gating])
        routed = routed._replace(routing="FROM_EXPERTS")
        products = [
            Gemm(self._down, activated, output, row_bytes, "HALVES", routed=routed, after_gate=True)
        ]
        if (shared := buffers.shared) and with_shared:
            inputs, output = batch[shared.activated], batch[shared.results]
            down, stride = shared.matrices[2], 4 * shared.op.width()
            products.append(Gemm(down, inputs, output, stride, after_gate=True))
        launch(batch, "experts: down", products)
