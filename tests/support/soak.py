"""`headrace serve` on a small hybrid model, under a crowd of good, bad and impatient clients."""

import argparse
import asyncio
import base64
import json
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import PIL.Image

from headrace.sizes import MIB
from headrace.vision.decoding import DECODING_BYTES
from support.serving import PATIENCE, peak_bytes, serve_command, wait_for
from support.vision import SeeingModel, picture, saved

CLIENTS = 32
ROUNDS = 10
RAM = 200 * MIB + DECODING_BYTES
CONTEXT = 768  # too little for eight long requests, so some are preempted
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SYSTEMS = [letter * 90 for letter in "abc"]
MALFORMED = [b"", b'{"messages": [', b"\xff\xfe", b'{"messages": 7, "input": 7}', b"[" * 5000]
LARGE = [
    json.dumps(body, ensure_ascii=False).encode()
    for body in (
        {"prompt": "12,345,6.7\n" * 85_000},
        {"prompt": "水車小屋の川" * 170_000},
        {"prompt": [0.5] * 200_000},
        {"prompt": [[]] * 500_000},
        {"prompt": "a", "echo": "x" * 8 * MIB},
    )
]
PICTURES = [saved(picture(seed=n), kind) for n, kind in enumerate(["PNG", "JPEG", "WEBP", "GIF"])]
BAD_PICTURES = [
    *(file[: len(file) // 2] for file in PICTURES),
    b"<html>",
    saved(PIL.Image.new("1", (6000, 6000))),  # a small file of too many pixels
]
# How often each comes, and the statuses that it may get. Large bodies may crowd out any other.
MANNERS = {
    "patient": (120, {200, 429}),
    "slow": (6, {200, 429}),
    "leaves": (14, None),
    "cut off": (14, None),
    "malformed": (30, {400, 429}),
    "image": (3, {200, 429}),
    "bad image": (2, {400, 429}),
    "too long": (15, {400, 429}),
    "large": (1, {400, 413, 429}),
}
ENDINGS = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete")
ENDINGS += (b'"done":true', b'"stop":true')
COUNTS = (b'"usage":{', b'"eval_count":', b'"timings":{')


def some_request(draw):
    """A path, and a body that the server should accept."""
    question = "".join(draw.choices("abcdefgh é🙂", k=draw.choice([3, 3, 20, 20, 120])))
    system, ask = draw.choice(SYSTEMS), [{"role": "user", "content": question}]
    chat = {"messages": [{"role": "system", "content": system}, *ask]}
    tools = {"tools": [{"function": {"name": "f", "parameters": SCHEMA}}]}
    path, body = draw.choice(
        [
            ("/v1/chat/completions", chat | {"stop": ["w3"]}),
            ("/v1/chat/completions", chat | {"n": 3, "top_logprobs": 2}),
            ("/v1/chat/completions", chat | {"json_schema": SCHEMA}),
            ("/v1/chat/completions", {"messages": ask, "tool_choice": "required"} | tools),
            ("/v1/completions", {"prompt": question, "echo": True, "logprobs": 1, "n": 2}),
            ("/v1/completions", {"prompt": system + question, "presence_penalty": 1}),
            ("/v1/responses", {"instructions": system, "input": question}),
            ("/v1/responses", {"input": question, "cache_salt": str(draw.random())}),
            ("/v1/messages", {"system": system, "messages": ask}),
            ("/v1/messages", {"messages": ask, "tools": [{"name": "f", "input_schema": SCHEMA}]}),
            ("/api/chat", chat),
            ("/completion", {"prompt": question, "samplers": "kpt", "temperature": 0.7}),
        ]
    )
    (limit,) = draw.choices([1, 4, 16, 200], [40, 40, 19, 1])
    return path, body | {"max_tokens": limit, "stream": draw.random() < 0.5}


def showing(draw, file):
    """A path, and a body whose question is an image."""
    data = base64.b64encode(file).decode()
    url = f"data:image/png;base64,{data}"
    path, field, question = draw.choice(
        [
            ("/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": url}}),
            ("/v1/responses", "input", {"type": "input_image", "image_url": url}),
            (
                "/v1/messages",
                "messages",
                {"type": "image", "source": {"type": "base64", "data": data}},
            ),
            ("/api/chat", "messages", None),
        ]
    )
    message = {"content": [question]} if question else {"images": [data]}
    # The salt keeps the prefix cache from sparing the tower.
    body = {field: [{"role": "user"} | message], "cache_salt": str(draw.randrange(1000))}
    return path, body | {"max_tokens": 2, "stream": draw.random() < 0.5}


