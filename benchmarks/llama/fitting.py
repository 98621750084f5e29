"""Filling a budget of GPU memory, for which llama.cpp has no option, by trial."""

from contextlib import closing
from dataclasses import replace

from benchmarks.llama.runner import Context, Model, Settings

MIB = 1 << 20
MARGIN = 64 * MIB  # for the CUDA graphs that a trial is too short to make
LEAST_CACHE, LEAST_CHUNK = 768 * MIB, 512
LAYER_OVERHEAD = 1.1  # its KV cache and state


class GpuMemory:
    """What has been taken since this was made. In a container NVML cannot tell processes apart."""

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        self._nvml = pynvml
        self._before = self._in_use()

    def taken(self) -> int:
        return self._in_use() - self._before

    def _in_use(self) -> int:
        nvml = self._nvml
        devices = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return sum(nvml.nvmlDeviceGetMemoryInfo(one, nvml.nvmlMemory_v2).used for one in devices)


def spare_bytes(model: Model, settings: Settings, budget: int, memory: GpuMemory) -> int:
    with closing(Context(model, settings)) as context:
        tokens = min(settings.chunk, settings.context // settings.sequences - 1)
        context.prefill([token % model.vocabulary for token in range(tokens)], sequence=0)
        context.step([0], position=tokens)
        context.clear()
        return budget - memory.taken() - MARGIN


def with_expert_cache(model: Model, settings: Settings, budget: int, memory: GpuMemory) -> Settings:
    """The cache gets all that is left. Chunks shrink where their buffers would leave it little."""
    spare = spare_bytes(model, settings, budget, memory)
    if spare < LEAST_CACHE and settings.chunk > LEAST_CHUNK:
        return with_expert_cache(
            model, replace(settings, chunk=settings.chunk // 2), budget, memory
        )
    if spare <= 0:
        raise SystemExit(f"llama.cpp needs {-spare // MIB} MiB more than the budget.")
    return replace(settings, cache_bytes=spare)


def dense_gpu_layers(path: str, settings: Settings, budget: int, memory: GpuMemory) -> int:
    with closing(Model(path, 0, mapped=True)) as model:
        layers, each = model.layers, LAYER_OVERHEAD * model.nbytes / model.layers
    guess = min(layers, int(0.8 * budget / each))
    with closing(Model(path, guess, mapped=True)) as model:
        return max(0, guess + int(spare_bytes(model, settings, budget, memory) // each))
