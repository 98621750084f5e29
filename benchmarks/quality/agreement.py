"""Compare the GPU's logits with the CPU's, in a prompt and in steps, on a model too large for the
tests. Prints the median and the 95th percentile of the tokens' relative errors. The exit status is
1 if a median exceeds 0.03, or a percentile four times that.
"""

import argparse
import sys
from dataclasses import replace

import numpy as np

from headrace.arrays import Floats
from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import load
from headrace.measure.timing import run_pass
from headrace.measure.workload import Workload

BOUNDS = 0.03, 0.12


def logits(model: str, workload: Workload, device: str, options: str) -> tuple[Floats, Floats]:
    engine_args = replace(parse_engine_options(options), device=device, context=1024)
    with load(open_checkpoint(model), engine_args, tell) as engine:
        ids, steps = workload.ids(0, engine.model.vocabulary_size), []
        run_pass(engine, workload, ids, read_logits=lambda *of: steps.append(of[2]))
        return engine.logits(ids[0][: workload.prompt]), np.stack(steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cpu", default="", help="engine options, as one string")
    parser.add_argument("--gpu", default="", help="engine options, as one string")
    parser.add_argument("--prompt", type=int, default=64)
    parser.add_argument("--decode", type=int, default=16)
    args = parser.parse_args()
    workload, agrees = Workload(args.prompt, args.decode), True
    on_gpu = logits(args.model, workload, "cuda", args.gpu)
    on_cpu = logits(args.model, workload, "cpu", args.cpu)
    for name, found, expected in zip(("prompt", "steps"), on_gpu, on_cpu, strict=True):
        errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        quantiles = np.quantile(errors, (0.5, 0.95))
        print(f"{name}: median {quantiles[0]:.4f}, 95th percentile {quantiles[1]:.4f}")
        agrees &= bool((quantiles <= BOUNDS).all())
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
