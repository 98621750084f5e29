"""Which file builds which architecture."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.errors import ModelError
from headrace.models import granite, llama, qwen3, qwen35
from headrace.models.config import ModelConfig
from headrace.models.decoder import Model
from headrace.models.loader import WeightLoader
from headrace.models.parts import Parts


@dataclass(frozen=True)
class Architecture:
    """`name` is GGUF's `general.architecture`, and `model_types` are config.json's."""

    name: str
    model_types: tuple[str, ...]
    build: Callable[[Parts], Model]


ARCHITECTURES = (
    Architecture("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), qwen35.build),
    Architecture("qwen35", ("qwen3_5", "qwen3_5_text"), qwen35.build),
    Architecture("qwen3moe", ("qwen3_moe",), qwen3.build),
    Architecture("qwen3", ("qwen3",), qwen3.build),
    Architecture("granitemoe", ("granitemoe",), granite.build),
    Architecture("llama", ("llama",), llama.build),
)


def build_model(checkpoint: Checkpoint) -> Model:
    """Describe the model from its headers, with every shape checked."""
    architecture = _identify(checkpoint)
    settings = ModelConfig(checkpoint, architecture.name)
    settings.refuse_unsupported()
    weights = WeightLoader(checkpoint)
    model = architecture.build(Parts(settings, weights))
    weights.refuse_leftovers()
    return model


def _identify(checkpoint: Checkpoint) -> Architecture:
    if checkpoint.is_gguf:
        declared = checkpoint.metadata.get("general.architecture")
        known = {architecture.name: architecture for architecture in ARCHITECTURES}
    else:
        declared = checkpoint.config.get("model_type")
        known = {name: entry for entry in ARCHITECTURES for name in entry.model_types}
    if isinstance(declared, str) and declared in known:
        return known[declared]
    if declared == "clip":
        raise ModelError(
            f"{checkpoint.name} is a vision projector. Give the language model's file instead."
        )
    fault = "names no architecture"
    if declared is not None:
        fault = f"has the architecture {shown(declared)}, which is not supported"
    raise ModelError(f"{checkpoint.name} {fault}. Use a model of one of: {', '.join(known)}.")
