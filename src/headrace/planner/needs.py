"""The memory that one set of sizes would take on each device."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from headrace.backends.caches import exported_bytes, units
from headrace.backends.cpu.loaded import Loaded
from headrace.backends.placement import PAGE_TOKENS, Capacity, Footprint, Placement
from headrace.checkpoint.expert_set import ExpertSet
from headrace.errors import RequestError
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.layers.caches import CacheSpec, Recurrent, Window
from headrace.layers.ops import MoE
from headrace.layers.values import Op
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

USUAL_CONTEXT = 32768  # what an open context gets before experts do
LEAST_STEP_ROWS = 8  # so that drafts and short appends fit an ordinary step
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
    layer_buffers: int = 0  # in which the host's layers visit the GPU, for long prompts
    cuts: tuple[int, ...] = ()  # the first layer of each GPU after the first
    batch_drafts: int = 0  # that a full batch's step has rows and state slots for
    least_step_rows: int = LEAST_STEP_ROWS


class Needs:
    """Footprints of one model under one user's wishes, remembered as the planner searches."""

    def __init__(self, model: Model, engine_args: EngineArgs, threads: int, resident: int) -> None:
        if engine_args.speculate == "mtp" and not model.mtp:
            raise RequestError(f"{model.mtp_problem} Use --speculate lookup.")
        self.model, self.engine_args, self.threads = model, engine_args, threads
        self.layers = len(model.layers)
        self._with_mtp = engine_args.speculate in ("auto", "mtp")
        self.whole = model.stages(mtp=self._with_mtp)[0]
        self.most_drafts = most_drafts_of(self.whole.caches) * (engine_args.speculate != "off")
        self.moes = [moe for layer in model.layers for moe in layer.moes]
        self._process = max(resident, self._usual_process_bytes())
        self.ram = cache(self._ram)
        self.on_gpu = cache(_gpu_footprint)

    @property
    def can_stream(self) -> bool:
        """Whether a layer can visit the GPU with all that it needs."""
        caches = [cache for layer in self.model.layers for cache in layer.caches]
        return not self.moes and len(caches) == len(set(caches))

    def placements(self, sizes: Sizes) -> tuple[Placement, ...]:
        """The host's, and then each GPU's. Streamed layers visit the first."""
        capacity = self._capacity(sizes)
        host, first, *others = self.model.stages(sizes.host_layers, *sizes.cuts, mtp=self._with_mtp)
        if not first.layers:
            return (Placement(host, capacity),)
        streamed = host.layers if sizes.layer_buffers else ()
        return (
            Placement(host, capacity),
            Placement(first, capacity, streamed=streamed, layer_buffers=sizes.layer_buffers),
            *(Placement(stage, capacity) for stage in others),
        )

    def vram(self, sizes: Sizes) -> list[Footprint]:
        return [*map(self.on_gpu, self.placements(sizes)[1:])]

    def layer_bytes(self, sizes: Sizes) -> list[int]:
        """About what each layer takes with all its experts, and then what follows the last."""
        capacity = self._capacity(replace(sizes, ram_states=0))

        def nbytes(ops: Iterable[Op]) -> int:
            return sum(
                op.dense_bytes
                + (len(op.experts) * op.experts.expert_bytes if isinstance(op, MoE) else 0)
                + sum(units(each, capacity) * exported_bytes(each, capacity) for each in op.caches)
                for op in ops
            )

        layers = [{value.op for value in layer.values} for layer in self.model.layers]
        return [*map(nbytes, layers), nbytes(set(self.whole.ops).difference(*layers))]

    def layers_held(self, sizes: Sizes, vram: Sequence[int]) -> int:
        """How many layers' experts fit every GPU beside a pass. Two are as good as all."""
        return min(map(self._layers_held, self.placements(sizes)[1:], vram), default=2)

    def _layers_held(self, gpu: Placement, vram: int) -> int:
        from headrace.backends.cuda.offload import prefetch, slot_layout

        footprint = self.on_gpu(gpu)
        if not gpu.moes or footprint.fixed + footprint.full_slot_bytes <= vram:
            return 2
        lent = footprint.full_slot_bytes - slot_layout.full_bytes(gpu.moes)
        room = vram - footprint.fixed - lent - prefetch.staging_bytes(gpu.moes)
        return slot_layout.layers_held(gpu.moes, room // slot_layout.universal_bytes(gpu.moes))

    def _ram(self, sizes: Sizes) -> Footprint:
        """The whole process, with the slots of the CPU's layers and those behind the GPUs."""
        host, *gpus = self.placements(sizes)
        own = Loaded(host, self.threads).footprint()
        # A chunk's looked-up rows, and the copy of its stream that goes on to the GPU.
        lookups = max(sum(value.width for value in layer.lookups) for layer in self.model.layers)
        embeddings = 4 * sizes.chunk * (2 * lookups + self.whole.stream_width)
        engine = ENGINE_BYTES + sizes.context * ENGINE_BYTES_PER_TOKEN + self.engine_args.other_ram
        page, state = (self._unit_bytes(host.capacity, paged) for paged in (True, False))
        if self.engine_args.prompt_cache:  # a batch being written, and a file being read
            engine += PROMPT_CACHE_BATCH_BYTES + 2 * (page + state)
        tiers = [*map(host_tier_bytes, gpus)]
        drivers = sum(self.on_gpu(gpu).host for gpu in gpus)
        return replace(
            own,
            state=own.state + sum(self.on_gpu(gpu).host_state for gpu in gpus),
            workspace=own.workspace + embeddings,
            runtime=own.runtime + self._process + engine + drivers,
            least_slot_bytes=own.least_slot_bytes + sum(least for least, _ in tiers),
            full_slot_bytes=own.full_slot_bytes + sum(full for _, full in tiers),
        )

    def _unit_bytes(self, capacity: Capacity, paged: bool) -> int:
        caches = (cache for cache in self.whole.caches if cache.paged == paged)
        return sum(exported_bytes(cache, capacity) for cache in caches)

    def _capacity(self, sizes: Sizes) -> Capacity:
        # Each draft leaves a recurrent state behind.
        caches, sequences = self.whole.caches, self.engine_args.sequences
        step_rows = max(sequences + sizes.batch_drafts, sizes.least_step_rows)
        trail_slots = max(self.most_drafts, sizes.batch_drafts) * _has(caches, Recurrent)
        return Capacity(
            context=sizes.context,
            pages=-(-sizes.context // PAGE_TOKENS),
            state_slots=sequences + trail_slots + sizes.spare_states,
            sequences=sequences,
            step_rows=step_rows,
            chunk=sizes.chunk,
            pass_tokens=sizes.pass_tokens,
            kv_type=self.engine_args.kv_type,
            ram_state_slots=sizes.ram_states,
            trail_slots=trail_slots,
            lingering_pages=None if self.engine_args.context else USUAL_CONTEXT // PAGE_TOKENS,
        )

    def _usual_process_bytes(self) -> int:
        experts = sum(len(moe.experts) for moe in self.moes)
        from_gguf = self.model.is_gguf
        per_token = GGUF_TOKENIZER_BYTES_PER_TOKEN if from_gguf else JSON_TOKENIZER_BYTES_PER_TOKEN
        tokenizer = self.model.vocabulary_size * per_token
        return INTERPRETER_BYTES + tokenizer + experts * INDEX_BYTES_PER_EXPERT


def _gpu_footprint(placement: Placement) -> Footprint:
    from headrace.backends.cuda.loaded import footprint  # the CPU path starts without it

    return footprint(placement)


def host_tier_bytes(gpu: Placement) -> tuple[int, int]:
    """The least and the most RAM that the tier behind a GPU can use."""
    if not gpu.moes:
        return 0, 0
    rows = gpu.capacity.step_rows
    at_once = max(min(len(moe.experts), moe.top_k * rows) for moe in gpu.moes)
    return least_slot_bytes(experts_of(gpu), at_once), full_slot_bytes(experts_of(gpu))


def most_drafts_of(caches: Collection[CacheSpec]) -> int:
    """Each draft of a recurrent model costs a state slot, to which a window would not move."""
    if not _has(caches, Recurrent):
        return LEAST_STEP_ROWS - 1
    return 0 if _has(caches, Window) else 3


def _has(caches: Collection[CacheSpec], kind: type[CacheSpec]) -> bool:
    return any(isinstance(cache, kind) for cache in caches)


def experts_of(placement: Placement) -> Mapping[int, ExpertSet]:
    return {moe.layer: moe.experts for moe in placement.moes}


def least_bytes(footprint: Footprint) -> int:
    return footprint.fixed + footprint.least_slot_bytes
