"""Trying a grammar in a process of its own before the server depends on it.

A few dozen characters can make llguidance take hundreds of megabytes. It also follows references
by recursion, so a few thousand rules that each name the next overflow its stack, which would end
the whole process. This file is also the child's program, and imports nothing of Headrace, so that
it starts quickly.
"""

import subprocess
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLParserLimits

_INTERPRETER_BYTES = 12 * 2**20
_STACK_BYTES = 4 * 2**20  # half of what a thread usually has
_CPU_SECONDS = 5
_WALL_SECONDS = 120


def limits(headroom: int = 1) -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=20_000,  # an object takes four for each optional property
        step_max_items=500_000,
        step_lexer_fuel=200_000 * headroom,
        verbose_errors=False,
    )


def survives(grammar: str, most_bytes: int) -> bool:
    """Whether compiling it stays within bounds. It may still be invalid."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__, str(most_bytes)],
            input=grammar.encode(),
            capture_output=True,
            timeout=_WALL_SECONDS,
            start_new_session=True,  # Ctrl-C is meant for the server, which lets requests finish
        )
    except subprocess.TimeoutExpired:
        return False
    return child.returncode == 0


def _compile(grammar: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits())
    matcher.deep_copy().compute_bitmask()


def _main() -> None:
    with suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        memory = _INTERPRETER_BYTES + _STACK_BYTES + int(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    from concurrent.futures import ThreadPoolExecutor

    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor().submit(_compile, sys.stdin.buffer.read().decode()).result()


if __name__ == "__main__":
    _main()
