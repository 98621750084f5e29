"""Finding a synthetic model's files, or writing them for as long as they are needed."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from benchmarks.speed.cells import MODELS
from benchmarks.speed.processes import Runner, StepError
from benchmarks.synthetic.files import shard_paths, unfinished
from headrace.checkpoint import open_checkpoint
from headrace.models import build_model

FOLDER_MODELS = ("27b-nvfp4",)


class ModelFile(NamedTuple):
    path: Path
    weight_files: Sequence[Path]
    vocabulary: int
    layers: int

    @classmethod
    def open(cls, path: Path) -> Self:
        model = build_model(checkpoint := open_checkpoint(path))
        return cls(path, checkpoint.files, model.vocabulary_size, len(model.layers))


def file_name(model: str, mtp: bool) -> str:
    return f"{model}-mtp" if mtp else model


@contextmanager
def synthetic_model(
    model: str, mtp: bool, layers: int | None, folder: Path, keep: bool, runner: Runner
) -> Iterator[Path]:
    if not MODELS[model].is_synthetic:
        raise StepError(f"needs --file {model}=PATH")
    stem, shards = file_name(model, mtp) + (f"-{layers}" if layers else ""), MODELS[model].shards
    is_folder = model in FOLDER_MODELS
    target = folder / (stem if is_folder else f"{stem}.gguf")
    paths = [target] if is_folder else shard_paths(target, shards)
    # The generator writes this one last.
    if (target / "config.json" if is_folder else paths[0]).exists():
        yield paths[0]
        return
    options = [f"--shards={shards}", *["--mtp"] * mtp, *[f"--layers={layers}"] * bool(layers)]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        list(
            runner.lines(
                [sys.executable, "-m", "benchmarks.synthetic", model, target, *options], {}
            )
        )
        yield paths[0]
    finally:
        if not is_folder:
            for path in *map(unfinished, paths), *([] if keep else paths):
                path.unlink(missing_ok=True)
        elif target.exists() and not keep:
            shutil.rmtree(target)
