"""From what a user types for a model to its opened files."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from headrace.checkpoint.adapted import adapter_folder, base_of, open_folder, with_adapter
from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.checkpoint.gguf_files import gguf_models, open_gguf
from headrace.checkpoint.hub.names import HubName, parse_name
from headrace.checkpoint.modelfile import Modelfile
from headrace.checkpoint.mtp_file import with_mtp_file
from headrace.checkpoint.other_tools import LM_STUDIO, OLLAMA, find_stored
from headrace.checkpoint.safetensors_files import CONFIG, INDEX
from headrace.errors import ModelError


def hub_name(model: str | Path) -> HubName | None:
    """What exists here wins over a name on the hub."""
    if isinstance(model, Path) or os.path.exists(os.path.expanduser(model)):
        return None
    return parse_name(model)


def open_checkpoint(
    model: str | Path,
    before_download: Callable[[Checkpoint], None] | None = None,
    lora: str | None = None,
) -> Checkpoint:
    """Open a GGUF file, a folder, or a model by its name, reading only headers.

    `before_download` gets a hub model's headers, and may raise to spare the user its weights.
    """
    base, adapter = base_and_adapter(model, lora)
    check = before_download and (lambda headers: before_download(with_adapter(headers, adapter)))
    if base == model:
        return with_adapter(with_mtp_file(_open_base(model, check)), adapter)
    try:
        checkpoint = with_mtp_file(_open_base(base, check))
    except ModelError as error:
        raise ModelError(
            f"{error} That is the base of the adapter {model}; to choose another release of it, "
            "name that as the model and give the adapter as --lora."
        ) from error
    return replace(with_adapter(checkpoint, adapter), name=Path(os.path.abspath(model)).name)


def base_and_adapter(model: str | Path, lora: str | None) -> tuple[str | Path, Path | None]:
    """An adapter's folder that is given as the model stands for its base."""
    if (folder := adapter_folder(model)) is None:
        return model, find_adapter(lora)
    if lora:
        raise ModelError(f"{model} is a LoRA adapter, and a model takes only one. Drop --lora.")
    return base_of(folder), folder


def find_adapter(lora: str | None) -> Path | None:
    """Its folder or GGUF file. One on the hub is downloaded."""
    if lora is None:
        return None
    if name := hub_name(lora):
        from headrace.checkpoint.hub.adapter import fetch_adapter  # its client is slow to import

        return fetch_adapter(name)
    if not (lora and os.path.exists(path := Path(os.path.expanduser(lora)).absolute())):
        raise ModelError(
            f"There is no LoRA adapter at {shown(lora)}. Give a PEFT folder or its hub id, or an "
            "adapter's GGUF file."
        )
    return adapter_folder(path) or path


def _open_base(
    model: str | Path, before_download: Callable[[Checkpoint], None] | None
) -> Checkpoint:
    # Links stay unresolved: in the hub's cache, only the links are named like the shards.
    path = Path(os.path.expanduser(model)).absolute()
    try:
        if name := hub_name(model):
            from headrace.checkpoint.hub.model import HubModel  # its client is slow to import

            return HubModel(name).open(before_download)
        if str(model) and os.path.exists(path):
            return _open_path(path)
        if isinstance(model, str) and (stored := find_stored(model.strip())):
            adapted = with_adapter(_open_path(stored.path), stored.layers.get("adapter"))
            return replace(adapted, name=stored.name, modelfile=Modelfile.read(stored.layers))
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
        return open_folder(path.parent)
    if path.suffix == ".safetensors" and not path.is_dir():
        checkpoint = open_folder(path.parent)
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
        return open_folder(path.resolve())
    if len(models) > 1:
        raise ModelError(
            f"{path} holds several GGUF models, {shown(models)}. Give the path of one file."
        )
    return open_gguf(path / models[0])
