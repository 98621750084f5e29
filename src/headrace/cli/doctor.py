"""`headrace doctor`: what a bug report needs to say about the machine."""

import json
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from headrace.backends.cuda.probe import gpu_rates
from headrace.platform.gpus import Gpu, find_gpus
from headrace.platform.memory import machine_memory
from headrace.platform.processors import processor_name, usable_processors
from headrace.sizes import MIB, format_size

PACKAGES = ("numpy", "tokenizers", "huggingface_hub", "triton", "cuda-bindings")
SAMPLE_MIB = 256


def command(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="A large file, such as a model, on the disk to measure. "
            "Default: a temporary one where models are downloaded.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print versions, limits, devices and measured bandwidths, for a bug report."""
    checks: dict[str, Callable[[], str]] = {
        "Headrace": lambda: _version("headrace"),
        "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "Packages": lambda: ", ".join(f"{name} {_version(name)}" for name in PACKAGES),
        "CPU": _processors,
        "Kernels": _kernels,
        "Memory": _memory,
        "GPU": lambda: _each_gpu(_gpu) or "none found",
        "Memory reads": _memory_reads,
        "Disk reads": lambda: _disk_reads(file) if file else _sample_disk_reads(),
        "Link to GPU": lambda: _each_gpu(_link) or "not measured",
    }
    findings = {}
    for name, check in checks.items():
        try:
            findings[name] = check()
        except Exception as error:  # a broken installation is what this command is for
            findings[name] = f"failed: {type(error).__name__}: {' '.join(str(error).split())}"
        if not as_json:
            print(f"{name:14}{findings[name]}", flush=True)
    if as_json:
        print(json.dumps(findings))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _processors() -> str:
    found = usable_processors()
    quota = f", a quota of {found.quota:g}" if found.quota else ""
    return (
        f"{processor_name()}; {found.logical} allowed, {found.physical} physical{quota}; "
        f"--threads defaults to {found.useful_threads}"
    )


def _kernels() -> str:
    from headrace.backends.cpu import kernel_variant

    return kernel_variant()


def _memory() -> str:
    found = machine_memory()
    limit = format_size(found.container_limit) if found.container_limit else "none"
    return (
        f"{format_size(found.available)} available of {format_size(found.total)}; "
        f"container limit {limit}; swap {format_size(found.swap) if found.swap else 'none'}"
    )


def _each_gpu(describe: Callable[[Gpu], str]) -> str:
    gpus = find_gpus()
    return ". ".join(f"cuda:{gpu.ordinal}: " * (len(gpus) > 1) + describe(gpu) for gpu in gpus)


def _gpu(gpu: Gpu) -> str:
    memory = f"{format_size(gpu.free_bytes)} free of {format_size(gpu.total_bytes)}"
    usable = f"cannot be used: {gpu.problem}" if gpu.problem else memory
    traits = [
        gpu.name,
        gpu.capability and "sm_{}{}".format(*gpu.capability),
        "unified memory" * gpu.unified,
        "with a display" * gpu.has_display,
    ]
    return f"{', '.join(filter(None, traits))}; {usable}"


def _memory_reads() -> str:
    from headrace.planner.bandwidth import memory_bandwidth

    threads = usable_processors().useful_threads
    rate = memory_bandwidth(threads, min(512 * MIB, machine_memory().available // 4))
    return f"{rate / 1e9:.1f} GB/s with --threads {threads}"


def _disk_reads(path: Path) -> str:
    from headrace.planner.bandwidth import disk_bandwidth

    found = disk_bandwidth(path)
    how = "direct" if found.direct else "through the page cache"
    device = "unknown" if found.device_bytes is None else format_size(found.device_bytes)
    return f"{found.rate / 1e9:.2f} GB/s, {how}; read {format_size(found.nbytes)}, device {device}"


def _sample_disk_reads() -> str:
    from headrace.planner.bandwidth import sample_file

    with sample_file(SAMPLE_MIB) as path:
        return _disk_reads(path)


def _link(gpu: Gpu) -> str:
    if gpu.problem:
        return "not measured"
    return f"{gpu_rates(gpu.ordinal).link / 1e9:.1f} GB/s"
