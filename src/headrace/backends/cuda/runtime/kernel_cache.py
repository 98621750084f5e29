"""Compiled kernels, kept on disk and otherwise built side by side."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from headrace.backends.cuda.runtime import compiler, disk_cache
from headrace.backends.cuda.runtime.kernel import Binary, Kernel, Target
from headrace.errors import DeviceError
from headrace.platform.folders import cache_folder
from headrace.platform.gpu_problems import toolkit_major
from headrace.platform.memory import machine_memory
from headrace.platform.processors import usable_processors

MOST_WORKERS = 16
WORKER_BYTES = 600 << 20


def binaries(
    kernels: Sequence[Kernel], target: Target, report: Callable[[str], None]
) -> dict[Kernel, Binary]:
    sources = [
        *compiler.SOURCES,
        *sorted(compiler.BACKEND.glob("ops/*/*.py")),
        *(compiler.BACKEND / "runtime" / name for name in ("compiler.py", "turing.py")),
    ]
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    setting = version, compiler.CONSTANTS, toolkit_major(), target[:2]
    keys = {kernel: repr((setting, kernel)) for kernel in kernels}
    found = {
        kernel: _unpack(data) for kernel, key in keys.items() if (data := disk_cache.read(key))
    }
    missing = [kernel for kernel in keys if kernel not in found]
    if not missing:
        return found

    affordable = machine_memory().available // WORKER_BYTES
    workers = max(
        1, min(len(missing), usable_processors().useful_threads, affordable, MOST_WORKERS)
    )
    shares = [missing[i::workers] for i in range(workers)]
    report(f"Compiling {len(missing)} GPU kernels for this model; later starts reuse them")
    with ThreadPoolExecutor(workers) as pool:
        built = pool.map(lambda share: _compile_apart(share, target), shares)
        for share, results in zip(shares, built, strict=True):
            found.update(zip(share, results, strict=True))
            report(f"Compiled {len(found) - len(keys) + len(missing)} of {len(missing)}")
    if not all(disk_cache.write(keys[kernel], _pack(found[kernel])) for kernel in missing):
        report(f"Cannot write to {cache_folder()}, so the next start compiles again")
    return found


def _compile_apart(kernels: Sequence[Kernel], target: Target) -> list[Binary]:
    """In a process of its own, so that the compilers' memory does not stay in the budget."""
    worker = subprocess.run(
        [sys.executable, "-P", "-m", compiler.__name__],
        input=pickle.dumps((target, kernels)),
        capture_output=True,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        check=False,
    )
    if worker.returncode:
        said = " ".join(worker.stderr.decode(errors="replace").split())
        said = said or f"the compiler ended with status {worker.returncode}"
        raise DeviceError(f"compiling GPU kernels failed; --device cpu avoids them: {said[-1500:]}")
    results: list[Binary] = pickle.loads(worker.stdout)
    return results


def _pack(binary: Binary) -> bytes:
    fields = asdict(binary)
    image: bytes = fields.pop("image")
    return json.dumps(fields).encode() + b"\n" + image


def _unpack(data: bytes) -> Binary:
    fields, _, image = data.partition(b"\n")
    return Binary(image, **json.loads(fields))
