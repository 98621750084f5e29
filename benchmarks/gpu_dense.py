#!/usr/bin/env python3
"""Decode a model that fits the GPU at several concurrencies, against the memory's bandwidth.

    python benchmarks/make_nvfp4_model.py nvfp4/ && python benchmarks/gpu_dense.py nvfp4/

The bandwidth is that of a copy on the GPU, counting bytes read and written. A step is credited
with every matrix but the embedding once, and with nothing for KV or recurrent state.
"""

import argparse

from headrace.backends.cuda.probe import gpu_rates
from headrace.checkpoint import open_checkpoint
from headrace.cli.options import tell
from headrace.engine import load
from headrace.experts.counters import TierCounters
from headrace.measure.bench import bench
from headrace.measure.tables import figure, table
from headrace.measure.traffic import weight_bytes
from headrace.measure.workload import Workload
from headrace.planner import EngineArgs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--decode", type=int, default=64)
    args = parser.parse_args()
    bandwidth = gpu_rates(0).memory
    engine_args = EngineArgs(device="cuda", sequences=max(args.sequences))
    with load(open_checkpoint(args.model), engine_args, tell) as engine:
        if engine.plan.host_layers or engine.plan.gpus[0].placement.moes:
            raise SystemExit("This needs a dense model that fits the GPU.")
        stored = weight_bytes(engine.model, 1, TierCounters())
        bench(engine, Workload(args.prompt, args.decode), 1)
        steps = {
            count: count
            / bench(engine, Workload(args.prompt, args.decode, count), 1).decode_tok_s[0]
            for count in args.sequences
        }
        resident, peak = engine.plan.vram.footprint.dense, engine.peak_gpu_bytes()
    first = steps[args.sequences[0]]
    rows = [
        [
            str(n),
            figure(n / s),
            figure(s * 1e3),
            f"{s / first:.2f}",
            f"{stored / s / bandwidth:.0%}",
        ]
        for n, s in steps.items()
    ]
    print(table(["Sequences", "tok/s", "Step, ms", "Against the first", "Of bandwidth"], rows))
    print(
        f"Bandwidth {bandwidth / 1e12:.2f} TB/s. Weights: {stored / 1e9:.2f} GB stored, "
        f"{resident / stored:.4f} times that resident. Peak GPU memory {figure(peak, 'bytes')}."
    )


if __name__ == "__main__":
    main()
