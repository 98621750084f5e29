"""Routing traces: which experts each layer asked for, as JSON Lines.

The first line names the format and describes the layers. Each list after it is one fetch:
[layer, clock, seconds, experts, heat], where `seconds` leaves out the waits for the disk. A last
object gives the disk's rate, if the run read from it.
"""

import io
import json
import logging
import time
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats, Ints
from headrace.checkpoint.expert_set import ExpertSet
from headrace.errors import RequestError
from headrace.experts.layout import LayerShape, shape_of
from headrace.platform.output_files import create_text

logger = logging.getLogger(__name__)

FORMAT = "headrace-routing-trace"
VERSION = 1
MOST_EXPERTS = 1 << 20  # in all layers; far above any model, and cheap to simulate
LONGEST_LINE = 16 << 20
REMEDY = "Record one with `headrace run MODEL PROMPT --trace FILE`."


@dataclass(frozen=True)
class Trace:
    """Fetch f asks `layers[f]`, an index into `shapes`, for experts[starts[f] : starts[f + 1]]."""

    shapes: list[LayerShape]
    expert_bytes: NDArray[np.int64]  # by layer
    slot_bytes: int  # that the recorded run had
    disk_rate: float | None  # in bytes per second
    layers: Ints
    clocks: NDArray[np.int64]
    seconds: NDArray[np.float64]
    starts: NDArray[np.int64]
    experts: Ints
    heat: Floats


class TraceWriter:
    """A trace is a by-product, so a write that fails ends the trace and not the run."""

    def __init__(self, path: Path, layers: Mapping[int, ExpertSet], slot_bytes: int) -> None:
        self._path = path
        self._file = create_text(path, "--trace")
        self._start = time.perf_counter()
        described = [
            {"layer": key, **shape_of(experts)._asdict(), "expert_bytes": experts.expert_bytes}
            for key, experts in layers.items()
        ]
        self._write(
            {"format": FORMAT, "version": VERSION, "slot_bytes": slot_bytes, "layers": described}
        )

    def record(self, layer: int, clock: int, experts: Ints, heat: Floats, waited: float) -> None:
        seconds = round(time.perf_counter() - self._start - waited, 6)
        self._write([int(layer), int(clock), seconds, experts.tolist(), heat.tolist()])

    def close(self, disk_rate: float | None) -> None:
        self._write({"disk_rate": disk_rate}, last=True)

    def _write(self, value: object, *, last: bool = False) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(json.dumps(value, separators=(",", ":")) + "\n")
            if last:
                self._file.close()
        except OSError as error:
            logger.warning("Tracing has stopped: cannot write %s: %s.", self._path, error.strerror)
            with suppress(OSError):
                self._file.close()


def read_trace(path: Path) -> Trace:
    """A trace that was cut off, as by a kill, is read up to its last whole line."""
    try:
        with path.open("rb") as stored:
            encoding = json.detect_encoding(stored.peek(4))
            return _read(path, _values(io.TextIOWrapper(stored, encoding, "replace")))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. {REMEDY}") from error


def _values(file: TextIO) -> Iterator[Any]:
    """Each line's value, or None where it is not JSON."""
    with file:
        while line := file.readline(LONGEST_LINE):
            if line.strip():
                try:
                    yield json.loads(line)
                except (ValueError, RecursionError):
                    yield None


def _read(path: Path, values: Iterator[Any]) -> Trace:
    header = next(values, None)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise RequestError(f"{path} is not a routing trace. {REMEDY}")
    if header.get("version") != VERSION:
        raise RequestError(f"{path} is not a version {VERSION} trace. Upgrade, or record it again.")
    try:
        trace = _assemble(header, values)
        _check(trace)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise RequestError(f"{path} is a damaged trace. {REMEDY}") from error
    if not len(trace.layers):
        raise RequestError(f"{path} holds no routing. {REMEDY}")
    return trace


def _assemble(header: dict[str, Any], rows: Iterator[Any]) -> Trace:
    described = header["layers"]
    index_of = {layer["layer"]: index for index, layer in enumerate(described)}
    layers, clocks, starts, experts = array("i"), array("q"), array("q", [0]), array("i")
    seconds, heat = array("d"), array("f")
    closing: Any = {}
    for row in rows:
        if not isinstance(row, list):
            closing = row or {}
            break
        key, clock, second, fetched, added = row
        if not fetched or len(fetched) != len(added):
            raise ValueError("experts and heat do not pair up")
        layers.append(index_of[key])
        clocks.append(clock)
        seconds.append(second)
        experts.extend(fetched)
        heat.extend(added)
        starts.append(len(experts))
    if any(True for _ in rows):
        raise ValueError("a line before the last is no fetch")
    return Trace(
        shapes=[LayerShape(int(layer["experts"]), int(layer["slot_size"])) for layer in described],
        expert_bytes=np.array([int(layer["expert_bytes"]) for layer in described], np.int64),
        slot_bytes=int(header["slot_bytes"]),
        disk_rate=float(closing["disk_rate"]) if closing.get("disk_rate") else None,
        layers=np.asarray(layers, np.int32),
        clocks=np.asarray(clocks, np.int64),
        seconds=np.asarray(seconds, np.float64),
        starts=np.asarray(starts, np.int64),
        experts=np.asarray(experts, np.int32),
        heat=np.asarray(heat, np.float32),
    )


def _check(trace: Trace) -> None:
    counts, sizes = np.array(trace.shapes, np.int64).T
    limits = counts[trace.layers].repeat(np.diff(trace.starts))
    checks = (
        min(counts.min(), sizes.min(), trace.expert_bytes.min()) > 0,
        sum(counts.tolist()) <= MOST_EXPERTS and sizes.max() < 1 << 40,
        ((trace.experts >= 0) & (trace.experts < limits)).all(),
        np.isfinite(trace.seconds).all(),
        trace.disk_rate is None or 1 <= trace.disk_rate < np.inf,
    )
    if not all(checks):
        raise ValueError("a figure is out of range")
