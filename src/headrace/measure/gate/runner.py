"""Driving the two servers through a gate's schedule."""

import asyncio
import random
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from headrace.measure.controls import watch
from headrace.measure.experiment import carry_out
from headrace.measure.gate.client import Address, Server, ServerError, connect
from headrace.measure.gate.goldens import answer
from headrace.measure.gate.judge import Gate
from headrace.measure.gate.records import Exchange, GateRun
from headrace.measure.schedule import Arm, Slot
from headrace.measure.scrub import scrub
from headrace.measure.summary import Summary
from headrace.text import Tokenizer


class _Driver:
    def __init__(
        self,
        gate: Gate,
        prompts: list[list[int]],
        addresses: Mapping[Arm, Address],
        tokenizer: Tokenizer,
        tell: Callable[[str], None],
    ) -> None:
        self._gate = gate
        self._prompts = prompts
        self._tell = tell
        self._addresses = addresses
        self._tokenizer = tokenizer
        self._salt = secrets.token_hex(8)
        self._attempts: Counter[Slot] = Counter()

    def make_run(self, slot: Slot) -> tuple[GateRun, str]:
        self._attempts[slot] += 1
        answers: list[list[str]] = []
        exchanges: list[Exchange] = []
        (server, error), controls = watch(
            lambda: asyncio.run(self._visit(slot, answers, exchanges)), owns_the_work=False
        )
        return GateRun(slot, controls, error, server, answers, exchanges), ""

    async def _visit(
        self, slot: Slot, answers: list[list[str]], exchanges: list[Exchange]
    ) -> tuple[str, str | None]:
        """Fill the lists, which keep what was finished; return the server's name and any error."""
        address, goldens = self._addresses[slot.arm], self._gate.tokens.goldens
        try:
            async with connect(address) as server:
                if slot.stage != "check":
                    await self._closed_loop(server, slot, exchanges)
                elif goldens:
                    for golden in goldens.cases:
                        answers.append(await answer(server, golden))
        except ServerError as error:
            whole = scrub(str(error), address.api_key)
            if not (error.quoted and self._gate.tokens.withheld):
                return "", whole
            self._tell(whole)
            return "", f"{error.fault} (its words are withheld: they may quote a prompt)"
        return scrub(server.description, address.api_key), None

    async def _closed_loop(self, server: Server, slot: Slot, exchanges: list[Exchange]) -> None:
        """Each client sends its next request as soon as its last one has ended."""
        load = self._gate.plan.load
        clients = load.concurrency[slot.case]
        requests = iter(list(self._requests(slot, self._gate.request_count(slot))))
        origin = time.perf_counter()

        async def client() -> None:
            for tag, prompt in requests:
                reply = await server.complete(prompt, load.decode, ignore_eos=True)
                if reply.prompt_tokens is None or reply.completion_tokens is None:
                    raise ServerError("the server does not count tokens in streamed replies")
                moments = reply.sent, *reply.arrivals, reply.ended or reply.sent
                sent, *arrivals, ended = (round(moment - origin, 6) for moment in moments)
                counts = reply.prompt_tokens, reply.cached_tokens, reply.completion_tokens
                exchanges.append(Exchange(tag, len(prompt), sent, arrivals, ended, *counts))

        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _requests(self, slot: Slot, count: int) -> Iterator[tuple[list[int], list[int]]]:
        """A number goes before each prompt: the same for both arms, and new to any prefix cache."""
        numbers = random.Random(f"{self._salt} {replace(slot, arm='A')!r} {self._attempts[slot]}")
        prompts = self._prompts
        for index in range(count):
            tag = self._tokenizer.encode(f"{numbers.randrange(10**8):08}.\n")
            yield tag, (tag + prompts[index % len(prompts)])[: self._gate.plan.load.prompt]


def run_gate(
    gate: Gate,
    prompts: list[list[int]],
    addresses: Mapping[Arm, Address],
    tokenizer: Tokenizer,
    folder: Path,
    tell: Callable[[str], None],
) -> Summary:
    return carry_out(
        gate, _Driver(gate, prompts, addresses, tokenizer, tell).make_run, folder, tell
    )
