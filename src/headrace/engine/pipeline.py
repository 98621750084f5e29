"""Taking the parts of a prompt's pass through several devices, one part behind the other."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass


@dataclass(eq=False)
class Place:
    """Where one part is. A device works on one part at a time, and none overtakes another."""

    ahead: "Place | None"
    stage: int = 0  # that it runs in, or waits for
    held: float = 0  # the first stage that it has not given back
    done: float = 0.0  # the share of its stage's work

    @property
    def is_blocked(self) -> bool:
        return self.ahead is not None and self.ahead.held <= self.stage


Part = Callable[[Place], Generator[None, None, None]]


def pipelined(parts: Iterable[Part]) -> Iterator[None]:
    """Each part keeps its place up to date, and yields after a launch or when it is blocked.

    Only a few launches are queued on a GPU, so they are dealt out such that all stages end
    together, whatever their numbers of layers.
    """
    with ExitStack() as opened:
        running, place = {}, None
        for part in parts:
            place = Place(place)
            running[place] = opened.enter_context(closing(part(place)))
        while running:
            place = min(running, key=lambda each: (each.is_blocked, each.done))
            try:
                yield next(running[place])
            except StopIteration:
                place.held = math.inf
                del running[place]
