"""The native half of this package; its source is in native/store."""

from collections.abc import Iterator, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes, Floats, Ints

MAILBOX_BYTES: int
ON_GPU: float

class LayerSource:
    def __init__(
        self, key: int, part_bytes: Sequence[int], files: Sequence[int], offsets: Sequence[int]
    ) -> None: ...

class Store:
    def __init__(
        self,
        paths: Sequence[bytes],
        layers: Sequence[LayerSource],
        classes: Sequence[tuple[int, int]],
        map: bool,
        direct: bool,
        queue_depth: int,
        half_life: float,
    ) -> None: ...
    def fetch(
        self, layer: int, experts: Ints, heat: Floats, clock: int, in_order: bool, /
    ) -> Iterator[tuple[Ints, NDArray[np.uint64]]]: ...
    def prefetch(self, layer: int, experts: Ints, /) -> None: ...
    def addresses(self, layer: int, /) -> NDArray[np.uint64]: ...
    def residency(self, layer: int, /) -> Bytes: ...
    def counters(self) -> tuple[int, int, int]: ...
    def seconds(self) -> tuple[float, float]: ...
    def set_counts(
        self, layer: int, experts: Ints, counts: NDArray[np.float64], clock: int, /
    ) -> None: ...
    def set_floors(self, layer: int, floors: NDArray[np.float64], /) -> None: ...
    def forget_demoted(self) -> None: ...
    def assume_resident(self) -> None: ...
    def mapped(self) -> bool: ...
    def direct(self) -> bool: ...
    def wave(self) -> int: ...
    def regions(self) -> list[tuple[int, int]]: ...
    def close(self) -> None: ...

class Lease:
    def hold(self, layer: int, expert: int, /) -> list[int]: ...
    def demote(self, layer: int, expert: int, /) -> tuple[int, int]: ...
    def end(self) -> None: ...

class MailboxServer:
    def __init__(
        self,
        store: Store,
        mailbox: int,
        computer: object | None,
        inputs: int,
        outputs: int,
        pinned: Sequence[tuple[int, int, int]],
        bounce: tuple[int, int, int],
    ) -> None: ...
    def lease(self, reserve: int, /) -> Lease:
        """For a transfer that bypasses the mailbox; see native/store/lease.h."""
    def wake(self) -> None:
        """Watch the mailbox, which keeps one core busy until `rest`."""
    def rest(self) -> None: ...
    def raise_failure(self) -> None:
        """Raise the first InferenceError since the last call, and clear the `failed` flag."""
    def abandon(self) -> None:
        """The GPU is idle and has given up on what it posted, so no failure of that is raised."""
    def close(self) -> None: ...

class Policy(Enum):
    FADING_COUNTS = 0
    LEAST_RECENT = 1
    CLAIRVOYANT = 2

def replay(
    layers: Ints,
    clocks: NDArray[np.int64],
    starts: NDArray[np.int64],
    experts: Ints,
    heat: Floats,
    shapes: Sequence[tuple[int, int]],
    classes: Sequence[tuple[int, int]],
    policy: Policy,
    half_life: float,
    /,
) -> Ints: ...
