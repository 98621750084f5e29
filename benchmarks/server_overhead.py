"""Decode speed through HTTP, as a share of the engine's own.

    python benchmarks/server_overhead.py MODEL --streams 1 32 --engine "--context 16384"

One loaded engine serves both sides in alternating rounds. The library's side submits token ids to
the engine directly and produces no text. The HTTP side streams /v1/completions to a client in
another process. Both time from the first token of any stream to the end of the last stream.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from queue import SimpleQueue

PROMPT_TOKENS = 8


async def read_stream(port, prompt, tokens):
    """When its first chunk came, and when its last did."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"cache_prompt": False, "stream": True, "stream_options": {"include_usage": True}}
    payload = json.dumps(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
    writer.write(f"{head}\r\nContent-Length: {len(payload)}\r\n\r\n{payload}".encode())
    first, chunk = None, {}
    while (line := await reader.readline()) and not line.startswith(b"data: [DONE]"):
        if line.startswith(b"data: "):
            first, chunk = first or time.perf_counter(), json.loads(line.removeprefix(b"data: "))
    last = time.perf_counter()
    writer.close()
    if chunk.get("usage", {}).get("completion_tokens") != tokens:
        raise RuntimeError(f"a stream did not deliver {tokens} tokens; it ended with {chunk}")
    return first, last


def seconds_through_http(port, prompts, tokens):
    async def read_all():
        return await asyncio.gather(*(read_stream(port, prompt, tokens) for prompt in prompts))

    firsts, lasts = zip(*asyncio.run(read_all()), strict=True)
    return max(lasts) - min(firsts)


def seconds_in_library(engine, prompts, tokens):
    from headrace.engine.requests import Failed, Finished, Request, Token

    times, endings = [], SimpleQueue()

    def listen(event):
        if isinstance(event, Token):
            times.append(event.time)
        elif isinstance(event, Finished | Failed):
            endings.put(event)

    engine.submit_all((Request(ids, max_tokens=tokens, reuse=False), listen) for ids in prompts)
    ended = [endings.get() for _ in prompts]
    if len(times) != tokens * len(prompts):
        raise RuntimeError(f"the engine did not deliver every token: {ended[0]}")
    return times[-1] - times[0]


def compare(sides, prompts, tokens, rounds):
    speeds = {name: [] for name in sides}
    for index in range(rounds + 1):
        for name in sorted(sides, reverse=index % 2 == 1):
            speed = (tokens - 1) * len(prompts) / sides[name](prompts, tokens)
            if index:  # the first round warms the caches
                speeds[name].append(round(speed, 1))
    shares = [http / own for http, own in zip(speeds["http"], speeds["library"], strict=True)]
    return {"streams": len(prompts), "share": round(statistics.median(shares), 3), "tok_s": speeds}


def measure(engine, text, stream_counts, tokens, rounds):
    """Yields a result for each number of streams."""
    # Imported here so that the client's process stays small.
    from headrace.measure.workload import Workload
    from headrace.server.app import http_server
    from headrace.server.http.listening import bind
    from headrace.server.service import Service
    from headrace.server.settings import Settings

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
        bind("127.0.0.1", 0) as listener,
    ):
        port = listener.getsockname()[1]
        server = http_server(Service(engine, text, "measured", Settings()))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        sides = {
            "library": lambda *work: seconds_in_library(engine, *work),
            "http": lambda *work: client.submit(seconds_through_http, port, *work).result(),
        }
        for streams in stream_counts:
            prompts = Workload(PROMPT_TOKENS, 0, streams).ids(0, engine.model.vocabulary_size)
            yield compare(sides, prompts, tokens, rounds)
        server.should_exit = True
        thread.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--engine", default="", help="engine options, as one string")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=256, help="for each stream")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--least", type=float, default=0, help="exit 1 below this share")
    options = parser.parse_args()

    from headrace.checkpoint import open_checkpoint
    from headrace.cli.options import parse_engine_options, tell
    from headrace.engine import load
    from headrace.text import load_text

    checkpoint = open_checkpoint(options.model)
    text = load_text(checkpoint)
    engine_args = replace(parse_engine_options(options.engine), sequences=max(options.streams))
    shares = []
    with load(checkpoint, engine_args, tell) as engine:
        for result in measure(engine, text, options.streams, options.tokens, options.rounds):
            print(json.dumps(result), flush=True)
            shares.append(result["share"])
    sys.exit(min(shares) < options.least)


if __name__ == "__main__":
    main()
