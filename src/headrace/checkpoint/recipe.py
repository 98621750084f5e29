"""What config.json's `quantization_config` says about the weights that their tensors do not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from headrace.checkpoint.damage import shown
from headrace.errors import ModelError

# How `qweight` is packed. GPTQ's first format stores each zero point less one.
Packing = Literal["awq", "gptq", "gptq_v2"]
AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}
ROTATIONS = "transform_config", "rotation_config", "spinquant_config"


@dataclass(frozen=True)
class Recipe:
    packing: Packing | None = None
    fp8_block: tuple[int, int] = (128, 128)
    # The bits and group size (0 for whole rows) of each of compressed-tensors' integer schemes.
    schemes: frozenset[tuple[int, int]] = frozenset()


class _Unsupported(Exception):
    """Its message completes the sentence "config.json declares ..."."""


def read_recipe(path: Path, config: dict[str, Any]) -> Recipe:
    """A multimodal model may keep it with the language model's settings."""
    owner = config if config.get("quantization_config") else config.get("text_config")
    settings = owner.get("quantization_config") if isinstance(owner, dict) else None
    if not isinstance(settings, dict):
        return Recipe()
    try:
        if rotation := next(filter(settings.get, ROTATIONS), None):
            raise _Unsupported(f"rotated weights ({rotation})")
        return Recipe(_packing(settings), _fp8_block(settings), _schemes(settings))
    except _Unsupported as what:
        raise ModelError(
            f"{path} declares {what}, which is not supported. "
            "Use a GGUF release of the model, or another quantisation."
        ) from None


def _packing(settings: dict[str, Any]) -> Packing | None:
    match method := settings.get("quant_method"):
        case "awq":
            layout = settings.get("version") or settings.get("format") or "gemm"
            if str(layout).lower() != "gemm":
                raise _Unsupported(f"AWQ's {shown(layout)} layout")
            return "awq"
        case "gptq":
            return _gptq_packing(settings)
        case "auto-round":
            layout = settings.get("packing_format") or settings.get("backend")
            if layout == "auto_round:llm_compressor":  # its tensors are compressed-tensors'
                return None
            if str(layout) not in AUTO_ROUND_PACKINGS:
                raise _Unsupported(f"AutoRound's {shown(layout)} layout")
            return AUTO_ROUND_PACKINGS[str(layout)]
        case "bitsandbytes" | "hqq" | "exl2" | "exl3":
            raise _Unsupported(f"{method} quantisation")
    return None


def _gptq_packing(settings: dict[str, Any]) -> Packing:
    for overrides in ({}, *_sections(settings.get("dynamic"))):
        own = settings | overrides
        if own.get("desc_act") and not own.get("static_groups") and own.get("group_size") != -1:
            raise _Unsupported("GPTQ's act-order (desc_act), whose groups are scattered over a row")
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"GPTQ's {shown(layout)} layout")
    return "gptq" if layout == "gptq" else "gptq_v2"


def _fp8_block(settings: dict[str, Any]) -> tuple[int, int]:
    match block := settings.get("weight_block_size"):
        case None:
            return Recipe.fp8_block
        case [int(rows), int(columns)] if 0 < rows <= 4096 and columns in range(32, 4097, 32):
            return rows, columns
    raise _Unsupported(f"FP8 blocks of {shown(block)}")


def _schemes(settings: dict[str, Any]) -> frozenset[tuple[int, int]]:
    schemes = set()
    for group in _sections(settings.get("config_groups")):
        match group.get("weights"):
            case {"type": "int", "num_bits": int(bits), **others} if 0 < bits <= 8:
                size = others.get("group_size")
                schemes.add((bits, size if type(size) is int and size > 0 else 0))
    if len(schemes) > 64:
        raise _Unsupported(f"{len(schemes)} integer schemes")
    return frozenset(schemes)


def _sections(named: Any) -> list[dict[str, Any]]:
    values = named.values() if isinstance(named, dict) else ()
    return [section for section in values if isinstance(section, dict)]
