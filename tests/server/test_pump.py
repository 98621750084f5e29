import asyncio

import pytest

from headrace.server.run import Pump


@pytest.mark.parametrize(
    ("streams", "spare_core", "rest"), [(1, True, 0.001), (32, True, 0.032), (1, False, 0.025)]
)
def test_tokens_wait_out_a_rest_that_grows_with_the_streams_but_an_ending_does_not(
    streams, spare_core, rest
):
    async def scenario():
        timers = []
        asyncio.get_running_loop().call_later = lambda *timer: timers.append(timer)
        pump, waiters = Pump(spare_core), [asyncio.Event() for _ in range(streams)]

        async def woken_by(urgent):
            for waiter in waiters:
                waiter.clear()
                pump.wake(waiter, urgent)
            await asyncio.sleep(0)
            return {waiter.is_set() for waiter in waiters}

        assert await woken_by(urgent=False) == {True}
        assert await woken_by(urgent=False) == {False}
        ((delay, end_rest),) = timers
        end_rest()
        assert delay == pytest.approx(rest) and all(waiter.is_set() for waiter in waiters)
        assert await woken_by(urgent=True) == {True}

    asyncio.run(scenario())
