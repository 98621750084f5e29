"""Models that Ollama and LM Studio have stored. They are read in place, and never changed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from headrace.checkpoint.gguf_files import gguf_models, model_stem, shard_names
from headrace.checkpoint.safetensors_files import CONFIG
from headrace.checkpoint.textfiles import read_json_object, read_text
from headrace.errors import ModelError

OLLAMA, LM_STUDIO = "ollama:", "lmstudio:"
OLLAMA_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
_LAYER = "application/vnd.ollama.image."
_KINDS = "adapter", "system", "messages", "params", "template"


@dataclass(frozen=True)
class StoredModel:
    name: str
    path: Path
    nbytes: int
    layers: dict[str, Path] = field(default_factory=dict)  # Ollama's blobs, by their kinds


def stored_models() -> list[StoredModel]:
    return [*_ollama_models(), *_lm_studio_models()]


def find_stored(name: str) -> StoredModel | None:
    """By its listed name, or by Ollama's own."""
    if name.startswith(LM_STUDIO):
        models, names = _lm_studio_models(), [name]
    else:
        name = OLLAMA + name.removeprefix(OLLAMA)
        models, names = _ollama_models(), [name.lower(), f"{name}:latest".lower()]
    return next((one for one in models if one.name in names or one.name.lower() in names), None)


def _ollama_models() -> Iterator[StoredModel]:
    chosen = os.environ.get("OLLAMA_MODELS")
    usual = [Path.home() / ".ollama/models", OLLAMA_SERVICE_FOLDER]
    for folder in [Path(os.path.expanduser(chosen)).absolute()] if chosen else usual:
        with suppress(OSError):
            for manifest in sorted(folder.glob("manifests/*/*/*/[!.]*")):
                # One that is damaged, or that names a model in the cloud, has no weights to list.
                with suppress(ModelError, OSError, LookupError, TypeError):
                    yield _ollama_model(folder, manifest)


def _ollama_model(folder: Path, manifest: Path) -> StoredModel:
    *place, tag = manifest.parts[-4:]
    name = OLLAMA + re.sub(r"^registry\.ollama\.ai/(library/)?", "", "/".join(place)) + f":{tag}"
    layers = {layer["mediaType"]: layer["digest"] for layer in read_json_object(manifest)["layers"]}

    def blob(kind: str) -> Path:
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest := layers[_LAYER + kind]):
            raise LookupError(digest)
        return folder / "blobs" / str(digest).replace(":", "-")

    blobs = {kind: blob(kind) for kind in _KINDS if _LAYER + kind in layers}
    return StoredModel(name, blob("model"), blob("model").stat().st_size, blobs)


def _lm_studio_models() -> Iterator[StoredModel]:
    root = _lm_studio_folder()
    with suppress(OSError):
        for folder in sorted(root.glob("*/*/")):
            prefix = LM_STUDIO + folder.relative_to(root).as_posix()
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
            for file in gguf_models(files):
                with suppress(OSError):  # a shard is missing
                    nbytes = sum((folder / shard).stat().st_size for shard in shard_names(file))
                    yield StoredModel(f"{prefix}/{model_stem(file)}", folder / file, nbytes)
            weights = list(folder.glob("*.safetensors"))
            if weights and (folder / CONFIG).exists():
                yield StoredModel(prefix, folder, sum(path.stat().st_size for path in weights))


def _lm_studio_folder() -> Path:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(ModelError):
        homes.insert(0, Path(read_text(Path.home() / ".lmstudio-home-pointer").strip()))
    home = next(filter(os.path.isdir, homes), homes[0])
    with suppress(ModelError, KeyError, TypeError):
        chosen = read_json_object(home / "settings.json")["downloadsFolder"]
        return Path(home, os.path.expanduser(chosen))
    return home / "models"