async def visit(port, seed, image=None):
    """One client's request. Returns how it behaved and its status, once that has been checked."""
    draw = random.Random(seed)
    path, body = some_request(draw)
    (manner,) = draw.choices(list(MANNERS), [weight for weight, _ in MANNERS.values()])
    manner = "image" if image else manner
    if manner in ("image", "bad image") or (manner == "leaves" and draw.random() < 0.05):
        file = image or draw.choice(BAD_PICTURES if manner == "bad image" else PICTURES)
        path, body = showing(draw, file + seed.encode())  # a file is decoded only if it is new
    if manner == "leaves":
        body |= {"max_tokens": CONTEXT, "ignore_eos": True}
    elif manner in ("too long", "large"):
        path, body = "/v1/completions", {"prompt": "x" * (CONTEXT + 1)}
    fixed = {"malformed": MALFORMED, "large": LARGE}.get(manner)
    payload = draw.choice(fixed) if fixed else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n"
    # A refusal may come before the whole body is sent, and closing then would reset the socket.
    request = (head + "Connection: close\r\n" * (manner != "large") + "\r\n").encode() + payload
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=256)
    try:
        writer.write(request[:-9] if manner == "cut off" else request)
        if (statuses := MANNERS[manner][1]) is None:
            await asyncio.sleep(draw.choice([0, 0.01, 0.1]))
            return manner, None
        async with asyncio.timeout(PATIENCE):
            answer = await reader.readline()
            await asyncio.sleep(0.3 * (manner == "slow"))
            answer += b"" if manner == "large" else await reader.read()
    finally:
        writer.transport.abort()
    status = int(answer.split()[1])
    answer = re.sub(rb"\r\n[0-9a-f]+\r\n", b"", answer)  # a chunk may end anywhere
    assert status in statuses, (seed, answer[-300:])
    if status == 200 and body["stream"]:
        assert any(ending in answer for ending in ENDINGS), (seed, answer[-300:])
        assert not re.search(rb'"error":[{"]', answer), (seed, answer[-300:])
    elif status == 200:
        assert any(counts in answer for counts in COUNTS), (seed, answer[-300:])
    return manner, status


async def crowd(port, seeds, images):
    outcomes, remaining = Counter(), iter(seeds)

    async def client():
        for seed in remaining:
            outcome = await visit(port, seed)
            outcomes[outcome] += 1

    shown = (visit(port, str(number), image) for number, image in enumerate(images))
    await asyncio.gather(*shown, *(client() for _ in range(CLIENTS)))
    return outcomes


def at_rest(server):
    """The server's metrics, once every page, state slot and byte for requests has come back."""
    held = [("headrace_sequences_running",), ("headrace_sequences_waiting",)]
    held += [("headrace_kv_pages", "active"), ("headrace_state_slots", "active")]
    held += [("headrace_request_bytes",)]

    def all_returned():
        metrics = server.metrics()
        return not any(metrics[key] for key in held)

    wait_for(all_returned)
    return server.metrics()


def soak(folder, requests, seed):
    lean = {"num_attention_heads": 2, "head_dim": 32, "mtp_num_hidden_layers": 0}
    model, log = SeeingModel(folder, **lean).gguf, folder / "log"
    largest = saved(PIL.Image.new("L", (5790, 5790)))
    options = ["--device", "cpu", "--threads", 1, "--context", CONTEXT, "--max-sequences", 8]
    options += ["--image-tokens", 4]
    outcomes, resident, started = Counter(), [], time.monotonic()
    with serve_command(log, model, *options, "--ram", RAM) as (process, server):
        port = urlsplit(server.url).port
        for payload in LARGE:  # so that the allocator's high water is not taken for growth
            assert server.http.post("/v1/completions", content=payload).status_code in (400, 413)
        for first in range(ROUNDS):
            seeds = (f"{seed}:{number}" for number in range(first, requests, ROUNDS))
            if first == ROUNDS // 2:  # until now, the room for decoding has had little to hold
                assert peak_bytes(process) <= RAM - DECODING_BYTES
            huge = first >= ROUNDS // 2 if requests >= 10_000 else first == ROUNDS // 2
            outcomes += asyncio.run(crowd(port, seeds, [largest + bytes(first)] * huge))
            metrics = at_rest(server)
            resident.append(metrics["process_resident_memory_bytes",] / MIB)
            elapsed = time.monotonic() - started
            print(
                f"{outcomes.total():,} requests, {elapsed:.0f} s, {resident[-1]:.1f} MiB",
                flush=True,
            )
        assert server.http.get("/health").status_code == 200
        peak = peak_bytes(process)

    preemptions = metrics["headrace_preemptions_total",]
    print(f"{dict(sorted(outcomes.items(), key=str))}")
    print(f"{preemptions:.0f} preemptions; peak {peak / MIB:.0f} MiB of --ram {RAM // MIB}MiB")
    statuses = {key[2] for key in metrics if key[0] == "headrace_http_responses_total"}
    assert statuses <= {"200", "400", "413", "429", "499"}
    assert metrics["headrace_failures_total",] == 0 and "Traceback" not in log.read_text()
    assert outcomes.total() == requests and outcomes["patient", 200] > 0.5 * requests
    assert outcomes["image", 200] and outcomes["bad image", 400]
    assert metrics["headrace_cached_tokens_total",] > 0
    assert preemptions > 0 or requests < 10_000  # a short soak may have none
    assert peak <= RAM
    # Freed memory goes back to the system only now and then, so compare late lows with early highs.
    assert min(resident[-3:]) - max(resident[2:5]) < 4, resident


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/soak.sh", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), **vars(parser.parse_args()))
