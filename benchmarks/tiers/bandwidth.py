"""How much of the memory's or the disk's bandwidth a model's run uses.

    python -m benchmarks.tiers.bandwidth memory yardstick.gguf --options "--device cpu"
    python -m benchmarks.tiers.bandwidth disk yardstick.gguf --options "--vram 8GiB --ram 8GiB"

`memory` counts the weights that a decode step reads. `disk` empties the model's page cache first,
counts the experts that were read, and checks them against what the device delivered. The ceiling
is measured in the same process, as `headrace doctor` does. The last repeat is the one reported.
"""

import argparse
import json

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import load
from headrace.measure.timing import run_pass
from headrace.measure.traffic import GB, hit_rates, weight_bytes
from headrace.measure.workload import Workload
from headrace.planner.bandwidth import disk_bandwidth, memory_bandwidth
from headrace.platform.disks import device_bytes_read, evict_from_page_cache
from headrace.platform.memory import peak_resident_bytes
from headrace.sizes import GIB


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", choices=("memory", "disk"))
    parser.add_argument("model")
    parser.add_argument("--options", default="", help="engine options, as one string")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()

    checkpoint, work = open_checkpoint(args.model), Workload(args.prompt, args.decode)
    if args.source == "disk":
        for path in checkpoint.files:
            evict_from_page_cache(path)
    with load(checkpoint, parse_engine_options(args.options), tell) as engine:
        model, threads = engine.model, engine.plan.threads
        for repeat in range(args.repeats):
            before = device_bytes_read() or 0
            ids = work.ids(repeat, model.vocabulary_size)
            done = run_pass(engine, work, ids)
            delivered = (device_bytes_read() or 0) - before
        peak_gpu = engine.peak_gpu_bytes()
    timing = done.timing
    report = {
        "prefill_tok_s": work.prompt / timing.prefill_s,
        "decode_tok_s": work.decode / timing.decode_s,
        "peak_resident_gib": peak_resident_bytes() / GIB,
    }

    if args.source == "memory":
        ceiling = memory_bandwidth(threads, 2 * GIB)
        rates = {
            "decode": weight_bytes(model, work.decode, timing.decode_counters) / timing.decode_s
        }
    else:
        largest = max(checkpoint.files, key=lambda path: path.stat().st_size)
        ceiling = disk_bandwidth(largest).rate
        rates = {
            "prefill": timing.counters_at_decode_start.disk_bytes / timing.prefill_s,
            "decode": timing.decode_counters.disk_bytes / timing.decode_s,
        }
        report["experts_read_gb"] = timing.counters_at_decode_end.disk_bytes / GB
        report["device_delivered_gb"] = delivered / GB
    report["ceiling_gb_s"] = ceiling / GB
    for phase, rate in rates.items():
        report |= {f"{phase}_gb_s": rate / GB, f"{phase}_share": rate / ceiling}
    facts = {
        "threads": threads,
        "peak_gpu_gib": peak_gpu and round(peak_gpu / GIB, 3),
        "hit_rate": hit_rates(timing.decode_counters),
        "walked_ids_in_order": done.drawn[0][:-1] == ids[0][work.prompt :],
    }
    print(json.dumps({name: round(value, 3) for name, value in report.items()} | facts))


if __name__ == "__main__":
    main()
