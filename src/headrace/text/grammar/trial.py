"""Trying a grammar in a process of its own before the server depends on it.

llguidance follows references by recursion, so a few thousand rules that each name the next
overflow its stack, which would end the whole process. This file is also the child's program, and
imports nothing of Headrace, so that it starts quickly.
"""

import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_TOO_SHORT_TO_HARM = 1024  # characters
_STACK_BYTES = 4 * 2**20  # half of what a thread usually has
_MEMORY_BYTES = 2**30
_CPU_SECONDS = 5
_WALL_SECONDS = 120


def survives(grammar: str) -> bool:
    """Whether compiling it stays within bounds. It may still be invalid."""
    if len(grammar) <= _TOO_SHORT_TO_HARM:
        return True
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__],
            input=grammar.encode(),
            capture_output=True,
            timeout=_WALL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return child.returncode == 0


def _compile(grammar: str) -> None:
    if not LLMatcher.validate_grammar(grammar):
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _main() -> None:
    with suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()


if __name__ == "__main__":
    _main()
