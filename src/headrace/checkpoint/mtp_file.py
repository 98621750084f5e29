"""Joining a GGUF model to its MTP block, where that was published as a file of its own."""

from contextlib import suppress
from dataclasses import replace

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.gguf_files import folders_beside, open_gguf
from headrace.errors import ModelError

_BLOCKS, _MTP_BLOCKS = "block_count", "nextn_predict_layers"


def with_mtp_file(model: Checkpoint) -> Checkpoint:
    """Takes the first `mtp-*.gguf` of the model's shape. Drafts are verified, so another model's
    could only be slow, and one that cannot be read is passed over."""
    if not model.is_gguf or (shape := _shape(model)) is None:
        return model
    architecture, _, depth = shape
    block = f"blk.{depth}."
    if any(name.startswith(block) for name in (*model.tensors, *model.unreadable)):
        return model
    for folder in folders_beside(model):
        for path in sorted([*folder.glob("mtp-*.gguf"), *folder.glob("MTP/mtp-*.gguf")]):
            with suppress(ModelError, OSError):
                other = open_gguf(path)
                tensors = {n: t for n, t in other.tensors.items() if n.startswith(block)}
                if tensors and _shape(other) == shape:
                    counts = {_BLOCKS: depth + 1, _MTP_BLOCKS: 1}
                    keys = {f"{architecture}.{key}": count for key, count in counts.items()}
                    return replace(
                        model,
                        files=(*model.files, *other.files),
                        tensors={**model.tensors, **tensors},
                        metadata={**model.metadata, **keys},
                        stamps={**model.stamps, **other.stamps},
                    )
    return model


def _shape(checkpoint: Checkpoint) -> tuple[str, int, int] | None:
    """Its architecture, hidden size, and layers before any MTP block."""
    architecture = str(checkpoint.metadata.get("general.architecture"))
    hidden, blocks, extra = counts = [
        checkpoint.metadata.get(f"{architecture}.{key}", 0)
        for key in ("embedding_length", _BLOCKS, _MTP_BLOCKS)
    ]
    return (architecture, hidden, blocks - extra) if {*map(type, counts)} == {int} else None
