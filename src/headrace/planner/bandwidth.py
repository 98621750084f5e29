"""Short measurements of how fast memory and disks are read. Rates are in bytes per second."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from headrace.backends.cpu.probe import decode_rate
from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.errors import RequestError
from headrace.experts.layout import least_slot_bytes
from headrace.experts.store import QUEUE_DEPTH, ExpertStore
from headrace.platform.disks import device_bytes_read, evict_from_page_cache
from headrace.sizes import KIB, MIB, format_size

MOST_EXPERTS = 4096  # sampled from a file
LEAST_BATCHES = 5


@dataclass(frozen=True)
class DiskRate:
    rate: float
    direct: bool  # if not, the page cache may have answered
    device_bytes: int | None  # what the device itself delivered
    nbytes: int


def memory_bandwidth(threads: int, nbytes: int) -> float:
    """As the simplest kernel reads it. `nbytes` should be far more than the caches hold."""
    return decode_rate(QuantType.F16, nbytes, threads).nbytes


def disk_bandwidth(
    path: Path,
    *,
    seconds: float = 1.0,
    part_bytes: int = 640 * KIB,
    at_once: int = 32,
    queue_depth: int = QUEUE_DEPTH,
) -> DiskRate:
    """Reads scattered ranges of any file through the store, as if they were experts.

    `at_once` of them are asked for together. No range is read twice. The rate is the median
    batch's, since one stall can outlast the whole measurement.
    """
    layers = {0: _scattered_experts(path, part_bytes)}
    count = len(layers[0])
    slot_bytes = least_slot_bytes(layers, at_once)
    store = ExpertStore(layers, slot_bytes, may_map=False, queue_depth=queue_depth)
    try:
        device_before, deadline = device_bytes_read(), time.perf_counter() + seconds
        rates, nbytes, reading = [], 0, 0.0
        for first in range(0, count, at_once):
            experts = np.arange(first, min(first + at_once, count), dtype=np.int32)
            for _ in store.fetch(0, experts, np.ones(len(experts), np.float32), first):
                pass
            nbytes_before, reading_before = nbytes, reading
            nbytes, reading = store.counters().disk_bytes, store.seconds().reading
            rates.append((nbytes - nbytes_before) / (reading - reading_before))
            if len(rates) >= LEAST_BATCHES and time.perf_counter() > deadline:
                break
        device_after = device_bytes_read()
        device = None if device_after is None else device_after - (device_before or 0)
        return DiskRate(median(rates), store.direct, device, nbytes)
    finally:
        store.close()


@contextmanager
def sample_file(mebibytes: int) -> Iterator[Path]:
    """A temporary one, on the disk that models are downloaded to."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE)
    folder = next(folder for folder in (cache, *cache.parents) if folder.is_dir())
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".headrace-sample-") as sample:
        for _ in range(mebibytes):
            sample.write(os.urandom(MIB))  # zeros could be compressed away
        sample.flush()
        evict_from_page_cache(Path(sample.name))
        yield Path(sample.name)


def _scattered_experts(path: Path, part_bytes: int) -> ExpertSet:
    places = path.stat().st_size // part_bytes
    if places < 3:
        least = format_size(3 * part_bytes, round_up=True)
        raise RequestError(f"{path} is too small to measure a disk with; name a file over {least}")
    count = min(places // 3, MOST_EXPERTS)
    offsets = np.random.default_rng().choice(places, (3, count), replace=False) * part_bytes
    gate, up, down = (
        [Tensor("", (part_bytes,), QuantType.FP8, Extent(path, at, part_bytes)) for at in row]
        for row in offsets.tolist()
    )
    return ExpertSet(gate, up, down)
