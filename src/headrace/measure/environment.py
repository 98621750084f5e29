"""What a measurement was made with: the model's fingerprint, software and hardware."""

import hashlib
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from shlex import join

import headrace
from headrace.backends.cpu import kernel_variant
from headrace.checkpoint import Checkpoint
from headrace.measure.records import Record
from headrace.measure.scrub import scrub
from headrace.platform.gpus import find_gpu
from headrace.platform.memory import machine_memory
from headrace.platform.processors import processor_name, usable_processors
from headrace.sizes import KIB, format_size

_PACKAGES = ("headrace", "numpy", "triton")
_SOURCE_SUFFIXES = (".py", ".h", ".cuh", ".so")
_SAMPLES, _SAMPLE_BYTES = 256, 64 * KIB


@dataclass(frozen=True)
class Fingerprint(Record):
    name: str
    nbytes: int
    sampled_sha256: str

    def __str__(self) -> str:
        return f"{self.name}, {format_size(self.nbytes)}, fingerprint {self.sampled_sha256[:12]}"


@dataclass(frozen=True)
class Environment(Record):
    command: str
    date: str
    versions: dict[str, str]
    hardware: dict[str, str]


def fingerprint(checkpoint: Checkpoint) -> Fingerprint:
    """Hash each weight file's size and 16 MiB spread evenly over it. Names play no part."""
    digest, total = hashlib.sha256(), 0
    for path in checkpoint.files:
        size = path.stat().st_size
        total += size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return Fingerprint(scrub(checkpoint.name), total, digest.hexdigest())


def describe_environment() -> Environment:
    versions = {"python": platform.python_version(), "headrace code": _code_digest()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    gpu = find_gpu()
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "CPU": f"{usable_processors().logical} x {processor_name()} ({kernel_variant()})",
        "RAM": format_size(machine_memory().total),
        "GPU": f"{gpu.name}, {format_size(gpu.total_bytes)}" if gpu and gpu.total_bytes else "none",
    }
    command = scrub(join(["headrace", *sys.argv[1:]]))
    return Environment(command, datetime.now(UTC).date().isoformat(), versions, hardware)


def _code_digest() -> str:
    """Tells apart two states of a checkout, which share a version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(headrace.__file__).parent.rglob("*")):
        if path.suffix in _SOURCE_SUFFIXES:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
