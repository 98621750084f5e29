"""From what a user types for a model to its opened files."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.checkpoint.gguf_files import gguf_models, open_gguf
from headrace.checkpoint.hub.names import HubName, parse_name
from headrace.checkpoint.other_tools import LM_STUDIO, OLLAMA, find_stored
from headrace.checkpoint.safetensors_files import CONFIG, INDEX, open_safetensors
from headrace.errors import ModelError


def hub_name(model: str | Path) -> HubName | None:
    """What exists here wins over a name on the hub."""
    if isinstance(model, Path) or os.path.exists(os.path.expanduser(model)):
        return None
    return parse_name(model)


def open_checkpoint(
    model: str | Path, before_download: Callable[[Checkpoint], None] | None = None
) -> Checkpoint:
    """Open a GGUF file, a folder, or a model by its name, reading only headers.

    `before_download` gets a hub model's headers, and may raise to spare the user its weights.
    """
    # Links stay unresolved: in the hub's cache, only the links are named like the shards.
    path = Path(os.path.expanduser(model)).absolute()
    try:
        if name := hub_name(model):
            from headrace.checkpoint.hub.model import HubModel  # its client is slow to import

            return HubModel(name).open(before_download)
        if str(model) and os.path.exists(path):
            return _open_path(path)
        if isinstance(model, str) and (stored := find_stored(model.strip())):
            if stored.refusal:
                raise ModelError(stored.refusal)
            return replace(_open_path(stored.path), name=stored.name)
    except OSError as error:
        raise ModelError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions."
        ) from error
    if str(model).startswith((OLLAMA, LM_STUDIO)):
        raise ModelError(f"There is no model {shown(model)}. `headrace list` shows what is stored.")
    raise ModelError(
        f"There is no model at {shown(str(model))}. Give a GGUF file, a safetensors folder, "
        "or a hub id such as owner/name or owner/name:Q4_K_M."
    )


def _open_path(path: Path) -> Checkpoint:
    if path.name in (CONFIG, INDEX):
        return open_safetensors(path.parent)
    if path.suffix == ".safetensors" and not path.is_dir():
        checkpoint = open_safetensors(path.parent)
        if path not in checkpoint.files:
            raise ModelError(
                f"{path} is not part of the model in its folder. "
                f"Give it a folder of its own, with its {CONFIG}."
            )
        return checkpoint
    if not path.is_dir():
        return open_gguf(path)
    names = os.listdir(path)
    models = gguf_models(names)
    if not models or any(name.endswith(".safetensors") for name in names):
        return open_safetensors(path.resolve())
    if len(models) > 1:
        raise ModelError(
            f"{path} holds several GGUF models, {shown(models)}. Give the path of one file."
        )
    return open_gguf(path / models[0])
