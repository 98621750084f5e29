"""Putting a model and its LoRA adapter together."""

import os
from dataclasses import replace
from pathlib import Path

from headrace.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_files, open_adapter
from headrace.checkpoint.container import Checkpoint, stamps_of
from headrace.checkpoint.safetensors_files import INDEX, open_safetensors, weights_in
from headrace.errors import ModelError


def with_adapter(checkpoint: Checkpoint, path: Path | None) -> Checkpoint:
    """Unchanged if there is no path, or if it has that adapter already."""
    if path is None:
        return checkpoint
    if own := checkpoint.adapter:
        if own.path.resolve() == path.resolve():
            return checkpoint
        raise ModelError(
            f"{checkpoint.name} has a LoRA adapter of its own, {own.path}, and a model takes only "
            f"one. Leave out {path}, or use the model's weights without the other."
        )
    stamps = stamps_of(adapter_files(path))
    try:
        adapter = open_adapter(path)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    return replace(
        checkpoint,
        files=(*checkpoint.files, *adapter.files),
        stamps={**checkpoint.stamps, **stamps},
        adapter=adapter,
    )


def open_folder(folder: Path) -> Checkpoint:
    """As in transformers, an adapter beside the weights is part of the model."""
    adapter = folder if (folder / ADAPTER_CONFIG).exists() else None
    return with_adapter(open_safetensors(folder), adapter)


def adapter_folder(given: str | Path) -> Path | None:
    """The folder that is named, or one of whose files is, if it holds an adapter and no model."""
    path = Path(os.path.expanduser(given)).absolute()
    folder = path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
    if not (str(given) and os.path.exists(folder / ADAPTER_CONFIG)):
        return None
    return None if weights_in(folder) or (folder / INDEX).exists() else folder


def base_of(folder: Path) -> str:
    """A relative path may start where training ran, which is often next to the adapter."""
    base = open_adapter(folder).base
    if base is None:
        raise ModelError(
            f"The LoRA adapter {folder} does not name its base model. Name that as the model, and "
            "give the adapter as --lora."
        )
    places = (start / os.path.expanduser(base) for start in (Path(), folder.parent, folder))
    return str(next(filter(os.path.exists, places), base))
