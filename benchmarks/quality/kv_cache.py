"""How far an 8-bit KV cache moves a model's predictions from those with a 16-bit one.

python -m benchmarks.quality.kv_cache MODEL [--file TEXT] [engine options]
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.textfiles import read_text
from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.engine import load
from headrace.measure.divergence import kl_divergence
from headrace.planner import EngineArgs
from headrace.text import load_text

PROSE = Path(__file__).with_name("prose.txt")


@with_engine_options
def main(
    model: ModelArgument, engine_args: EngineArgs, file: Path = PROSE, tokens: int = 512
) -> None:
    checkpoint = open_checkpoint(model)
    ids = load_text(checkpoint).tokenizer.encode(read_text(file))[:tokens]
    logits = []
    for kv_type in ("f16", "q8"):
        with load(
            checkpoint, replace(engine_args, kv_type=kv_type, context=len(ids)), tell
        ) as engine:
            logits.append(engine.logits(ids))
    divergences = list(map(kl_divergence, *logits))
    agreement = np.mean(logits[0].argmax(axis=1) == logits[1].argmax(axis=1))
    print(
        f"{len(ids)} tokens: mean KL {np.mean(divergences):.5f}, "
        f"median {np.median(divergences):.5f}, same likeliest token {agreement:.1%}"
    )


if __name__ == "__main__":
    typer.run(main)
