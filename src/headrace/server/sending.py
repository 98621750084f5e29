"""Sending a run's events to a client, streamed or whole."""

import asyncio
from collections.abc import Iterable
from time import monotonic

from starlette.types import Send

from headrace.frontend.events import Answer, Scored
from headrace.server.allowance import Lease
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import batched, send_json
from headrace.server.run import Run
from headrace.server.writer import Writer

_KEPT_EVENT_BYTES = 16


async def send_whole(send: Send, run: Run, writer: Writer, lease: Lease) -> None:
    """Raises the run's failure, before anything is sent."""
    answers = [Answer() for _ in run.choices]
    scores = run.choices[0].request.logprobs
    token_bytes = _KEPT_EVENT_BYTES + (0 if scores is None else Scored.nbytes(scores))
    while not run.finished:
        for choice, event in await run.next_events():
            answers[choice].add(event)
        lease.resize(token_bytes * sum(choice.usage.output_tokens for choice in run.choices))
    await send_json(send, writer.whole(answers, run.usage))


async def send_stream(send: Send, run: Run, writer: Writer, keep_alive_seconds: float) -> None:
    loop, sent_at = asyncio.get_running_loop(), monotonic()

    async def put(texts: Iterable[str]) -> None:
        nonlocal sent_at
        for count, data in enumerate(batched(texts)):
            if count:
                await asyncio.sleep(0)
            # This is called only if `send` has to wait, which is when the client is not reading.
            # Unlike `call_soon`, a timer that is cancelled costs no turn of the loop.
            pausing = loop.call_later(0, run.pause)
            await send({"type": "http.response.body", "body": data, "more_body": True})
            pausing.cancel()
            run.resume()
            sent_at = monotonic()

    async def interrupt_regularly() -> None:
        while True:
            await asyncio.sleep(keep_alive_seconds / 2)
            run.interrupt()

    headers = [
        (b"content-type", writer.stream_type.encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    ticker = asyncio.create_task(interrupt_regularly())
    try:
        await put([writer.begin(run.usage)])
        while not run.finished:
            await put(writer.write(*pair) for pair in await run.next_events())
            if monotonic() - sent_at >= keep_alive_seconds / 2 and not run.finished:
                await put([writer.keep_alive()])
        last = writer.end(run.usage)
    except ApiError as error:
        last = writer.fail(error.with_traceback(None))  # which would keep the run in a cycle
    finally:
        ticker.cancel()
    await send({"type": "http.response.body", "body": last.encode()})
