"""Short prompts, padded to a few lengths so that each one's launches are worked out only once.

Python takes longer over a short prompt's launches than a fast GPU takes over its kernels.
"""

from dataclasses import replace
from functools import partial

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.lowering import CacheLaunch, Launch
from headrace.backends.cuda.runtime import launcher
from headrace.backends.cuda.runtime.kernel import round_up
from headrace.backends.lowering import Program
from headrace.backends.placement import Capacity

# Products change their kernels only at multiples of this, so the padding changes no logit.
MULTIPLE = 32
LONGEST = 512


class ShortPrompts:
    """For a GPU that holds all its weights. On any other, launches follow the slots' state."""

    def __init__(self, capacity: Capacity) -> None:
        self._longest = min(LONGEST, capacity.chunk, capacity.pass_tokens)
        self._recorded: dict[tuple[int, int], list[launcher.Launch]] = {}

    def rows_for(self, tokens: int) -> int | None:
        """None if the prompt is not short."""
        rows = round_up(tokens, MULTIPLE)
        return rows if rows <= self._longest else None

    def launch(self, program: Program[Launch], batch: DeviceBatch, rows: int) -> None:
        """Operations with a cache see only the prompt's own rows. The others are fed zeros in the
        rest, since leavings that are not finite would take the products' slow path."""
        padded, padding = replace(batch, tokens=rows), rows - batch.tokens
        for kernel in program.kernels:
            if isinstance(kernel, CacheLaunch):
                kernel(batch)
                end = batch[kernel.output] + batch.tokens * kernel.row_bytes
                batch.launcher.zero(end, padding * kernel.row_bytes)
                continue
            if (key := (id(kernel), rows)) not in self._recorded:
                self._recorded[key] = batch.launcher.record(partial(kernel, padded))
            batch.launcher.repeat(self._recorded[key])
