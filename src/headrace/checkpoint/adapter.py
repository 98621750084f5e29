"""A LoRA adapter's headers: a folder that PEFT saved, or llama.cpp's GGUF of one."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.damage import shown
from headrace.checkpoint.gguf_header import read_gguf_header
from headrace.checkpoint.recipe import Recipe
from headrace.checkpoint.safetensors_header import read_safetensors_header
from headrace.checkpoint.scaled import join_entries
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.textfiles import read_json_object
from headrace.errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_IT = "Merge it into the weights, as PEFT's merge_and_unload does."

# PEFT's settings that are read here, that the tensors show, or that only training uses. Any other
# that is switched on is a variant of LoRA, with maths of its own.
_PLAIN_SETTINGS = re.compile(
    r"""r | lora_(alpha|dropout) | use_rslora | (rank|alpha|layers)_pattern | layers_to_transform
    | (target|exclude)_modules | base_model_name_or_path | revision | task_type | inference_mode
    | auto_mapping | peft_version | megatron_core | qalora_group_size | (eva|runtime)_config
    | ensure_weight_tying | unsloth.*""",
    re.VERBOSE,
)
# The other ways to initialise an adapter change its base's weights, or its own maths.
_PLAIN_VALUES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight|(.+)\.weight\.lora_([ab])")
# PEFT saves a copy of a head that it adapts, which is the base's own.
_FROZEN_COPY = re.compile(r".*\blm_head\.base_layer\.weight")


class Update(NamedTuple):
    """Adds `scale * b @ a` to a matrix."""

    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    path: Path  # the folder, or the GGUF file
    files: tuple[Path, ...]
    updates: Mapping[str, Update] = field(repr=False)  # by module, as its container names them
    architecture: str | None = None  # GGUF's; None for PEFT
    base: str | None = None  # the model that it was trained on, if it says

    @property
    def is_gguf(self) -> bool:
        return self.architecture is not None


def adapter_files(path: Path) -> tuple[Path, ...]:
    return (path / ADAPTER_WEIGHTS, path / ADAPTER_CONFIG) if path.is_dir() else (path,)


def open_adapter(path: Path) -> Adapter:
    return _open_peft(path) if path.is_dir() else _open_gguf(path)


def _open_peft(folder: Path) -> Adapter:
    weights, source = files = adapter_files(folder)
    if not source.exists():
        raise ModelError(f"{folder} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved.")
    config = read_json_object(source)
    for key, value in config.items():
        if value and not (_PLAIN_SETTINGS.fullmatch(key) or value in _PLAIN_VALUES.get(key, ())):
            raise ModelError(
                f"{source} sets {shown(key)} to {shown(value)}, which is not supported in a LoRA "
                f"adapter. {MERGE_IT}"
            )
    if not weights.exists():
        raise ModelError(
            f"{folder} has a LoRA adapter's {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. Save the "
            "adapter as safetensors; PyTorch .bin files can run code, so they are never opened."
        )

    def scale(module: str, rank: int) -> float:
        if rank != (stated := _setting(source, config, "r", "rank_pattern", module)):
            raise _faulty(source, f"it gives {shown(module)} the rank {stated:g}, and not {rank}")
        alpha = _setting(source, config, "lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    updates = _updates(weights, *join_entries(read_safetensors_header(weights), Recipe()), scale)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    base = f"{base}@{revision}" if base and revision else base
    return Adapter(folder, files, updates, base=str(base) if base else None)


def _setting(source: Path, config: Mapping[str, Any], key: str, by_name: str, module: str) -> float:
    """As in PEFT, the first pattern that matches the end of the module's name decides."""
    try:
        patterns = (config.get(by_name) or {}).items()
        own = (value for name, value in patterns if re.match(rf"(.*\.)?({name})$", module))
        value = next(own, config.get(key, 8))
    except (AttributeError, re.error):
        raise _faulty(source, f"its {by_name} is not an object of regular expressions") from None
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise _faulty(source, f"its {key} for {shown(module)} is {shown(value)}")
    return float(value)


def _open_gguf(path: Path) -> Adapter:
    header = read_gguf_header(path)
    metadata = header.metadata
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise ModelError(
            f"{path} is not a LoRA adapter. Give a PEFT folder, or a file that llama.cpp's "
            "convert_lora_to_gguf.py wrote."
        )
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelError(f"{path} is an activated LoRA (aLoRA), which is not supported.")
    alpha = metadata.get("adapter.lora.alpha", 0)
    if type(alpha) not in (int, float) or not math.isfinite(alpha):
        raise _faulty(path, f"its alpha is {shown(alpha)}")
    updates = _updates(
        path, header.tensors, header.unreadable, lambda _, rank: alpha / rank if alpha else 1.0
    )
    return Adapter(path, (path,), updates, str(metadata.get("general.architecture")))


def _updates(
    path: Path,
    tensors: Mapping[str, Tensor],
    unreadable: Mapping[str, str],
    scale: Callable[[str, int], float],
) -> dict[str, Update]:
    for name, reason in unreadable.items():
        raise ModelError(f"The tensor {shown(name)} of {path} {reason}. Save the adapter again.")
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if (match := _HALF.fullmatch(name)) and len(tensor.shape) == 2:
            module, half = filter(None, match.groups())
            halves.setdefault(module, {})[half.lower()] = tensor
        elif not _FROZEN_COPY.fullmatch(name):
            raise ModelError(
                f"{path} holds {shown(name)}, but only an adapter of dense linear layers is "
                f"supported. {MERGE_IT}"
            )
    if not halves:
        raise _faulty(path, "it adapts nothing")
    updates = {}
    for module, pair in halves.items():
        if len(pair) < 2 or not 0 < pair["a"].shape[0] == pair["b"].shape[1]:
            raise _faulty(path, f"{shown(module)} lacks two matrices of one rank")
        updates[module] = Update(pair["a"], pair["b"], scale(module, pair["a"].shape[0]))
    return updates


def _faulty(path: Path, fault: str) -> ModelError:
    """An adapter is often its user's own work, which no download would bring back."""
    return ModelError(f"{path} cannot be used: {fault}. Correct it, or save the adapter again.")
