"""Speed on a GPU where RAM is smaller than the experts, with the disk's reads paced.

    python -m benchmarks.tiers.low_ram yardstick.gguf --baseline ../headrace-0.1.0 --trace run.trace

The file system must take direct reads and be faster than the pace, as tmpfs is from Linux 6.6 on.
With --trace, the same tokens run once on the CPU, unless that file exists already. Replaying them
gives the least that any cache as large as RAM's and the GPU's together could read.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import harmonic_mean, median
from typing import Any

from benchmarks.speed.jobs import HEADRACE_COMMAND
from headrace.experts.simulation import decode_fetches, replay
from headrace.experts.trace import read_trace
from headrace.measure.bench import warm
from headrace.measure.tables import figure, shares, table

COLUMNS = "Engine", "Prefill", "Decode", "Experts from", "MB read a token", "Peak RAM", "Peak GPU"


def bench(model: str, options: list[str], environment: dict[str, str]) -> dict[str, Any]:
    command = [*HEADRACE_COMMAND, "bench", model, "--json", *options]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def paced(folder: str, gb_s: float) -> dict[str, str]:
    source, library = Path(__file__).with_name("slow_disk.c"), f"{folder}/slow_disk.so"
    rate = f"-DBYTES_PER_SECOND={gb_s * 1e9}"
    subprocess.run(["cc", "-O1", "-shared", "-fPIC", rate, source, "-o", library], check=True)
    return {"LD_PRELOAD": library}


def row(name: str, result: dict[str, Any]) -> list[str]:
    speeds = [figure(median(warm(result[f"{phase}_tok_s"]))) for phase in ("prefill", "decode")]
    read = 1e3 * result["achieved_gb_s"]["disk"] / harmonic_mean(warm(result["decode_tok_s"]))
    peaks = [figure(result[f"peak_{memory}_bytes"], "bytes") for memory in ("ram", "vram")]
    return [name, *speeds, shares(result["hit_rate"]), figure(read), *peaks]


def megabytes_a_token(path: Path, slot_bytes: int, tokens: int, policy: str) -> float:
    """Over the last so many decoded tokens."""
    trace = read_trace(path)
    (decoding,) = decode_fetches(trace).nonzero()
    last = decoding[-tokens * len(trace.shapes) :]
    misses = replay(trace, slot_bytes, policy)[last]
    return misses @ trace.expert_bytes[trace.layers[last]].astype(float) / tokens / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--vram", default="8GiB")
    parser.add_argument("--ram", default="12GiB")
    parser.add_argument("--disk-gb-s", type=float, default=2.4)
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another built checkout")
    parser.add_argument("--trace", type=Path, metavar="FILE")
    args = parser.parse_args()
    budgets = ["--vram", args.vram, "--ram", args.ram, "--context", "32768"]
    with tempfile.TemporaryDirectory() as folder:
        slow = paced(folder, args.disk_gb_s)
        result = bench(args.model, budgets, slow)
        rows = [row("This checkout", result)]
        if args.baseline:
            paths = os.pathsep.join([str(args.baseline / "src"), *sys.path])
            rows.append(row("Baseline", bench(args.model, budgets, slow | {"PYTHONPATH": paths})))
    print(table(COLUMNS, rows), flush=True)
    if args.trace:
        if not args.trace.exists():
            bench(args.model, ["--trace", str(args.trace)], {})
        ram, vram = result["plan"]["ram"], result["plan"]["vram"]
        slot_bytes = ram["slots"] + vram["slots"] + vram["kv"]  # empty pages hold experts too
        tokens = result["decode"] * len(warm(result["decode_tok_s"]))
        for policy in "headrace", "optimal":
            read = megabytes_a_token(args.trace, slot_bytes, tokens, policy)
            print(f"One cache with the policy '{policy}' would read {figure(read)} MB a token.")


if __name__ == "__main__":
    main()
