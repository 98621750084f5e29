"""Write a model with a real one's shapes and encodings, and random weights. Prints its path.

    yardstick    Qwen3.6-35B-A3B UD-Q4_K_XL     22 GB
    flash-next   Qwen3.8-Flash-Next Q2_0        66 GB, of which 29 are n-grams
    gemma4       Gemma 4 26B-A4B Q4_K_M         17 GB
    gpt-oss      gpt-oss-120b MXFP4             63 GB
    27b          Qwen3.6-27B Q4_K               15 GB
    27b-nvfp4    Qwen3.6-27B NVFP4, a folder    21 GB
    2.4t         Qwen3.8-2.4T-A95B UD-Q1_0     389 GB

The files measure speed and memory, never quality. The first four route consecutive token ids as
a real model routes text; quote no hit rate from the others, and no speed from a file with holes.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.synthetic import flash_next, gemma4, gpt_oss, large_qwen, nvfp4, yardstick
from benchmarks.synthetic.files import shard_paths

# How each is built, and its layers.
MODELS = {
    "yardstick": (yardstick.model, yardstick.LAYERS),
    "flash-next": (flash_next.model, flash_next.LAYERS),
    "gemma4": (gemma4.model, gemma4.LAYERS),
    "gpt-oss": (gpt_oss.model, gpt_oss.LAYERS),
    "27b": (large_qwen.DENSE.model, large_qwen.DENSE.shape.layers),
    "27b-nvfp4": (nvfp4.model, large_qwen.DENSE.shape.layers),
    "2.4t": (large_qwen.LARGEST.model, large_qwen.LARGEST.shape.layers),
}
OPTIONAL_MTP = "yardstick", "27b", "2.4t"
HOLES = {"experts": "_exps.weight", "ngrams": flash_next.NGRAM_TABLE, "all": ""}  # names' endings


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.synthetic",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=Path, help="shards add their numbers to it")
    parser.add_argument("--layers", type=int, help="default: as many as the real model has")
    parser.add_argument("--mtp", action="store_true", help="add the multi-token prediction block")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument(
        "--holes", choices=HOLES, action="append", default=[], help="tensors to leave unwritten"
    )
    args = parser.parse_args()

    build, layers = MODELS[args.model]
    if args.layers is not None and not 1 <= args.layers <= layers:
        parser.error(f"--layers must be from 1 to {layers}")
    if args.shards < 1:
        parser.error("--shards must be 1 or more")
    if args.mtp and args.model not in OPTIONAL_MTP:
        parser.error(f"--mtp is for {', '.join(OPTIONAL_MTP)}")
    for path in *shard_paths(args.path, args.shards), args.path / "config.json":
        if path.is_file():  # it may be a real model's
            parser.error(f"{path} exists already; delete it, or give another path")
    options = {"mtp": args.mtp} if args.model in OPTIONAL_MTP else {}
    model = build(args.layers or layers, **options)
    hollow = tuple(HOLES[kind] for kind in args.holes)
    tensors = [  # a plan reads the rotary factors
        replace(t, make=None) if t.name.endswith(hollow) and not t.name.startswith("rope_") else t
        for t in model.tensors
    ]
    try:
        print(replace(model, tensors=tensors).write(args.path, args.shards))
    except OSError as error:
        sys.exit(f"Cannot write {args.path}: {error.strerror}.")


if __name__ == "__main__":
    main()
