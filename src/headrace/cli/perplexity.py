"""`headrace perplexity`: a model's perplexity on a text, and its KL divergence from another."""

import json
import shutil
import tempfile
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Annotated, BinaryIO

import numpy as np
import typer

from headrace.arrays import Ints
from headrace.checkpoint import Checkpoint
from headrace.checkpoint.textfiles import read_text
from headrace.cli.columns import columns
from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.engine import load
from headrace.errors import RequestError
from headrace.frontend.progress import ProgressLine
from headrace.measure.perplexity import (
    STORED_TYPE,
    Divergence,
    Perplexity,
    Reference,
    RowReader,
    cut_windows,
    perplexity,
    scored_tokens,
)
from headrace.models import build_model
from headrace.planner import EngineArgs
from headrace.planner.preflight import open_to_run, require_runnable
from headrace.platform.folders import cache_folder
from headrace.sizes import format_size
from headrace.text import load_text

VERSION = 1
LEAST_TOKENS = 16


@with_engine_options
def command(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The text to predict.")],
    engine_args: EngineArgs,
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A more exact copy of the model, to give KL from."),
    ] = None,
    window: Annotated[int, typer.Option(help="Tokens read together.", min=LEAST_TOKENS)] = 512,
    max_windows: Annotated[
        int | None, typer.Option(help="Stop after this many. Default: the whole text.", min=1)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure perplexity on a text, and what a quantisation loses against a better one."""
    text = read_text(file, RequestError)
    engine_args = replace(engine_args, context=engine_args.context or window)
    checkpoint = open_to_run(model, engine_args)
    windows = _windows(checkpoint, text, window)[:max_windows]
    divergence = None
    if against is None:
        results = [(checkpoint.name, _measure(checkpoint, engine_args, windows, None))]
    else:
        other = open_to_run(against, engine_args)
        vocabulary = build_model(checkpoint).vocabulary_size
        same_ids = np.array_equal(windows, _windows(other, text, window)[:max_windows])
        if not same_ids or build_model(other).vocabulary_size != vocabulary:
            raise RequestError(
                f"{checkpoint.name} and {other.name} have different vocabularies. "
                "--against needs another quantisation of the same model."
            )
        require_runnable(checkpoint, engine_args)  # it is loaded second
        with _scratch(scored_tokens(windows) * vocabulary * STORED_TYPE.itemsize) as scratch:
            reference = Reference(scratch)
            theirs = _measure(other, engine_args, windows, reference.store)
            ours = _measure(checkpoint, engine_args, windows, reference.compare)
        results = [(checkpoint.name, ours), (other.name, theirs)]
        divergence = reference.divergence()
    print((_as_json if as_json else _as_text)(windows, results, divergence))


def _windows(checkpoint: Checkpoint, text: str, length: int) -> Ints:
    tokenizer = load_text(checkpoint).tokenizer
    ids = tokenizer.encode_guarded(tokenizer.guard(text))
    if len(ids) < LEAST_TOKENS:
        raise RequestError(f"The text has {len(ids)} tokens; give at least {LEAST_TOKENS}.")
    return cut_windows(
        ids if tokenizer.bos is None else [tokenizer.bos, *ids], length, tokenizer.bos
    )


def _scratch(nbytes: int) -> BinaryIO:
    """Not in the temporary folder, which is often kept in RAM."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise RequestError(
            f"The comparison needs {format_size(nbytes)} in {folder}, which has "
            f"{format_size(free)} free. Lower --max-windows, or set XDG_CACHE_HOME."
        )
    return tempfile.TemporaryFile(dir=folder)


def _measure(
    checkpoint: Checkpoint, engine_args: EngineArgs, windows: Ints, read_row: RowReader | None
) -> Perplexity:
    done = count(1)
    with (
        load(checkpoint, engine_args, tell, prompt_tokens=windows.shape[1]) as engine,
        ProgressLine() as line,
    ):
        line.show("Scoring", 0)
        return perplexity(
            engine, windows, read_row, lambda: line.show("Scoring", next(done) / len(windows))
        )


def _as_json(
    windows: Ints, results: list[tuple[str, Perplexity]], divergence: Divergence | None
) -> str:
    models = [
        {"model": name, "perplexity": found.value, "error": found.error} for name, found in results
    ]
    return json.dumps(
        {
            "version": VERSION,
            "tokens": scored_tokens(windows),
            **models[0],
            "against": models[1] | asdict(divergence) if divergence else None,
        }
    )


def _as_text(
    windows: Ints, results: list[tuple[str, Perplexity]], divergence: Divergence | None
) -> str:
    rows = [("Tokens scored", f"{scored_tokens(windows):,}", "")]
    rows += [("Perplexity", f"{one.value:.3f} ± {one.error:.3f}", name) for name, one in results]
    if divergence:
        rows += [
            ("Mean KL", f"{divergence.mean_kl:.5f}", ""),
            ("KL, 99th percentile", f"{divergence.p99_kl:.5f}", ""),
            ("Same top token", f"{divergence.same_top_token:.1%}", ""),
        ]
    return columns(rows)
