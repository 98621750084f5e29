"""A safetensors model: a folder with config.json and one file of weights, or several."""

import sys
from pathlib import Path, PureWindowsPath

import msgspec

from headrace.checkpoint.adapter import ADAPTER_WEIGHTS
from headrace.checkpoint.container import Checkpoint, stamps_of
from headrace.checkpoint.damage import damaged, shown
from headrace.checkpoint.recipe import read_recipe
from headrace.checkpoint.safetensors_header import (
    Entry,
    header_bytes,
    read_safetensors_header,
)
from headrace.checkpoint.scaled import join_entries
from headrace.checkpoint.textfiles import read_json_object, read_json_text
from headrace.errors import ModelError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_SHARDS = 4096
# The largest supported model, in NVFP4, has 565,000 tensors and an index of 52 MiB.
MAX_INDEX_TENSORS = 800_000
MAX_INDEX_BYTES = 96 << 20
MAX_TOTAL_HEADER_BYTES = 144 << 20


class _Index(msgspec.Struct):
    """Whatever else the file holds is skipped, and takes no memory."""

    weight_map: dict[str, str]


def open_safetensors(folder: Path) -> Checkpoint:
    if not (folder / CONFIG).exists():
        raise ModelError(f"{folder} has no {CONFIG}. Download the model's whole folder.")
    config = read_json_object(folder / CONFIG)
    recipe = read_recipe(folder / CONFIG, config)

    homes = read_index(folder, (folder / WEIGHTS).exists())
    files = [folder / name for name in sorted(set(homes.values()))]
    if not files:
        files = [folder / WEIGHTS] if (folder / WEIGHTS).exists() else _unindexed_files(folder)

    stamps = stamps_of(files)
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
    del homes
    tensors, unreadable = join_entries(entries, recipe)
    return Checkpoint(
        name=folder.name,
        files=tuple(files),
        tensors=tensors,
        unreadable=unreadable,
        metadata={},
        config=config,
        folder=folder,
        stamps=stamps,
        integers={name: entry.data for name, entry in entries.items() if entry.dtype == "I64"},
    )


def weights_in(folder: Path) -> list[Path]:
    """The safetensors files, less an adapter's."""
    # Names that start with a dot are the side files that macOS leaves on other file systems.
    paths = folder.glob("[!.]*.safetensors")
    return sorted(path for path in paths if path.name != ADAPTER_WEIGHTS)


def stays_inside(name: str) -> bool:
    # Windows' rules take both kinds of slash, and drive letters, for what they are.
    parsed = PureWindowsPath(name)
    return not parsed.anchor and ".." not in parsed.parts and name.isprintable()


def read_index(folder: Path, has_single_file: bool) -> dict[str, str]:
    """Each tensor's file, as a name that stays inside the folder. Empty if there is no index.

    An index that does not mention the single file beside it is left over from another model.
    """
    path = folder / INDEX
    if not path.exists():
        return {}
    text = read_json_text(path, ModelError, MAX_INDEX_BYTES, MAX_INDEX_TENSORS)
    try:
        homes = msgspec.json.decode(text, type=_Index).weight_map
    except (msgspec.DecodeError, ValueError, RecursionError):
        homes = {}
    del text
    if not homes:
        raise damaged(path, "it is not JSON with a weight_map from tensors to files")
    for tensor, file in homes.items():
        homes[tensor] = sys.intern(file)
    if len(names := set(homes.values())) > MAX_SHARDS:
        raise damaged(path, f"it claims {len(names):,} shards")
    for name in names:
        if not stays_inside(name):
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


def _unindexed_files(folder: Path) -> list[Path]:
    files = weights_in(folder)
    if not files:
        raise ModelError(
            f"{folder} has no .safetensors file. Download the weights in safetensors or GGUF "
            "form; PyTorch .bin files can run code, so they are never opened."
        )
    return files
