"""Finding the family that a checkpoint belongs to. Every file of `families/` takes part."""

import importlib
import pkgutil
from functools import cache

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.errors import ModelError
from headrace.models import families
from headrace.models.decoder import Decoder
from headrace.models.lora import adapted
from headrace.models.model import Model


@cache
def all_families() -> tuple[type[Decoder], ...]:
    modules = [
        importlib.import_module(found.name)
        for found in pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    ]
    return tuple(
        member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type)
        and issubclass(member, Decoder)
        and member.__module__ == module.__name__
    )


def build_model(checkpoint: Checkpoint) -> Model:
    """Trace the model from its headers, with every shape checked."""
    if checkpoint.is_gguf:
        declared = checkpoint.metadata.get("general.architecture")
    else:
        declared = checkpoint.config.get("model_type")
    names = {
        family: family.gguf_names if checkpoint.is_gguf else family.model_types
        for family in all_families()
    }
    if named := [family for family in names if declared in names[family]]:
        # Where two share a name, the one derived from the other says which files are its own.
        fitting = [family for family in named if family.fits(checkpoint)]
        family = max(fitting, key=lambda family: len(family.__mro__))
        decoder = family(checkpoint, str(declared))
        return adapted(decoder, checkpoint.adapter) if checkpoint.adapter else decoder.build()
    if declared == "clip":
        raise ModelError(
            f"{checkpoint.name} is a vision projector. Give the language model's file instead."
        )
    fault = "names no architecture"
    if declared is not None:
        fault = f"has the architecture {shown(declared)}, which is not supported"
    known = sorted({name for own in names.values() for name in own})
    raise ModelError(f"{checkpoint.name} {fault}. Use a model of one of: {', '.join(known)}.")
