"""The memory that one set of sizes would take on each device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from headrace.backends.blocks import Block, GatedDeltaNet, MoE
from headrace.backends.cpu.footprint import footprint as cpu_footprint
from headrace.backends.placement import PAGE_TOKENS, Capacity, Footprint, Placement
from headrace.checkpoint.expert_set import ExpertSet
from headrace.errors import RequestError
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.models.decoder import Model
from headrace.planner.engine_args import EngineArgs
from headrace.sizes import MIB

# What a process holds before any weights are loaded. With these estimates `plan` and `run` agree;
# a process that already holds more is counted as it is.
INTERPRETER_BYTES = 60 * MIB
GGUF_TOKENIZER_BYTES_PER_TOKEN = 300
JSON_TOKENIZER_BYTES_PER_TOKEN = 1100
INDEX_BYTES_PER_EXPERT = 1536
# What it gains while it runs: logits, the prompt's text and tokens, and modules imported late.
ENGINE_BYTES = 40 * MIB
ENGINE_BYTES_PER_TOKEN = 256

LEAST_STEP_ROWS = 8  # so that drafts and short appends fit an ordinary step


@dataclass(frozen=True)
class Sizes:
    """What the planner may choose."""

    context: int
    chunk: int
    window: int
    spare_states: int
    host_layers: int


class Needs:
    """Footprints of one model under one user's wishes, remembered as the planner searches."""

    def __init__(self, model: Model, engine_args: EngineArgs, threads: int, resident: int) -> None:
        if engine_args.speculate == "mtp" and not model.predictor:
            raise RequestError("This model has no MTP block; use --speculate lookup or auto")
        self.model, self.engine_args, self.threads = model, engine_args, threads
        self.layers = len(model.layers)
        self.moes = [
            layer.feed_forward for layer in model.layers if isinstance(layer.feed_forward, MoE)
        ]
        self._predictor = model.predictor if engine_args.speculate in ("auto", "mtp") else None
        self._recurrent = any(isinstance(layer.mixer, GatedDeltaNet) for layer in model.layers)
        self._process = max(resident, self._usual_process_bytes())
        self.ram = cache(self._ram)
        self.vram = cache(self._vram)

    def placements(self, sizes: Sizes) -> tuple[Placement, Placement | None]:
        """The head goes with the last layer."""
        blocks: list[Block] = [block for layer in self.model.layers for block in layer.blocks]
        blocks.append(self.model.head)
        if self._predictor:
            blocks += [*self._predictor.layer.blocks, self._predictor.head]
        whole = Placement(self.model.hidden_size, tuple(blocks), self._capacity(sizes))
        if sizes.host_layers == self.layers:
            return whole, None
        cut = sum(len(layer.blocks) for layer in self.model.layers[: sizes.host_layers])
        return replace(whole, blocks=whole.blocks[:cut]), replace(whole, blocks=whole.blocks[cut:])

    def staging(self, sizes: Sizes) -> tuple[int, int]:
        """The least and the most RAM that the tier behind the GPU can use."""
        gpu = self.placements(sizes)[1]
        if not gpu or not gpu.moes:
            return 0, 0
        rows = gpu.capacity.step_rows
        at_once = max(min(len(block.experts), block.top_k * rows) for block in gpu.moes)
        return least_slot_bytes(experts_of(gpu), at_once), full_slot_bytes(experts_of(gpu))

    def _ram(self, sizes: Sizes) -> Footprint:
        """The whole process, with the slots of the CPU's layers and those behind the GPU."""
        host, gpu = self.placements(sizes)
        own = cpu_footprint(host, self.threads)
        embeddings = 2 * sizes.chunk * self.model.hidden_size * 4
        engine = ENGINE_BYTES + sizes.context * ENGINE_BYTES_PER_TOKEN + self.engine_args.other_ram
        least_staging, full_staging = self.staging(sizes)
        return replace(
            own,
            dense=own.dense + (self._predictor.combine.nbytes if self._predictor else 0),
            workspace=own.workspace + embeddings,
            runtime=own.runtime + self._process + engine + (self.vram(sizes).host if gpu else 0),
            least_slot_bytes=own.least_slot_bytes + least_staging,
            full_slot_bytes=own.full_slot_bytes + full_staging,
        )

    def _vram(self, sizes: Sizes) -> Footprint:
        from headrace.backends.cuda.footprint import footprint  # the CPU path starts without it

        gpu = self.placements(sizes)[1]
        assert gpu is not None
        return footprint(gpu)

    def _capacity(self, sizes: Sizes) -> Capacity:
        # One sequence speculates at a time. Each of its rows leaves a recurrent state behind.
        speculating = self.engine_args.speculate != "off"
        speculative_rows = (4 if self._recurrent else LEAST_STEP_ROWS) if speculating else 0
        return Capacity(
            context=sizes.context,
            pages=-(-sizes.context // PAGE_TOKENS),
            state_slots=self.engine_args.sequences + speculative_rows + sizes.spare_states,
            sequences=self.engine_args.sequences,
            step_rows=max(self.engine_args.sequences, LEAST_STEP_ROWS),
            chunk=sizes.chunk,
            window=sizes.window,
            kv_type=self.engine_args.kv_type,
        )

    def _usual_process_bytes(self) -> int:
        experts = sum(len(moe.experts) for moe in self.moes)
        from_gguf = self.model.embedding.table.name.startswith("token_embd")
        per_token = GGUF_TOKENIZER_BYTES_PER_TOKEN if from_gguf else JSON_TOKENIZER_BYTES_PER_TOKEN
        tokenizer = self.model.vocabulary_size * per_token
        return INTERPRETER_BYTES + tokenizer + experts * INDEX_BYTES_PER_EXPERT


def experts_of(placement: Placement) -> Mapping[int, ExpertSet]:
    return {moe.layer: moe.experts for moe in placement.moes}


def least_bytes(footprint: Footprint) -> int:
    return footprint.fixed + footprint.least_slot_bytes
