#!/usr/bin/env python3
"""Time Headrace and llama.cpp on the CPU in turns, on one file with the same threads.

`memory` is for a model that fits in memory. `disk` starts a process that holds all but 8 GiB of
the memory, and empties the model's page cache before each turn. It needs Linux, and starves
everything else on the machine while it runs.

A turn is a new process that runs `--repeats` prompts. The first warms it up and is left out of
the medians. Each turn prints a JSON line, and the table comes last.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.platform.disks import evict_from_page_cache
from headrace.platform.memory import machine_memory, peak_resident_bytes

FIRST_ID, IDS_PER_REPEAT = 1024, 4700  # the prompts of llama_peer.py
CONTEXT = 2048
GIB = 1 << 30
SECTOR_BYTES = 512

HOLD_MEMORY = """
import sys
held = b"x" * int(sys.argv[1])
print(flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Work:
    prompt: int
    decode: int
    prefill_floor: float
    decode_floor: float
    ram: str | None = None
    free_bytes: int | None = None


WORKS = {
    "memory": Work(512, 64, prefill_floor=1.3, decode_floor=1.25),
    "disk": Work(128, 48, prefill_floor=2, decode_floor=2.5, ram="7GiB", free_bytes=8 * GIB),
}


def headrace_turn(model: Path, work: Work, threads: int, repeats: int) -> dict[str, Any]:
    from headrace import LLM

    runs, walked = [], True
    with LLM(model, device="cpu", ram=work.ram, threads=threads, context=CONTEXT) as llm:
        for repeat in range(repeats):
            start = FIRST_ID + IDS_PER_REPEAT * repeat
            end = start + work.prompt
            reply = llm.generate(
                range(start, end), max_tokens=work.decode + 1, temperature=0, ignore_eos=True
            )
            runs.append(reply.stats)
            walked &= list(reply.token_ids) == list(range(end, end + work.decode + 1))
    return {
        "prefill_tok_s": [round(run.prefill_tok_s, 2) for run in runs],
        "decode_tok_s": [round(run.decode_tok_s, 2) for run in runs],
        "prefill_bytes": [run.prefill_counters.disk_bytes for run in runs],
        "decode_bytes": [run.decode_counters.disk_bytes for run in runs],
        "walked_ids_in_order": walked,
    }


def device_bytes_read(path: Path) -> int | None:
    """The block device's own count, for all processes. None if the file is not on one."""
    device = path.stat().st_dev
    statistics_file = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    if not statistics_file.exists():
        return None
    return int(statistics_file.read_text().split()[2]) * SECTOR_BYTES


@contextmanager
def squeeze(free_bytes: int) -> Iterator[None]:
    held = max(0, machine_memory().available - free_bytes)
    command = [sys.executable, "-c", HOLD_MEMORY, str(held)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        print(
            json.dumps({"held_bytes": held, "free_bytes": machine_memory().available}), flush=True
        )
        yield
        if holder.poll() is not None:
            raise SystemExit("The process that held the memory died, so these figures are void.")


def take_turn(engine: str, args: argparse.Namespace, work: Work) -> dict[str, Any]:
    if engine == "headrace":
        command = [sys.executable, __file__, *sys.argv[1:], "--one-turn"]
    else:
        run = (
            f"prompt={work.prompt},decode={work.decode},context={CONTEXT},"
            f"threads={args.threads},repeats={args.repeats}"
        )
        command = [args.peer_python, Path(__file__).with_name("llama_peer.py"), args.model, run]
        command += ["--mmap"] if work.free_bytes else []
    if work.free_bytes:
        evict_from_page_cache(args.model)
    before = device_bytes_read(args.model)
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{engine} failed:\n{done.stderr[-2000:]}")
    read = None if before is None else device_bytes_read(args.model) - before
    turn = {"engine": engine, "device_bytes_read": read} | json.loads(done.stdout.splitlines()[-1])
    print(json.dumps(turn), flush=True)
    return turn


def print_table(turns: list[dict[str, Any]], work: Work) -> bool:
    """Returns whether both ratios reach their floors."""
    print("\n| Tokens/s | Headrace | llama.cpp | Ratio | Floor |\n|---|---:|---:|---:|---:|")
    reached = True
    for phase, floor in ("prefill", work.prefill_floor), ("decode", work.decode_floor):
        ours, theirs = (
            statistics.median(speed for turn in side for speed in turn[f"{phase}_tok_s"][1:])
            for side in (turns[0::2], turns[1::2])
        )
        print(f"| {phase} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} | {floor} |")
        reached &= ours >= floor * theirs
    return reached


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="has llama-cpp-python")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each engine")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one-turn", action="store_true", help="run Headrace alone, unsqueezed")
    args = parser.parse_args()
    work = WORKS[args.work]
    if args.one_turn:
        turn = headrace_turn(args.model, work, args.threads, args.repeats)
        print(json.dumps(turn | {"peak_resident_bytes": peak_resident_bytes()}))
        return
    if args.repeats < 2 or args.rounds < 1:
        parser.error("there must be a round, and a repeat after the one that warms up")
    if work.free_bytes and device_bytes_read(args.model) is None:
        parser.error(f"{args.model} is not on a block device")
    with squeeze(work.free_bytes) if work.free_bytes else nullcontext():
        engines = ["headrace", "llama.cpp"] * args.rounds
        turns = [take_turn(engine, args, work) for engine in engines]
    if not print_table(turns, work):
        raise SystemExit("A ratio is below its floor.")


if __name__ == "__main__":
    main()
