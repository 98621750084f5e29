"""Reading the vision tower of Qwen3.5 and later, from its safetensors or an `mmproj` file."""

import math
import re
from dataclasses import replace
from functools import partial

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.checkpoint.projector import read_projector
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.textfiles import read_json_object
from headrace.errors import ModelError
from headrace.models.config import Key, ModelConfig
from headrace.models.loader import Name, WeightLoader
from headrace.vision.tower import MERGE, Affine, Block, Tower

TOWER_MODULE = re.compile(r"(v|mm)\..*|(.*\.)?visual\..*")

_PATCHES = "patch_embed.proj.weight"
_HEADS = Key("num_heads", "vision.attention.head_count")
_FIXED = {
    Key(gguf="projector_type"): "qwen3vl_merger",
    Key("spatial_merge_size", "vision.spatial_merge_size"): MERGE,
    Key("hidden_act"): "gelu_pytorch_tanh",
}
_DEFAULTS = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "patch_size": 16}  # transformers'
_SECTIONS = Key("mrope_section", "rope.dimension_sections")


def read_tower(checkpoint: Checkpoint, hidden: int) -> Tower:
    """Raises a ModelError that says why there is none."""
    adapter = checkpoint.adapter
    if adapter and (adapted := [*filter(TOWER_MODULE.fullmatch, adapter.updates)]):
        raise ModelError(
            f"{adapter.path} adapts the vision tower ({shown(min(adapted))}), which is not "
            "supported; merge it into the weights."
        )
    if not checkpoint.folder:
        return read_projector(checkpoint, partial(_from_projector, hidden=hidden))
    own = [name for name in checkpoint.tensors if name.endswith(f"visual.{_PATCHES}")]
    if not own:
        raise ModelError(f"{checkpoint.name} has no vision tower.")
    prefix, whole = own[0].removesuffix(_PATCHES), ModelConfig.of(checkpoint, "", {})
    tensors = {
        name.removeprefix(prefix): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.startswith(prefix)
    }
    settings = _DEFAULTS | whole.section("vision_config")
    if (preprocessor := checkpoint.folder / "preprocessor_config.json").exists():
        colours = read_json_object(preprocessor)
        settings |= {key: colours.get(key) for key in ("image_mean", "image_std")}
    files = tuple({tensor.data.path: None for tensor in tensors.values()})
    visual = replace(checkpoint, tensors=tensors, unreadable={}, files=files)
    return _tower(visual, whole.over(settings), hidden)


def image_sections(config: ModelConfig) -> tuple[int, int]:
    """The language model's `RoPE.sections`."""
    if not config.is_gguf:
        own = config.section("rope_scaling") or config.section("rope_parameters")
        config = config.over({_SECTIONS.json: [11, 11, 10]} | own)
    sections = config.whole_numbers(_SECTIONS)
    if len(sections) < 3 or not 0 < max(sections[1:3]) < 1 << 16:
        raise config.invalid(_SECTIONS, "three counts of rotary pairs")
    return sections[1], sections[2]


def _from_projector(projector: Checkpoint, hidden: int) -> Tower:
    return _tower(projector, ModelConfig.of(projector, "clip", {}), hidden)


def _tower(checkpoint: Checkpoint, config: ModelConfig, hidden: int) -> Tower:
    for key, value in _FIXED.items():
        if str(config.get(key, value)) != str(value):
            raise config.unsupported(key)
    if any("deepstack" in name for name in checkpoint.tensors):
        raise ModelError(f"The vision tower of {checkpoint.name} has unsupported deepstack layers.")
    w = WeightLoader(checkpoint)
    width = config.count(Key("hidden_size", "vision.embedding_length"))
    side, heads = config.count(Key("patch_size", "vision.patch_size")), config.count(_HEADS)
    if width % (4 * heads):
        raise config.invalid(_HEADS, "heads whose width is a multiple of 4")

    def plain(name: Name, *shape: int | None) -> Tensor:
        if (tensor := w.plain(name, *shape)).factor:
            raise w.unreadable(tensor.name, f"is {tensor.quant_type.name} in a vision tower")
        return tensor

    def affine(name: Name, *shape: int | None) -> Affine:
        weight = plain(name.dot("weight"), *shape)
        return Affine(weight, plain(name.dot("bias"), weight.shape[0]))

    def block(index: int) -> Block:
        def part(gguf: str, safetensors: str, *shape: int | None) -> Affine:
            return affine(Name(f"v.blk.{index}.{gguf}", f"blocks.{index}.{safetensors}"), *shape)

        up = part("ffn_up", "mlp.linear_fc1", None, width)
        return Block(
            attention_norm=part("ln1", "norm1", width),
            qkv=part("attn_qkv", "attn.qkv", 3 * width, width),
            output=part("attn_out", "attn.proj", width, width),
            mlp_norm=part("ln2", "norm2", width),
            up=up,
            down=part("ffn_down", "mlp.linear_fc2", width, up.weight.shape[0]),
        )

    if checkpoint.is_gguf:
        frames = "v.patch_embd.weight", "v.patch_embd.weight.1"
        kernels = [plain(Name(frame), width, 3, side, side) for frame in frames]
    else:
        kernels = [plain(Name(safetensors=_PATCHES), width, 3, None, side, side)]
    positions = plain(Name("v.position_embd", "pos_embed").dot("weight"), None, width)
    if math.isqrt(positions.shape[0]) ** 2 != positions.shape[0]:
        raise w.unreadable(positions.name, "is not a square grid")
    merged = MERGE**2 * width
    return Tower(
        checkpoint=checkpoint,
        patch_pixels=side,
        mean=_colours(config, Key("image_mean", "vision.image_mean"), least=0),
        deviation=_colours(config, Key("image_std", "vision.image_std"), least=1e-6),
        patch_kernels=tuple(kernels),
        patch_bias=plain(Name("v.patch_embd.bias", "patch_embed.proj.bias"), width),
        positions=positions,
        heads=heads,
        rope_base=config.over(config.section("rope_parameters")).number(Key("rope_theta"), 1e4),
        blocks=tuple(map(block, range(config.count(Key("depth", "vision.block_count"))))),
        merger_norm=affine(Name("v.post_ln", "merger.norm"), width),
        merger_up=affine(Name("mm.0", "merger.linear_fc1"), merged, merged),
        merger_down=affine(Name("mm.2", "merger.linear_fc2"), hidden, merged),
    )


def _colours(config: ModelConfig, key: Key, least: float) -> tuple[float, ...]:
    """The default is that of every release, whose preprocessor's file is not downloaded."""
    try:
        values = tuple(map(float, config.get(key, (0.5, 0.5, 0.5))))
    except (TypeError, ValueError, OverflowError):
        values = ()
    if len(values) != 3 or not all(least <= value <= 1 for value in values):
        raise config.invalid(key, "three numbers up to 1")
    return values
