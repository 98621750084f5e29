"""Whole streamed replies from `headrace serve`, of whichever checkout this Python imports."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx

import headrace
from benchmarks.speed.cells import MODELS
from benchmarks.speed.jobs import HEADRACE_COMMAND, Job, Task, as_flags

SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string"}},
    "required": ["story"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "story", "schema": SCHEMA, "strict": True}}
TOOL = {"type": "function", "function": {"name": "tell", "parameters": SCHEMA, "strict": True}}
# A chat's streams all take one path through the walk, so a chat is only compared with a chat.
# They start some steps apart, or whichever happened to be in step would share all their experts.
CHATS_APART_SECONDS = 0.01
CHATS = {
    "chat": {},
    "schema": {"response_format": FORMAT},
    "tool": {"tools": [TOOL], "tool_choice": "required"},
}


@contextmanager
def serving(job: Job) -> Iterator[str]:
    """Yields the server's address."""
    own = ["--host=127.0.0.1", "--port=0", f"--max-sequences={job.sequences}"]
    options = [*own, *as_flags(job.options), *shlex.split(job.more_options)]
    command = [*HEADRACE_COMMAND, "serve", job.path, *options]
    with subprocess.Popen(command, stdout=sys.stderr, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if address := re.match(r"Serving .*(http://127\.0\.0\.1:\d+)", line):
                    break
            else:
                sys.exit(1)
            relay = threading.Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr))
            relay.start()
            yield address[1]
        finally:
            server.kill()
        relay.join()


def request_for(task: Task, prompt: list[int]) -> tuple[str, dict[str, Any]]:
    kind = task.row.request
    body = {"model": "local", "max_tokens": task.row.decode, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if kind in CHATS:
        messages = [{"role": "user", "content": "Tell a story."}]
        return "/v1/chat/completions", body | {"messages": messages} | CHATS[kind]
    settings = {
        "greedy": {},
        "sampled": MODELS[task.cell.model].sampling,
        "top-p": {"temperature": 1, "top_p": 0.95},
        "logprobs": {"logprobs": 5},
    }
    return "/v1/completions", body | {"prompt": prompt} | settings[kind]


def read_reply(client: httpx.Client, route: str, body: dict[str, Any], delay: float) -> None:
    time.sleep(delay)
    reply = client.post(route, json=body)
    events = re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)
    usage = (json.loads(events[-1]).get("usage") if events else None) or {}
    if usage.get("completion_tokens") != body["max_tokens"]:
        raise SystemExit(f"A reply of status {reply.status_code} ended in {reply.text[-200:]!r}")


def speed(client: httpx.Client, task: Task, prompts: list[list[int]]) -> float:
    apart = CHATS_APART_SECONDS * (task.row.request in CHATS)
    requests = [
        (*request_for(task, ids[: task.row.prompt]), index * apart)
        for index, ids in enumerate(prompts)
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        started = time.perf_counter()
        list(pool.map(lambda request: read_reply(client, *request), requests))
        return len(requests) * task.row.decode / (time.perf_counter() - started)


def main() -> None:
    job = Job.read()
    job.require_checkout(headrace.__file__)
    with (
        serving(job) as address,
        httpx.Client(base_url=address, timeout=None, trust_env=False) as client,
    ):
        for task in job.tasks:
            task.answer(decode_tok_s=[speed(client, task, prompts) for prompts in task.ids])


if __name__ == "__main__":
    main()
