import asyncio

import pytest

from headrace.server import run


@pytest.mark.parametrize(
    ("streams", "spare_core", "rest", "longest"),
    [(1, True, 0.001, 0.003), (32, True, 0.016, 0.032), (1, False, 0.025, 0.025)],
)
def test_tokens_wait_out_a_rest_that_grows_with_the_streams_but_an_ending_does_not(
    monkeypatch, streams, spare_core, rest, longest
):
    async def scenario():
        timers = []
        asyncio.get_running_loop().call_later = lambda *timer: timers.append(timer)
        pump, waiters = run.Pump(spare_core), [asyncio.Event() for _ in range(streams)]

        async def woken_at(time, urgent=False):
            monkeypatch.setattr(run, "perf_counter", lambda: time)
            for waiter in waiters:
                waiter.clear()
                pump.wake(waiter, urgent)
            await asyncio.sleep(0)
            return {waiter.is_set() for waiter in waiters}

        assert await woken_at(0) == {True}
        assert await woken_at(0.9 * rest) == {False}
        assert await woken_at(rest) == {True}
        assert await woken_at(rest) == {False}
        delay, end_rest = timers[-1]
        end_rest()
        assert delay == pytest.approx(longest) and all(waiter.is_set() for waiter in waiters)
        assert await woken_at(rest, urgent=True) == {True}

    asyncio.run(scenario())
