"""Which of a repository's files make up the model that a name means."""

import re
from collections.abc import Collection
from pathlib import Path

from headrace.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from headrace.checkpoint.gguf_files import gguf_models, model_stem, shard_names
from headrace.checkpoint.hub.names import HubName
from headrace.checkpoint.pooling import POOLING_FILES
from headrace.checkpoint.safetensors_files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    read_index,
)
from headrace.errors import ModelError

MODEL_CARD = "README.md"  # it states the licence
SMALL_FILES = (
    CONFIG, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "tokenizer.json", INDEX,
)  # fmt: skip
_RARE_SMALL_FILE = re.compile(
    r"added_tokens\.json|additional_chat_templates/[^/]+\.jinja|adapter_config\.json"
)
_LABEL = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*))$", re.IGNORECASE
)


def has_safetensors(files: Collection[str]) -> bool:
    return CONFIG in files and (WEIGHTS in files or INDEX in files)


def small_files(files: Collection[str]) -> list[str]:
    """The settings, tokenizer and templates of a safetensors model."""
    rare = _RARE_SMALL_FILE, POOLING_FILES
    return [f for f in files if f in SMALL_FILES or any(kind.fullmatch(f) for kind in rare)]


def weight_files(folder: Path, files: Collection[str]) -> list[str]:
    """`folder` holds the index, if the repository has one."""
    own = sorted(set(read_index(folder, WEIGHTS in files).values())) or [WEIGHTS]
    return [*own, ADAPTER_WEIGHTS] if ADAPTER_CONFIG in files and ADAPTER_WEIGHTS in files else own


def quantisations(files: Collection[str]) -> dict[str, str]:
    """Each GGUF model's first file, by its label. Of several with one label the shortest name
    gets it, since longer ones mark variants, and the others go by their paths."""
    found: dict[str, str] = {}
    for file in sorted(gguf_models(files), key=len):
        match = _LABEL.search(model_stem(file))
        label = match[1].upper() if match else file
        found[file if label in found else label] = file
    return dict(sorted(found.items()))


def exact_gguf(files: Collection[str], quant: str) -> str | None:
    by_path = {file.upper(): file for file in files if file.lower().endswith(".gguf")}
    file = by_path.get(quant.upper()) or quantisations(files).get(quant.upper())
    return file and shard_names(file)[0]


def choose_gguf(name: HubName, files: Collection[str]) -> str | None:
    """The model's first file, or None for a safetensors model."""
    if not name.quant and has_safetensors(files):
        return None
    if not name.quant and ADAPTER_CONFIG in files:
        raise ModelError(
            f"{name.repo} is a LoRA adapter. Name its base model, and add --lora {name.repo}."
        )
    if name.quant and (file := exact_gguf(files, name.quant)):
        return file
    models = quantisations(files)
    if not models:
        kind = "GGUF" if name.quant else "GGUF or safetensors"
        other = f"Leave out :{name.quant}, or name a GGUF repository"
        raise ModelError(
            f"{name.repo} has no {kind} model. {other if name.quant else 'Name one that has'}."
        )
    if name.quant:
        within = re.compile(rf"(?:^|[-./]){re.escape(name.quant)}[-./]", re.IGNORECASE)
        if file := min(filter(within.search, models.values()), key=len, default=None):
            return file
    fault = f"has no {name.quant} file" if name.quant else "is a GGUF repository"
    raise ModelError(
        f"{name.repo} {fault}. Write {name.repo}:QUANT with one of {', '.join(models)}. "
        f"`headrace plan {name.repo}` compares them."
    )
