"""llama.cpp's side of the speed tables. One load serves every budget that keeps experts in RAM."""

from contextlib import ExitStack, closing
from itertools import groupby
from time import perf_counter
from typing import Any

import llama_cpp as llama

from benchmarks.llama.fitting import (
    LEAST_CHUNK,
    MIB,
    GpuMemory,
    dense_gpu_layers,
    with_expert_cache,
)
from benchmarks.llama.runner import Context, Model, Sampler, Settings
from benchmarks.speed.cells import BUDGETS, MODELS
from benchmarks.speed.jobs import Ids, Job, Task

MOST_CHUNK = 4096
MOST_IDLE_THREADS = 8  # where the GPU computes everything, more only spin


def settings_for(task: Task) -> Settings:
    row, threads = task.row, task.options["threads"]
    if task.options["device"] == "cuda" and not MODELS[task.cell.model].is_dense:
        threads = min(threads, MOST_IDLE_THREADS)
    chunk = min(max(row.prompt, LEAST_CHUNK), MOST_CHUNK)
    return Settings(row.context, row.sequences, chunk, threads)


def run_pass(context: Context, task: Task, ids: Ids) -> tuple[float, float, Ids]:
    """The seconds of prefill and of decoding, and what was drawn."""
    prompt = task.row.prompt
    context.clear()
    with ExitStack() as stack:
        samplers = [stack.enter_context(closing(Sampler(context, task.sampling))) for _ in ids]
        started, drawn = perf_counter(), []
        for sequence, (row, sampler) in enumerate(zip(ids, samplers, strict=True)):
            context.prefill(row[:prompt], sequence)
            drawn.append([sampler.draw(-1)])
        prefilled = perf_counter()
        for position in range(prompt, prompt + task.row.decode):
            context.step([row[position] for row in ids], position)
            for sequence, sampler in enumerate(samplers):
                drawn[sequence].append(sampler.draw(sequence))
        return prefilled - started, perf_counter() - prefilled, drawn


def time_appends(context: Context, task: Task) -> list[float]:
    chats, sampler, seconds = task.chats(), Sampler(context, {}), []
    context.clear()
    context.prefill(chats[0][0], sequence=0)
    sampler.draw(-1)
    for cached, appended in chats:
        started = perf_counter()
        context.prefill(appended, sequence=0, start=len(cached))
        sampler.draw(-1)
        seconds.append(perf_counter() - started)
    return seconds


def measure(context: Context, task: Task) -> dict[str, Any]:
    if task.row.append:
        return {"append_s": time_appends(context, task)}
    row, passes = task.row, [run_pass(context, task, ids) for ids in task.ids]
    prefills, decodes, drawn = zip(*passes, strict=True)
    return {
        "prefill_tok_s": [row.sequences * row.prompt / seconds for seconds in prefills],
        "decode_tok_s": [row.sequences * row.decode / seconds for seconds in decodes],
        "walked_ids_in_order": task.walked(drawn),
    }


def main() -> None:
    job = Job.read()
    first = job.tasks[0]
    on_gpu, is_dense = first.options["device"] == "cuda", MODELS[first.cell.model].is_dense
    memory = GpuMemory() if on_gpu else None
    llama.llama_backend_init()
    if on_gpu and not llama.llama_supports_gpu_offload():
        raise SystemExit("This llama-cpp-python was built without CUDA.")
    layers = -1 if on_gpu else 0
    if first.vram and is_dense:
        layers = dense_gpu_layers(job.path, settings_for(first), first.vram, memory)
    caches_experts = bool(first.vram) and not is_dense
    mapped = bool(BUDGETS[first.cell.budget].free_ram)
    model = Model(job.path, layers, experts_in_ram=caches_experts, mapped=mapped)
    for (budget, settings), tasks in groupby(job.tasks, lambda t: (t.vram, settings_for(t))):
        if caches_experts:
            settings = with_expert_cache(model, settings, budget, memory)
        with closing(Context(model, settings)) as context:
            for task in tasks:
                task.answer(
                    **measure(context, task),
                    peak_vram_bytes=memory and memory.taken(),
                    version=f"llama-cpp-python {llama.__version__}",
                    settings={
                        "gpu_layers": layers,
                        "chunk": settings.chunk,
                        "cache_mib": settings.cache_bytes // MIB,
                        "threads": settings.threads,
                    },
                )


if __name__ == "__main__":
    main()
