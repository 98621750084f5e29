"""From a checkpoint and some wishes to a running engine."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.protocol import HostBackend
from headrace.checkpoint import Checkpoint
from headrace.engine.engine import Engine
from headrace.engine.model_runner import ModelRunner, Tiers
from headrace.engine.requests import require_context
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.engine.speculative.speculator import Speculator
from headrace.experts.store import ExpertStore
from headrace.models import build_model
from headrace.planner import EngineArgs, Plan, make_plan, probe_machine
from headrace.planner.needs import most_drafts_of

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
    model = build_model(checkpoint)
    machine = probe_machine(engine_args)
    plan = make_plan(model, machine, engine_args)
    require_context(prompt_tokens, plan.capacity.context)
    for note in plan.notes:
        report(note)
    with ExitStack() as opened:
        tiers: list[Tiers] = []
        host = _open_host(plan, engine_args, tiers, opened)
        gpu = None
        if plan.gpu:
            from headrace.backends.cuda.backend import CudaBackend  # needs the cuda extra

            gpu = CudaBackend(
                plan.gpu,
                plan.gpu_host_slot_bytes,
                threads=min(plan.threads, machine.processors.threads_beside_a_gpu),
                cpu_share=plan.cpu_share,
                graph_dedup=engine_args.graph_dedup,
                report=report,
            )
            opened.callback(gpu.close)
            tiers.append(gpu)
        runner = ModelRunner(
            model,
            plan.capacity,
            wrap(host),
            gpu and wrap(gpu),
            host_layers=plan.host_layers,
            mtp=plan.drafts_with_mtp,
            tiers=tiers,
        )
        if gpu:
            gpu.prepare()
        speculator = None
        if engine_args.speculate != "off":
            drafter = MtpDrafter(runner) if plan.drafts_with_mtp else None
            most_drafts = most_drafts_of(runner.caches, plan.capacity.step_rows)
            speculator = Speculator(engine_args.speculate, most_drafts, drafter)
        checkpoint.require_same_files()
        return Engine(
            runner,
            speculator=speculator,
            plan=plan,
            resources=opened.pop_all(),
            check_files=checkpoint.require_unchanged,
        )


def _open_host(
    plan: Plan, engine_args: EngineArgs, tiers: list[Tiers], opened: ExitStack
) -> HostBackend:
    store = None
    if layers := {moe.layer: moe.experts for moe in plan.host.moes}:
        store = ExpertStore(layers, plan.host.slot_bytes, trace=engine_args.trace)
        opened.callback(store.close)
        tiers.append(store)
    return opened.enter_context(closing(CpuBackend(plan.host, store, plan.threads)))
