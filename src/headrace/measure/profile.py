"""Where a decode step's time goes: operations, transfers, waits, and whatever is left."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from headrace.backends.cpu.ops.moe import LABEL as EXPERTS
from headrace.backends.protocol import Lap
from headrace.engine import Engine
from headrace.measure.stopwatch import Stopwatch
from headrace.measure.timing import run_pass
from headrace.measure.traffic import expert_bytes
from headrace.measure.workload import Workload
from headrace.models import Model

Kind = Literal["operation", "transfer", "wait", "remainder"]

# Timing a GPU's kernels slows the step a little, so it is done on a few steps after the rest.
KERNEL_STEPS = 8


@dataclass(frozen=True)
class Part:
    """For one step. Without `nbytes`, the bytes were not measured."""

    label: str
    kind: Kind
    seconds: float
    nbytes: float | None


@dataclass(frozen=True)
class Profile:
    step_seconds: float
    parts: list[Part]  # they add up to the step; the remainder comes last
    link_bytes: float | None  # these two mostly move while operations run
    disk_bytes: float
    # The timed kernels' sum over the GPU's time in a measured step. Their parts are divided by it.
    kernel_ratio: float | None = None


def profile(engine: Engine, stopwatch: Stopwatch, workload: Workload) -> Profile:
    """The engine must have been loaded with `stopwatch.wrap`."""
    steps, on_gpu = workload.decode, engine.runner.gpu is not None
    whole = replace(workload, decode=steps + KERNEL_STEPS * on_gpu)
    stopwatch.time_kernels_from = workload.prompt + steps
    done = run_pass(engine, whole, whole.ids(0, engine.model.vocabulary_size))
    begin, end = (done.started + done.timing.step_ends_s[step] for step in (0, steps))
    counters = done.timing.decode_counters

    laps = [lap for ended, lap in stopwatch.laps if begin < ended <= end]
    parts, ratio = [*_mean_parts(laps, steps)], None
    if on_gpu:
        busy = sum(seconds for ended, seconds in stopwatch.gpu_seconds if begin < ended <= end)
        kernels = [*_mean_parts(stopwatch.kernels, KERNEL_STEPS)]
        ratio = sum(part.seconds for part in kernels) / (busy / steps)
        parts += (replace(part, seconds=part.seconds / ratio) for part in kernels)
    else:  # a GPU's counters would mix both devices' experts
        counted = _moe_bytes(engine.model, counters.uses / steps)
        parts = [replace(p, nbytes=counted) if p.label == EXPERTS else p for p in parts]
    parts.sort(key=lambda part: -part.seconds)
    step_seconds = (end - begin) / steps
    left = step_seconds - sum(part.seconds for part in parts)
    parts.append(Part("remainder", "remainder", left, None))
    link_bytes = counters.link_bytes / whole.decode if on_gpu else None
    return Profile(step_seconds, parts, link_bytes, counters.disk_bytes / whole.decode, ratio)


def _mean_parts(laps: Sequence[Lap], steps: int) -> Iterator[Part]:
    by_label = defaultdict(list)
    for lap in laps:
        by_label[lap.label].append(lap)
    for label, own in by_label.items():
        sizes = [lap.nbytes for lap in own if lap.nbytes is not None]
        nbytes = sum(sizes) / steps if len(sizes) == len(own) else None
        seconds = max(0.0, sum(lap.seconds for lap in own))  # a kernel can hide behind another
        yield Part(label, _kind(label), seconds / steps, nbytes)


def _kind(label: str) -> Kind:
    if label.startswith("transfer"):
        return "transfer"
    return "wait" if label.startswith("wait") else "operation"


def _moe_bytes(model: Model, uses: float) -> float | None:
    routed = expert_bytes(model, uses)
    dense = sum(moe.dense_bytes for layer in model.layers for moe in layer.moes)
    return None if routed is None else dense + routed
