"""How fast this machine's parts are. Each is measured when it is first asked for."""

from functools import cache, cached_property
from pathlib import Path

from headrace.backends.cpu import probe as cpu
from headrace.backends.cuda.probe import GpuRates, gpu_rates
from headrace.checkpoint.quant_types import QuantType
from headrace.planner.bandwidth import disk_bandwidth, memory_bandwidth, sample_file
from headrace.planner.machine import Machine
from headrace.sizes import MIB

UNCACHED_BYTES = 192 * MIB  # more than a processor's caches hold
CACHED_BYTES = 8 * MIB
SAMPLE_MIB = 64


class Rates:
    """`file` is on the disk that experts would come from. None stands for the downloads' disk."""

    def __init__(self, machine: Machine, threads: int, file: Path | None) -> None:
        self._machine, self._threads, self._file = machine, threads, file
        self.decode = cache(self._decode)
        self.prefill = cache(self._prefill)

    @cached_property
    def memory(self) -> float:
        """Bytes a second."""
        nbytes = min(UNCACHED_BYTES, self._machine.memory.available // 8)
        return memory_bandwidth(self._threads, nbytes)

    @cached_property
    def disk(self) -> float:
        """Bytes a second."""
        if self._file and self._file.stat().st_size >= SAMPLE_MIB * MIB:
            return disk_bandwidth(self._file, seconds=0.3).rate
        with sample_file(SAMPLE_MIB) as path:
            return disk_bandwidth(path).rate

    @cached_property
    def gpu(self) -> GpuRates:
        """The first one's, which stands for any others."""
        return gpu_rates(self._machine.gpus[0].ordinal)

    def _decode(self, quant_type: QuantType) -> float:
        """The CPU's bytes a second, which unpacking or the memory limits."""
        return min(cpu.decode_rate(quant_type, CACHED_BYTES, self._threads).nbytes, self.memory)

    def _prefill(self, quant_type: QuantType) -> float:
        """The CPU's multiply-adds a second."""
        return cpu.prefill_rate(quant_type, self._threads).multiply_adds
