"""A safetensors model: a folder with config.json and one file of weights, or several."""

from pathlib import Path, PureWindowsPath
from typing import Any

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import damaged, shown
from headrace.checkpoint.safetensors_header import (
    Entry,
    check_safetensors_header,
    header_bytes,
    read_safetensors_header,
)
from headrace.checkpoint.scaled import FP8_TILE, join_entries
from headrace.checkpoint.textfiles import read_json_object
from headrace.errors import ModelError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_SHARDS = 4096
MAX_TOTAL_HEADER_BYTES = 72 << 20  # room for as many tensors as an index can list


def open_safetensors(folder: Path) -> Checkpoint:
    if not (folder / CONFIG).exists():
        raise ModelError(f"{folder} has no {CONFIG}. Download the model's whole folder.")
    config = read_json_object(folder / CONFIG)
    _check_quantisation(folder / CONFIG, config.get("quantization_config"))

    homes = read_index(folder, (folder / WEIGHTS).exists())
    files = [folder / name for name in sorted(set(homes.values()))]
    if not files:
        files = [folder / WEIGHTS] if (folder / WEIGHTS).exists() else _unindexed_files(folder)

    _check_shards(folder, files)
    entries: dict[str, Entry] = {}
    for path in files:
        for name, entry in read_safetensors_header(path).items():
            if name not in entries or (name in homes and folder / homes[name] == path):
                entries[name] = entry
            elif name not in homes:
                raise ModelError(
                    f"{entries[name].data.path} and {path} both hold {shown(name)}. "
                    "Keep one model's files in the folder."
                )
    for name in homes.keys() - entries.keys():
        raise damaged(folder / homes[name], f"it lacks {shown(name)}, which {INDEX} puts there")
    tensors, unreadable = join_entries(entries)
    return Checkpoint(
        name=folder.name,
        files=tuple(files),
        tensors=tensors,
        unreadable=unreadable,
        metadata={},
        config=config,
        folder=folder,
    )


def read_index(folder: Path, has_single_file: bool) -> dict[str, str]:
    """Each tensor's file, as a name that stays inside the folder. Empty if there is no index.

    An index that does not mention the single file beside it is left over from another model.
    """
    path = folder / INDEX
    if not path.exists():
        return {}
    homes = read_json_object(path).get("weight_map")
    if not (homes and isinstance(homes, dict) and all(type(n) is str for n in homes.values())):
        raise damaged(path, "it has no weight_map from tensors to files")
    if len(names := set(homes.values())) > MAX_SHARDS:
        raise damaged(path, f"it claims {len(names):,} shards")
    for name in names:
        # Windows' rules take both kinds of slash, and drive letters, for what they are.
        parsed = PureWindowsPath(name)
        if parsed.anchor or ".." in parsed.parts or not name.isprintable():
            raise ModelError(
                f"{path} names the file {shown(name)}, which is outside the model's folder. "
                "Get the model from a source you trust."
            )
    return {} if has_single_file and WEIGHTS not in names else homes


def _check_shards(folder: Path, files: list[Path]) -> None:
    for path in files:
        if not path.exists():
            raise ModelError(f"A shard is missing: {path}. Download it into the model's folder.")
    if sum(map(header_bytes, files)) > MAX_TOTAL_HEADER_BYTES:
        raise ModelError(
            f"The shards in {folder} claim over {MAX_TOTAL_HEADER_BYTES >> 20} MiB of headers in "
            "all. Keep one model's files in the folder, or use a GGUF release of it."
        )
    for path in files[1:]:  # so that a late fault is found before anything has been built
        check_safetensors_header(path)


def _unindexed_files(folder: Path) -> list[Path]:
    # Names that start with a dot are the side files that macOS leaves on other file systems.
    files = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if not files:
        raise ModelError(
            f"{folder} has no .safetensors file. Download the weights in safetensors or GGUF "
            "form; PyTorch .bin files can run code, so they are never opened."
        )
    return files


def _check_quantisation(path: Path, recipe: Any) -> None:
    """Refuse the few things that change a weight's meaning and that its tensors do not show."""
    if not isinstance(recipe, dict):
        return
    method = recipe.get("quant_method")
    if method in ("awq", "gptq", "bitsandbytes", "auto-round", "hqq", "exl2", "exl3"):
        what = f"{method} quantisation"
    elif recipe.get("weight_block_size") not in (None, [FP8_TILE, FP8_TILE]):
        what = f"FP8 blocks of {shown(recipe['weight_block_size'])}"
    elif recipe.get("transform_config"):
        what = "rotated weights (transform_config)"
    else:
        return
    raise ModelError(
        f"{path} declares {what}, which is not supported. "
        "Use a GGUF, BF16, FP8 or NVFP4 release of the model."
    )
