"""From one layer's router logits to work items whose experts are in slots."""

from collections.abc import Iterator
from typing import NamedTuple

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.offload import prefetch
from headrace.backends.cuda.offload.expert_slots import ExpertSlots
from headrace.backends.cuda.offload.fetching import fetch_misses
from headrace.backends.cuda.offload.host_tier import STEP_ASSISTS
from headrace.backends.cuda.offload.slot_layout import first_segments
from headrace.backends.cuda.offload.streaming import LayerStream
from headrace.backends.cuda.ops.gemm.launch import Finder, Routed
from headrace.backends.cuda.ops.gemm.tiling import PROMPT_ITEM_TOKENS, STEP_ITEM_TOKENS
from headrace.backends.cuda.runtime.kernel import Arguments, CudaKernel, ceil_div, template
from headrace.backends.cuda.weights import Weights
from headrace.backends.lowering import Buffer
from headrace.layers.ops import MoE, Router

WORK_ITEM_BYTES = 16
TOP_K_WARPS = 8
COLLECT = CudaKernel("fetching.cuh", "CollectAssists")
COLLECT_BLOCKS = 8
# A prompt this many times as long as it takes to choose every expert once leaves few unused, so
# whole layers set out ahead of it, rather than what it turns out to miss.
STREAMING_LENGTH = 16
# The CPU reads an expert once for all its rows. On a desktop each further one adds about this much.
ROW_COST = 1 / 4
WORTH_NOT_STREAMING = 1 / 3  # of the misses, which the CPU would spare the link
RAREST_USES = 1 / 4  # of a prompt's, which go to the rarer half of its experts at most


class Choices(NamedTuple):
    inputs: Buffer
    logits: Buffer
    experts: Buffer
    weights: Buffer
    assignments: Buffer
    items: Buffer
    next_logits: Buffer | None
    next_bias: int


def router_struct(router: Router) -> str:
    """The kernels' `Router`."""
    scores = router.renormalise, router.scoring == "sigmoid", bool(router.choice_bias)
    groups = router.groups, router.chosen_groups
    return template("Router", router.gate.width(), router.top_k, *scores, *groups, router.is_scaled)


