"""Finding the `mmproj` file that holds a GGUF model's vision tower."""

import os
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.gguf_files import folders_beside, gguf_models, model_stem, open_gguf
from headrace.errors import ModelError

T = TypeVar("T")

# No other's projector is worth downloading.
SEEING_ARCHITECTURES = "qwen35", "qwen35moe", "qwen4exp"

_QUANT = re.compile(r"[-._](UD-)?([IT]?Q\d|B?FP?(16|32)|(MX|NV)FP4).*", re.IGNORECASE)


def projectors(names: Iterable[str]) -> list[str]:
    """Those in 16 bits first: they are as trained, and the smallest that are."""
    found = (n for n in names if re.fullmatch(r"(?!\.)[^/]*mmproj[^/]*\.gguf", n, re.IGNORECASE))
    return sorted(found, key=lambda name: ("f16" not in name.lower(), name))


def read_projector(model: Checkpoint, read: Callable[[Checkpoint], T]) -> T:
    """`read` refuses one that does not fit. Since another model's may fit too, a projector must
    bear this model's name, or else be the only model's in its folder."""
    path = model.files[0]
    problem = ModelError(f"There is no mmproj file beside {path.name}; download it to that folder.")
    for folder in folders_beside(model):
        names = os.listdir(folder) if os.access(folder, os.R_OK) else []
        fitting: list[tuple[str, T]] = []
        for name in projectors(names):
            try:
                projector = open_gguf(folder / name)
                fitting.append((_name(projector), read(projector)))
            except ModelError as error:
                problem = error
        for owner, found in fitting:
            if owner and owner == _name(model):
                return found
        models = {_QUANT.sub("", model_stem(name)) for name in (*gguf_models(names), path.name)}
        if len(models) == len({owner for owner, _ in fitting}) == 1:
            return fitting[0][1]
        if fitting:
            problem = ModelError(
                f"It is not clear which model the mmproj files beside {path.name} belong to; "
                "give the model and its own a folder to themselves."
            )
    raise problem


def _name(checkpoint: Checkpoint) -> str:
    return str(checkpoint.metadata.get("general.name", ""))
