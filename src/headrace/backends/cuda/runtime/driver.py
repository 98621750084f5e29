"""The CUDA driver calls that the backend makes, behind one small class."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from headrace.arrays import Bytes
from headrace.backends.cuda.runtime import kernel_cache
from headrace.backends.cuda.runtime.kernel import Binary, Grid, Kernel, Target, read_traits
from headrace.errors import DeviceError
from headrace.platform.gpu_problems import of_code

Stream = Any
Event = Any
Graph = Any
Executable = Any


class Loaded(NamedTuple):
    function: Any
    threads: int
    shared_bytes: int
    layout: struct.Struct


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"the GPU failed with {result[0].name}: {of_code(int(result[0]))}")
    return result[1] if len(result) > 1 else None


class Device:
    """One of the visible GPUs. It frees on `close` whatever was made through it.

    Work goes to the `main` stream unless another is named.
    """

    def __init__(self, ordinal: int = 0) -> None:
        _checked(cu.cuInit(0))
        self._device = _checked(cu.cuDeviceGet(ordinal))
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(self._device))
        self._owned = ExitStack()
        self._owned.callback(cu.cuDevicePrimaryCtxRelease, self._device)
        self.bind()
        # The driver reserves this stack for every thread the GPU can hold, and grows it on need.
        cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 64)
        self.name = _checked(cu.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        self.target = Target(
            10 * self._attribute("COMPUTE_CAPABILITY_MAJOR")
            + self._attribute("COMPUTE_CAPABILITY_MINOR"),
            self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self._attribute("MULTIPROCESSOR_COUNT"),
        )
        self.main = self.new_stream()
        self._loaded: dict[Kernel, Loaded] = {}
        self._plain, self._overlapping = cu.CUlaunchConfig(), cu.CUlaunchConfig()
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self._overlapping.attrs = [overlap]
        self._overlapping.numAttrs = 1
        # Every argument is eight bytes, so one list of pointers serves all launches.
        self._cells = (ctypes.c_int64 * 512)()
        first = ctypes.addressof(self._cells)
        self._pointers = (ctypes.c_void_p * 64)(*range(first, first + 64 * 8, 8))

    def bind(self) -> None:
        """Each thread calls this before any other method."""
        _checked(cu.cuCtxSetCurrent(self._context))

    def close(self) -> None:
        cu.cuCtxSetCurrent(self._context)
        cu.cuCtxSynchronize()
        self._owned.close()

    def allocate(self, nbytes: int) -> int:
        address = _checked(cu.cuMemAlloc(nbytes))
        self._owned.callback(cu.cuMemFree, address)
        return int(address)

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Zeroed host memory that kernels reach at the same address."""
        address = _checked(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        self._owned.callback(cu.cuMemFreeHost, address)
        array: Bytes = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
        array[:] = 0
        return array

    def pin(self, address: int, nbytes: int, *, read_only: bool) -> int | None:
        """Where kernels reach this host memory, or None if the driver refuses."""
        flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP | cu.CU_MEMHOSTREGISTER_READ_ONLY * read_only
        if cu.cuMemHostRegister(address, nbytes, flags)[0]:
            return None
        return int(_checked(cu.cuMemHostGetDevicePointer(address, 0)))

    def unpin(self, address: int) -> None:
        cu.cuMemHostUnregister(address)

    def upload(self, address: int, array: NDArray[Any], stream: Stream = None) -> None:
        """A pinned array must stay unchanged until the stream has got this far."""
        array = np.ascontiguousarray(array)
        _checked(
            cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream or self.main)
        )

    def download(self, address: int, nbytes: int, stream: Stream = None) -> Bytes:
        array = np.empty(nbytes, np.uint8)
        _checked(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, nbytes, stream or self.main))
        self.synchronize(stream)
        return array

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Either may be in RAM."""
        _checked(cu.cuMemcpyAsync(target, source, nbytes, self.main))

    def zero(self, address: int, nbytes: int) -> None:
        _checked(cu.cuMemsetD8Async(address, 0, nbytes, self.main))

    def new_stream(self, *, urgent: bool = False) -> Stream:
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        stream = _checked(cu.cuStreamCreateWithPriority(flags, -1 if urgent else 0))
        self._owned.callback(cu.cuStreamDestroy, stream)
        return stream

    def synchronize(self, stream: Stream = None) -> None:
        _checked(cu.cuStreamSynchronize(stream or self.main))

    def synchronize_all(self) -> None:
        _checked(cu.cuCtxSynchronize())

    def new_event(self, *, timed: bool = False) -> Event:
        flags = 0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        event = _checked(cu.cuEventCreate(flags))
        self._owned.callback(cu.cuEventDestroy, event)
        return event

    def record(self, event: Event, stream: Stream = None) -> None:
        _checked(cu.cuEventRecord(event, stream or self.main))

    def follow(self, event: Event, stream: Stream = None) -> None:
        """The stream's later work waits for the event."""
        _checked(cu.cuStreamWaitEvent(stream or self.main, event, 0))

    def await_event(self, event: Event) -> None:
        _checked(cu.cuEventSynchronize(event))

    def seconds_between(self, first: Event, second: Event) -> float:
        return float(_checked(cu.cuEventElapsedTime(first, second))) / 1e3

    def load(self, kernels: Sequence[Kernel], report: Callable[[str], None]) -> None:
        if new := [kernel for kernel in kernels if kernel not in self._loaded]:
            for kernel, binary in kernel_cache.binaries(new, self.target, report).items():
                self._loaded[kernel] = self._load(kernel, binary)

    def launch(
        self,
        kernel: Kernel,
        grid: Grid,
        arguments: Sequence[float],
        stream: Stream = None,
        *,
        overlap: bool = False,
    ) -> None:
        """With `overlap` it may start before the previous kernel ends; see intrinsics.cuh."""
        loaded = self._loaded[kernel]
        loaded.layout.pack_into(self._cells, 0, *arguments)
        config = self._overlapping if overlap else self._plain
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = loaded.threads, 1, 1
        config.sharedMemBytes = loaded.shared_bytes
        config.hStream = stream or self.main
        _checked(cu.cuLaunchKernelEx(config, loaded.function, ctypes.addressof(self._pointers), 0))

    def capture(self, work: Callable[[], None]) -> Graph:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(cu.cuStreamBeginCapture(self.main, mode))
        try:
            work()
        finally:
            ended = cu.cuStreamEndCapture(self.main)
        graph = _checked(ended)
        self._owned.callback(cu.cuGraphDestroy, graph)
        return graph

    def instantiate(self, graph: Graph) -> Executable:
        executable = _checked(cu.cuGraphInstantiate(graph, 0))
        self._owned.callback(cu.cuGraphExecDestroy, executable)
        _checked(cu.cuGraphUpload(executable, self.main))
        return executable

    def retarget(self, executable: Executable, graph: Graph) -> str | None:
        """Make the executable run another graph; the driver's reason if it refuses."""
        status, outcome = cu.cuGraphExecUpdate(executable, graph)
        if not status:
            return None
        return str(outcome.result.name if outcome else status.name)

    def replay(self, executable: Executable) -> None:
        _checked(cu.cuGraphLaunch(executable, self.main))

    def cycles_per_second(self) -> float:
        return 1e3 * self._attribute("CLOCK_RATE")

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cu.cuDeviceGetAttribute(attribute, self._device)))

    def _load(self, kernel: Kernel, binary: Binary) -> Loaded:
        module = _checked(cu.cuModuleLoadData(binary.image))
        self._owned.callback(cu.cuModuleUnload, module)
        function = _checked(cu.cuModuleGetFunction(module, binary.entry.encode()))
        threads, shared_bytes, count = binary.threads, binary.shared_bytes, len(kernel.fields)
        # Triton's arguments are integers, and its own trailing ones are left null.
        layout = struct.Struct(f"{count}q{8 * max(0, binary.parameters - count)}x")
        if not threads:
            address = int(_checked(cu.cuModuleGetGlobal(module, b"traits")))
            traits = self.download(address, 4 * (2 + count)).view(np.int32).tolist()
            threads, shared_bytes, layout = read_traits(traits)
        attributes = cu.CUfunction_attribute
        for attribute, value in (
            (attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes),
            # Kernels can share a multiprocessor only if they split its memory the same way.
            (attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            _checked(cu.cuFuncSetAttribute(function, attribute, value))
        return Loaded(function, threads, shared_bytes, layout)
