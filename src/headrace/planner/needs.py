"""The memory that one set of sizes would take on each device."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

from headrace.backends.caches import exported_bytes
from headrace.backends.cpu.loaded import Loaded
from headrace.backends.placement import PAGE_TOKENS, Capacity, Footprint, Placement
from headrace.checkpoint.expert_set import ExpertSet
from headrace.errors import RequestError
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.layers.caches import CacheSpec, Recurrent, Window
from headrace.models import Model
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
RESIDENT_SLACK = 4 * MIB  # two runs of one program differ by less, so a quoted budget holds

LEAST_STEP_ROWS = 8  # so that drafts and short appends fit an ordinary step
BATCH_TRAIL_SLOTS = 8  # the drafts of a batch share these
PROMPT_CACHE_BATCH_BYTES = 8 * MIB  # written at once, and one more file


@dataclass(frozen=True)
class Sizes:
    """What the planner may choose."""

    context: int
    chunk: int
    pass_tokens: int
    spare_states: int
    host_layers: int
    ram_states: int = 0  # more slots for snapshots, behind a GPU's
    streams: bool = False  # the host's layers through the GPU, for long prompts


class Needs:
    """Footprints of one model under one user's wishes, remembered as the planner searches."""

    def __init__(self, model: Model, engine_args: EngineArgs, threads: int, resident: int) -> None:
        if engine_args.speculate == "mtp" and not model.mtp:
            raise RequestError(f"{model.mtp_problem} Use --speculate lookup or auto.")
        self.model, self.engine_args, self.threads = model, engine_args, threads
        self.layers = len(model.layers)
        self._with_mtp = engine_args.speculate in ("auto", "mtp")
        self.whole = model.stages(mtp=self._with_mtp)[0]
        self.moes = [moe for layer in model.layers for moe in layer.moes]
        self._process = max(resident, self._usual_process_bytes())
        self.ram = cache(self._ram)
        self.vram = cache(self._vram)

    @property
    def can_stream(self) -> bool:
        """Whether a layer can visit the GPU with all that it needs."""
        caches = [cache for layer in self.model.layers for cache in layer.caches]
        return not self.moes and len(caches) == len(set(caches))

    def placements(self, sizes: Sizes) -> tuple[Placement, Placement | None]:
        capacity = self._capacity(sizes)
        host, gpu = self.model.stages(sizes.host_layers, mtp=self._with_mtp)
        on_gpu = Placement(gpu, capacity, streamed=host.layers if sizes.streams else ())
        return Placement(host, capacity), on_gpu if gpu.layers else None

    def staging(self, sizes: Sizes) -> tuple[int, int]:
        """The least and the most RAM that the tier behind the GPU can use."""
        gpu = self.placements(sizes)[1]
        if not gpu or not gpu.moes:
            return 0, 0
        rows = gpu.capacity.step_rows
        at_once = max(min(len(moe.experts), moe.top_k * rows) for moe in gpu.moes)
        return least_slot_bytes(experts_of(gpu), at_once), full_slot_bytes(experts_of(gpu))

    def layers_held(self, sizes: Sizes, vram: int) -> int:
        """How many layers' experts fit the GPU beside a pass. Two are as good as all."""
        from headrace.backends.cuda.offload import prefetch, slot_layout

        gpu, footprint = self.placements(sizes)[1], self.vram(sizes)
        if not (gpu and gpu.moes) or footprint.fixed + footprint.full_slot_bytes <= vram:
            return 2
        lent = footprint.full_slot_bytes - slot_layout.full_bytes(gpu.moes)
        room = vram - footprint.fixed - lent - prefetch.staging_bytes(gpu.moes)
        return min(2, room // max(slot_layout.full_bytes([moe]) for moe in gpu.moes))

    def _ram(self, sizes: Sizes) -> Footprint:
        """The whole process, with the slots of the CPU's layers and those behind the GPU."""
        host, gpu = self.placements(sizes)
        own = Loaded(host, self.threads).footprint()
        # A chunk's looked-up rows, and the copy of its stream that goes on to the GPU.
        lookups = max(sum(value.width for value in layer.lookups) for layer in self.model.layers)
        embeddings = 4 * sizes.chunk * (2 * lookups + self.whole.stream_width)
        engine = ENGINE_BYTES + sizes.context * ENGINE_BYTES_PER_TOKEN + self.engine_args.other_ram
        page, state = (self._unit_bytes(host.capacity, paged) for paged in (True, False))
        if self.engine_args.prompt_cache:  # a batch being written, and a file being read
            engine += PROMPT_CACHE_BATCH_BYTES + 2 * (page + state)
        least_staging, full_staging = self.staging(sizes)
        return replace(
            own,
            state=own.state + sizes.ram_states * state,
            workspace=own.workspace + embeddings,
            runtime=own.runtime + self._process + engine + (self.vram(sizes).host if gpu else 0),
            least_slot_bytes=own.least_slot_bytes + least_staging,
            full_slot_bytes=own.full_slot_bytes + full_staging,
        )

    def _unit_bytes(self, capacity: Capacity, paged: bool) -> int:
        caches = (cache for cache in self.whole.caches if cache.paged == paged)
        return sum(exported_bytes(cache, capacity) for cache in caches)

    def _vram(self, sizes: Sizes) -> Footprint:
        from headrace.backends.cuda.loaded import footprint  # the CPU path starts without it

        gpu = self.placements(sizes)[1]
        assert gpu is not None
        return footprint(gpu)

    def _capacity(self, sizes: Sizes) -> Capacity:
        # Each row of a speculating sequence leaves a recurrent state behind.
        caches, step_rows = self.whole.caches, max(self.engine_args.sequences, LEAST_STEP_ROWS)
        trails = self.engine_args.speculate != "off" and _has(caches, Recurrent)
        alone = self.engine_args.sequences == 1
        trail_slots = 1 + most_drafts_of(caches, step_rows) if alone else BATCH_TRAIL_SLOTS
        return Capacity(
            context=sizes.context,
            pages=-(-sizes.context // PAGE_TOKENS),
            state_slots=self.engine_args.sequences + trail_slots * trails + sizes.spare_states,
            sequences=self.engine_args.sequences,
            step_rows=step_rows,
            chunk=sizes.chunk,
            pass_tokens=sizes.pass_tokens,
            kv_type=self.engine_args.kv_type,
            ram_state_slots=sizes.ram_states,
            trail_slots=trail_slots,
        )

    def _usual_process_bytes(self) -> int:
        experts = sum(len(moe.experts) for moe in self.moes)
        from_gguf = self.model.is_gguf
        per_token = GGUF_TOKENIZER_BYTES_PER_TOKEN if from_gguf else JSON_TOKENIZER_BYTES_PER_TOKEN
        tokenizer = self.model.vocabulary_size * per_token
        return INTERPRETER_BYTES + tokenizer + experts * INDEX_BYTES_PER_EXPERT


def most_drafts_of(caches: Collection[CacheSpec], step_rows: int) -> int:
    """Each draft of a recurrent model costs a state slot, to which a window would not move."""
    if not _has(caches, Recurrent):
        return min(7, step_rows - 1)
    return 0 if _has(caches, Window) else min(3, step_rows - 1)


def _has(caches: Collection[CacheSpec], kind: type[CacheSpec]) -> bool:
    return any(isinstance(cache, kind) for cache in caches)


def experts_of(placement: Placement) -> Mapping[int, ExpertSet]:
    return {moe.layer: moe.experts for moe in placement.moes}


def least_bytes(footprint: Footprint) -> int:
    return footprint.fixed + footprint.least_slot_bytes