class Routing:
    """`layer` is the operation's number in the expert slots."""

    def __init__(self, op: MoE, layer: int, weights: Weights) -> None:
        self._op = op
        self._layer = layer
        self._router = router_struct(op.router)
        self._tables = {
            "bias": weights.bias(op.router.choice_bias),
            "scales": weights.weight_scales(op.router),
        }
        self._segments = first_segments(op)[-1]
        self.logit_stride = len(op.experts) + 1  # the shared expert's gate comes last

    def stream(self, batch: DeviceBatch) -> LayerStream | None:
        """What brings in this layer. Without one, misses are fetched as they are met."""
        return _slots(batch).stream if self._is_long(batch) and not self._cpu_share(batch) else None

    def request(self, batch: DeviceBatch) -> None:
        if batch.chunk and (stream := self.stream(batch)):
            stream.request(self._layer, batch.chunk.clock)

    def waves(self, batch: DeviceBatch, choices: Choices) -> Iterator[Routed]:
        """Makes as many experts ready as the slots allow, each time before it yields."""
        op, slots, chunk = self._op, _slots(batch), batch.chunk
        choice = {
            "logits": batch[choices.logits],
            "logit_stride": self.logit_stride,
            "rows": batch.rows,
            "tokens": batch.tokens,
            "experts": batch[choices.experts],
            "weights": batch[choices.weights],
            **self._tables,
        }
        stream = self.stream(batch)
        if chunk:
            kernel = CudaKernel("top_k.cuh", template("TopK", self._router))
            grid = ceil_div(batch.tokens, TOP_K_WARPS), 1, 1
            batch.launcher.launch("top k", kernel, grid, choice)
        if stream and chunk:
            if batch.tokens == chunk.pass_tokens:
                stream.drop_unchosen(self._layer, choice["experts"], batch.tokens * op.top_k)
            stream.await_layer(self._layer)

        routed = self._routed(batch, choices, choice)
        for wave in range(ceil_div(min(batch.tokens * op.top_k, len(op.experts)), slots.wave)):
            if slots.host or not self._is_lone(batch):
                self._route(batch, choices, choice, routed.item_count, wave, bool(stream))
            if slots.host and (slots.host.serves_fetches or not stream):
                fetch_misses(batch, self._layer)
            yield routed

    def notices(self, batch: DeviceBatch) -> int:
        slots = _slots(batch)
        return slots.tables.notices[self._layer] if slots.host and self._is_lone(batch) else 0

    def collect_assists(self, batch: DeviceBatch, results: Buffer) -> None:
        tables, host = _slots(batch).tables, _slots(batch).host
        assert host
        if not self._cpu_share(batch):
            return
        arguments = {
            "moves": tables.moves,
            "mailbox": host.mailbox,
            "watchdog": tables.watchdog.arguments(),
            "assisted": tables.assisted,
            "host_results": host.outputs,
            "results": batch[results],
            "quads": self._op.width() // 4,
        }
        batch.launcher.launch("wait: the CPU's share", COLLECT, (COLLECT_BLOCKS, 1, 1), arguments)

    def _is_long(self, batch: DeviceBatch) -> bool:
        uses = batch.chunk.pass_tokens * self._op.top_k if batch.chunk else 0
        return uses >= STREAMING_LENGTH * len(self._op.experts)

    def _cpu_share(self, batch: DeviceBatch) -> float:
        """A long prompt takes it only where the link is slow enough, and else is streamed."""
        share, slots, uses = batch.cpu_share, _slots(batch), batch.tokens * self._op.top_k
        if not (share and slots.host and slots.stream and self._is_long(batch)):
            return share
        cost = 1 + (uses / len(self._op.experts) - 1) * ROW_COST
        spared = share / (share + (1 - share) * cost)
        pays = spared >= WORTH_NOT_STREAMING and uses * RAREST_USES <= slots.host.assist_rows
        return share if pays else 0.0

    def _is_lone(self, batch: DeviceBatch) -> bool:
        """Whether this is a step of one token, whose experts fit one wave."""
        return batch.is_step and batch.tokens == 1 and self._op.top_k <= _slots(batch).wave

    def _routed(self, batch: DeviceBatch, choices: Choices, choice: Arguments) -> Routed:
        listed, assignments = {"items": batch[choices.items]}, 0
        if notices := self.notices(batch):
            timed_out = _slots(batch).tables.watchdog.address
            finder = Finder(
                "Announced", {"listed": listed, "notices": notices, "timed_out": timed_out}
            )
        elif self._is_lone(batch):
            fields = {"choice": choice, **_slots(batch).fixed_slots(self._layer)}
            finder = Finder(template("SelfChosen", self._router), fields)
        else:
            finder, assignments = Finder("Listed", listed), batch[choices.assignments]
        return Routed("TO_EXPERTS", self._op.top_k, self._most_items(batch), assignments, finder)

    def _most_items(self, batch: DeviceBatch) -> int:
        """Each expert in use may have one that is not full."""
        assignments = batch.tokens * self._op.top_k
        in_use, tokens = min(assignments, len(self._op.experts)), _item_tokens(batch)
        return in_use + (assignments - in_use) // tokens if batch.tokens > tokens else in_use

    def _route(
        self,
        batch: DeviceBatch,
        choices: Choices,
        choice: Arguments,
        item_count: int,
        wave: int,
        is_streamed: bool,
    ) -> None:
        slots, host = _slots(batch), _slots(batch).host
        arguments = {
            "choice": choice,
            "assignments": batch[choices.assignments],
            "items": batch[choices.items],
            "notices": self.notices(batch),
            "item_count": item_count,
            "item_tokens": _item_tokens(batch),
            "wave": wave,
            "wave_size": slots.wave,
            "cache": slots.arguments(self._layer),
            "clock": batch.clock,
            "tokens_after": batch.chunk.tokens_after if batch.chunk else 0,
            "is_streamed": is_streamed,
            "host": {
                "mailbox": host.mailbox if host else 0,
                "serves_fetches": bool(host and host.serves_fetches),
                "tallies": slots.tables.tallies,
                "layer": self._op.layer,
                "cpu_share": self._cpu_share(batch),
                "row_cost": ROW_COST,
                "most_assists": host.assist_rows if host and batch.chunk else STEP_ASSISTS,
                "inputs": batch[choices.inputs],
                "host_inputs": host.inputs if host else 0,
                "input_quads": self._op.width() // 8,
                "assisted": slots.tables.assisted,
            },
            "ahead": {
                "staging": slots.staging(batch.prefetches),
                "logits": batch[choices.next_logits] if batch.prefetches else 0,
                "bias": choices.next_bias,
                "breadth": prefetch.breadth(self._op),
                "segments": self._segments,
            },
        }
        struct = template(
            "Route", self._router, batch.is_step, host is not None, _route_threads(batch)
        )
        grid = 1 + batch.prefetches, 1, 1
        batch.launcher.launch("route", CudaKernel("routing.cuh", struct), grid, arguments)


def _slots(batch: DeviceBatch) -> ExpertSlots:
    assert batch.slots
    return batch.slots


def _route_threads(batch: DeviceBatch) -> int:
    """In a step, a warp chooses for one token at a time."""
    if _slots(batch).host:
        return 512
    return 256 if batch.is_step and batch.tokens <= 8 else 1024


def _item_tokens(batch: DeviceBatch) -> int:
    return PROMPT_ITEM_TOKENS if batch.work == "prompt" else STEP_ITEM_TOKENS
