"""Whether work grows in proportion to its input, counted and not timed."""

import sys
import tracemalloc


def assert_linear(work, count):
    """`work(10 * count)` costs at most twelve times as much as `work(count)`."""
    work(count)  # imports and caches
    costs = _cost(work, count), _cost(work, 10 * count)
    assert all(tenfold <= 12 * usual for usual, tenfold in zip(*costs, strict=True)), costs


def _cost(work, count):
    """Calls made, and the most bytes held."""
    calls = 0

    def note(frame, event, argument):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(note)
    try:
        work(count)
        return calls, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
