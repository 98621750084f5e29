"""A GGUF model: one file, or the shards of a split one."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from headrace.checkpoint.container import Checkpoint, stamps_of
from headrace.checkpoint.damage import damaged, shown
from headrace.checkpoint.gguf_header import MAX_ENTRIES, GgufHeader, read_gguf_header
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Factor, Tensor
from headrace.errors import ModelError

SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# Projectors, importance matrices, hidden files, and drafts under llama.cpp's prefixes for them.
NOT_A_MODEL = re.compile(
    r"mmproj|imatrix|(^|/)(\.|(mtp|dflash|eagle3|dspark)-[^/]*$)", re.IGNORECASE
)


def model_stem(name: str) -> str:
    """A file's name without its shard number and extension."""
    match = SHARD_NAME.fullmatch(name)
    return match[1] if match else re.sub(r"(?i)\.gguf$", "", name)


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that this file belongs to."""
    match = SHARD_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, extension = match.groups()
    return [f"{stem}-{number:05}-of-{count}{extension}" for number in range(1, int(count) + 1)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each language model among these names."""
    models = (name for name in names if name.lower().endswith(".gguf"))
    return sorted({shard_names(name)[0] for name in models if not NOT_A_MODEL.search(name)})


def folders_beside(model: Checkpoint) -> list[Path]:
    """Where its other files may lie. A quantisation's shards lie in a folder of its name."""
    path = model.files[0]
    return [path.parent, path.parent.parent] if path.parent.name in path.name else [path.parent]


def open_gguf(path: Path) -> Checkpoint:
    stamps = stamps_of(path.with_name(name) for name in shard_names(path.name))
    given = read_gguf_header(path)
    if given.metadata.get("general.type") == "adapter":
        raise ModelError(f"{path} is a LoRA adapter. Name its base model, and give this as --lora.")
    count = given.metadata.get("split.count", 1)
    headers = {path: given} if count in (0, 1) else _read_shards(path, given, count)

    first_path, first = next(iter(headers.items()))
    tensors, unreadable, listed = {}, {}, 0
    for shard, header in headers.items():
        tensors.update(header.tensors)
        unreadable.update(header.unreadable)
        listed += len(header.tensors) + len(header.unreadable)
        if len(tensors.keys() | unreadable.keys()) != listed:
            raise _mismatched(shard, "it repeats a tensor of an earlier shard")
    expected = first.metadata.get("split.tensors.count", listed)
    if len(headers) > 1 and expected != listed:
        raise _mismatched(
            first_path, f"it expects {shown(expected)} tensors, and they hold {listed}"
        )
    _join_factors(tensors)
    return Checkpoint(
        name=model_stem(path.name),
        files=tuple(headers),
        tensors=tensors,
        unreadable=unreadable,
        metadata=first.metadata,
        config={},
        folder=None,
        stamps=stamps,
    )


def _join_factors(tensors: dict[str, Tensor]) -> None:
    """Beside any other encoding, `.scale` is a parameter of the model, as in Gemma 4."""
    for name, weight in list(tensors.items()):
        if weight.quant_type in (QuantType.FP8, QuantType.GGML_NVFP4) and name.endswith(".weight"):
            scale = tensors.get(name.removesuffix("weight") + "scale")
            shapes = (1,), weight.shape[:-2]
            if scale and scale.quant_type is QuantType.F32 and scale.shape in shapes:
                tensors[name] = replace(weight, factor=Factor(scale.data, scale.quant_type))
                del tensors[scale.name]


def _read_shards(path: Path, given: GgufHeader, count: object) -> dict[Path, GgufHeader]:
    if type(count) is not int:
        raise damaged(path, f"its shard count is {shown(count)}")
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} shards, but its name does not lead to the others. "
            f"Keep their original names, which end like -00001-of-{count:05}.gguf."
        )
    headers, tensors = {}, 0
    for number, shard in enumerate(paths):
        if not shard.exists():
            raise ModelError(
                f"Shard {number + 1} of {count} is missing: {shard}. "
                "Download it into the same folder as the others."
            )
        header = headers[shard] = given if shard == path else read_gguf_header(shard)
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (number, count):
            raise _mismatched(shard, f"it is not shard {number + 1} of {count}")
        tensors += len(header.tensors) + len(header.unreadable)
        if tensors > MAX_ENTRIES:
            raise damaged(shard, f"the shards up to it claim {tensors:,} tensors")
    return headers


def _mismatched(path: Path, fault: str) -> ModelError:
    return ModelError(
        f"{path} does not match the other shards: {fault}. Download them all from one source."
    )
