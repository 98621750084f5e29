"""What a long prompt's prefill costs other requests, on any OpenAI-compatible servers."""

import asyncio
import secrets
import shlex
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Annotated

import numpy as np
import typer

from headrace.checkpoint import open_checkpoint
from headrace.cli.evidence import errors_are_invalid
from headrace.cli.options import tell
from headrace.errors import RequestError
from headrace.measure.gate.client import (
    Address,
    Completion,
    Server,
    ServerError,
    connect,
    parse_address,
)
from headrace.measure.gate.prompts import synthetic_prompts
from headrace.measure.tables import figure, table
from headrace.text import Tokenizer, load_text

SERVERS = "Each is a URL, or a command with {port} in it, and {model} if wanted."
START_SECONDS = 600


@dataclass(frozen=True)
class Work:
    tokenizer: Tokenizer
    long: int
    short: int
    reply: int
    rounds: int

    def prompt(self, length: int) -> list[int]:
        """A new number comes first, so that no prefix cache has it."""
        tag = self.tokenizer.encode(f"{secrets.randbelow(10**8):08}.\n")
        return (tag + synthetic_prompts(self.tokenizer, 1, length)[0])[:length]


async def ask(server: Server, prompt: list[int], reply: int = 1, delay: float = 0) -> Completion:
    await asyncio.sleep(delay)
    return await server.complete(prompt, reply, ignore_eos=True)


def first_token(completion: Completion) -> float:
    """When it came. A token may have no text."""
    return completion.arrivals[0] if completion.arrivals else completion.ended


def wait(completion: Completion) -> float:
    return first_token(completion) - completion.sent


def gaps_beside(stream: Completion, long: Completion) -> list[float]:
    """Only those that overlap the prefill: a long reply's other gaps would hide a few stalls."""
    gaps = [
        after - before
        for before, after in pairwise(stream.arrivals)
        if after > long.sent and before < first_token(long)
    ]
    if not gaps or first_token(stream) > long.sent:
        raise RequestError("the long prompt did not arrive during the reply; give a larger --reply")
    return gaps


async def measure(server: Server, work: Work) -> dict[str, float]:
    await ask(server, work.prompt(work.long), 8)  # brings the weights in
    long_alone = wait(await ask(server, work.prompt(work.long)))
    alone, beside, gaps_alone, gaps, slowed = [], [], [], [], []
    for turn in range(work.rounds):
        stream = await ask(server, work.prompt(work.short), work.reply)
        alone.append(wait(await ask(server, work.prompt(work.short))))
        gaps_alone += np.diff(stream.arrivals).tolist()

        # The rounds' arrivals are spread over the first three quarters of the prefill.
        delay = 0.75 * long_alone * (turn + 0.5) / work.rounds
        long, short = await asyncio.gather(
            ask(server, work.prompt(work.long)), ask(server, work.prompt(work.short), delay=delay)
        )
        if short.sent > first_token(long):
            raise RequestError("the long prompt ended before the short one; give a larger --long")
        beside.append(wait(short))

        delay = wait(stream) + 0.1 * (stream.ended - first_token(stream))
        stream, long = await asyncio.gather(
            ask(server, work.prompt(work.short), work.reply),
            ask(server, work.prompt(work.long), delay=delay),
        )
        gaps += gaps_beside(stream, long)
        slowed.append(wait(long))
    return {
        "Short prompt's first token alone, ms": 1000 * median(alone),
        "The same beside the long one, ms": 1000 * median(beside),
        "The same, as a multiple": median(beside) / median(alone),
        "The same at worst, as a multiple": max(beside) / median(alone),
        "Gap between tokens alone, p99, ms": 1000 * np.percentile(gaps_alone, 99),
        "Gap beside the long prompt, median, ms": 1000 * median(gaps),
        "The same, p99, ms": 1000 * np.percentile(gaps, 99),
        "Long prompt's first token alone, s": long_alone,
        "The same beside the reply, s": median(slowed),
    }


@asynccontextmanager
async def serving(given: str, model: str) -> AsyncIterator[Address]:
    if "{port}" not in given:
        yield parse_address(given)
        return
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    words = [word.replace("{port}", port).replace("{model}", model) for word in shlex.split(given)]
    address = Address(f"http://127.0.0.1:{port}")
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            if not await comes_up(address, process):
                log.seek(0)
                raise ServerError(f"{words[0]} did not start:", log.read()[-500:])
            yield address
        finally:
            process.terminate()


async def comes_up(address: Address, process: subprocess.Popen[bytes]) -> bool:
    """Some servers list their model while it is still loading, so this asks for a token."""
    with suppress(TimeoutError):
        async with asyncio.timeout(START_SECONDS):
            while process.poll() is None:
                with suppress(ServerError):
                    async with connect(address) as server:
                        await ask(server, [0])
                    return True
                await asyncio.sleep(0.5)
    return False


async def compare(servers: Sequence[str], model: str, work: Work) -> str:
    names, columns = [chr(ord("A") + index) for index in range(len(servers))], []
    for name, given in zip(names, servers, strict=True):
        tell(f"{name}: {given}")
        async with serving(given, model) as address, connect(address) as server:
            columns.append(await measure(server, work))
    rows = [(label, *(figure(column[label]) for column in columns)) for label in columns[0]]
    return table((f"{work.short:,} tokens beside {work.long:,}", *names), rows)


def main(
    model: Annotated[str, typer.Argument(help="The checkpoint that all serve.")],
    servers: Annotated[list[str], typer.Argument(help=SERVERS)],
    long: Annotated[int, typer.Option(help="Tokens in the long prompt.", min=16)] = 3000,
    short: Annotated[int, typer.Option(help="Tokens in the others.", min=16)] = 37,
    reply: Annotated[int, typer.Option(help="Tokens in the streamed reply.", min=16)] = 256,
    rounds: Annotated[int, typer.Option(help="Times to measure each figure.", min=1)] = 3,
) -> None:
    with errors_are_invalid():
        work = Work(load_text(open_checkpoint(model)).tokenizer, long, short, reply, rounds)
        print(asyncio.run(compare(servers, model, work)))


if __name__ == "__main__":
    typer.run(main)
