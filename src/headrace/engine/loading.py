"""From a checkpoint and its arguments to a running engine."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from importlib.metadata import version
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from headrace.backends.cpu.backend import CpuBackend
from headrace.checkpoint import Checkpoint
from headrace.checkpoint.adapted import with_adapter
from headrace.checkpoint.locate import find_adapter
from headrace.checkpoint.open_files import OpenFiles
from headrace.engine.cache.disk import DiskCache
from headrace.engine.cache.files import CacheFolder
from headrace.engine.engine import Engine
from headrace.engine.input_processor import require_context
from headrace.engine.model_runner import ModelRunner, Tiers
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.engine.speculative.speculator import Speculator
from headrace.experts.store import ExpertStore
from headrace.models import Model, build_model
from headrace.planner import EngineArgs, Plan, make_plan, probe_machine
from headrace.planner.needs import most_drafts_of
from headrace.vision.encoder import ImageEncoder

if TYPE_CHECKING:
    from headrace.backends.cuda.backend import CudaBackend

Report = Callable[[str], None]


def load(
    checkpoint: Checkpoint,
    engine_args: EngineArgs,
    report: Report = lambda line: None,
    *,
    wrap: Callable[[Any], Any] = lambda backend: backend,
    prompt_tokens: int = 0,
) -> Engine:
    """`report` gets lines meant for the user. `wrap` may put a proxy around each backend.

    If the context will not hold `prompt_tokens`, nothing is loaded.
    """
    checkpoint = with_adapter(checkpoint, find_adapter(engine_args.lora))
    model = build_model(checkpoint)
    machine = probe_machine(engine_args)
    plan = make_plan(model, machine, engine_args)
    require_context(prompt_tokens, plan.capacity.context)
    folder = None
    if engine_args.prompt_cache:
        folder = CacheFolder(engine_args.prompt_cache, engine_args.prompt_cache_size)
    for note in plan.notes:
        report(note)
    with ExitStack() as opened:
        tiers: list[Tiers] = []
        host = _open_host(plan, engine_args, tiers, opened)
        threads = min(plan.threads, machine.processors.threads_beside_a_gpu)
        gpus = _open_gpus(plan, engine_args, host, threads, report, opened) if plan.gpus else []
        encoder = None
        if model.tower and plan.image_tokens:
            encoder = opened.enter_context(closing(ImageEncoder(model.tower, plan.threads)))
        runner = ModelRunner(
            model,
            plan.capacity,
            wrap(host),
            *map(wrap, gpus),
            host_layers=plan.host_layers,
            cuts=[*accumulate(stage.layers for stage in plan.stages)][1:-1],
            mtp=plan.drafts_with_mtp,
            tiers=[*tiers, *gpus],
            encoder=encoder,
        )
        for gpu in gpus:
            gpu.prepare()
        speculator = None
        if plan.drafts_with_mtp or engine_args.speculate == "lookup":
            assert engine_args.speculate != "off"
            drafter = MtpDrafter(runner) if plan.drafts_with_mtp else None
            most_drafts = most_drafts_of(runner.caches)
            speculator = Speculator(engine_args.speculate, most_drafts, drafter)
        files = opened.enter_context(closing(OpenFiles(checkpoint)))
        disk = None
        if folder:
            identity = _identity(checkpoint, model, plan)
            disk = DiskCache(folder, identity, runner.pages, runner.states)
            opened.callback(disk.close)
        return Engine(
            runner,
            speculator=speculator,
            disk=disk,
            plan=plan,
            borrowers=[gpu.borrow_pages for gpu in gpus if gpu.borrows_pages],
            resources=opened.pop_all(),
            find_change=files.find_change,
        )


def _identity(checkpoint: Checkpoint, model: Model, plan: Plan) -> str:
    """All that decides what a prompt leaves in the caches. Hashing the weights would take minutes,
    so files count as others once they have been written to, replaced or copied."""
    paths = *checkpoint.files, *(model.tower.checkpoint.files if model.tower else ())
    statuses = (path.stat() for path in paths)
    files = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
    devices = plan.host_layers, plan.gpu_layers, bool(plan.layer_buffers), plan.cpu_share == 0
    settings = plan.capacity.kv_type, plan.drafts_with_mtp, *devices
    colours = model.tower and (model.tower.mean, model.tower.deviation)
    return repr((version("headrace"), files, checkpoint.config, settings, colours))


def _open_gpus(
    plan: Plan,
    engine_args: EngineArgs,
    host: CpuBackend,
    threads: int,
    report: Report,
    opened: ExitStack,
) -> list["CudaBackend"]:
    from headrace.backends.cuda.backend import CudaBackend  # needs the cuda extra
    from headrace.backends.cuda.devices import open_device

    gpus = []
    for stage in plan.gpus:
        assert stage.ordinal is not None
        gpu = CudaBackend(
            stage.placement,
            stage.host_slot_bytes,
            device=open_device(stage.ordinal, is_alone=len(plan.gpus) == 1),
            threads=threads,
            cpu_share=plan.cpu_share,
            cpu=host,
            graph_dedup=engine_args.graph_dedup,
            report=report,
        )
        gpus.append(opened.enter_context(closing(gpu)))
    return gpus


def _open_host(
    plan: Plan, engine_args: EngineArgs, tiers: list[Tiers], opened: ExitStack
) -> CpuBackend:
    store = None
    if layers := {moe.layer: moe.experts for moe in plan.host.moes}:
        store = ExpertStore(layers, plan.host.slot_bytes, trace=engine_args.trace)
        opened.callback(store.close)
        tiers.append(store)
    return opened.enter_context(closing(CpuBackend(plan.host, store, plan.threads)))
