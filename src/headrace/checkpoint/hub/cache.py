"""What the hub's cache holds of a model. Only the snapshot of the named revision counts."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name

from headrace.checkpoint.gguf_files import shard_names
from headrace.checkpoint.hub.names import HubName
from headrace.checkpoint.hub.selection import (
    SMALL_FILES,
    choose_gguf,
    exact_gguf,
    small_files,
    weight_files,
)
from headrace.checkpoint.safetensors_files import INDEX
from headrace.errors import ModelError


@dataclass(frozen=True)
class Cached:
    path: Path | None = None  # of the folder or the first GGUF file, if nothing is missing
    missing: str = "its files"
    commit: str | None = None  # if its weights are whole, and so worth completing


def home(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def partial_path(repo: str, git_id: str) -> Path:
    """Of a file's unfinished download. `hf cache prune` knows the suffix."""
    return home(repo) / "blobs" / f"{git_id}.incomplete"


def listed_files(repo: str, commit: str) -> dict[str, str] | None:
    """Every file of the commit with its git id, if the cache has kept the listing."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path: file.blob_id for file in get_cached_repo_tree(repo, revision=commit)}
    return None


def present_files(snapshot: Path) -> set[str]:
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def look_up(name: HubName) -> Cached:
    try:
        snapshot = Path(
            snapshot_download(
                name.repo, revision=name.revision, allow_patterns=[], local_files_only=True
            )
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return Cached()
    present, listed = present_files(snapshot), listed_files(name.repo, snapshot.name)
    if listed is None and name.quant:
        # A near match among some of the files could hide the exact one among the others.
        gguf = exact_gguf(present, name.quant)
        if gguf is None:
            return Cached()
    else:
        try:
            gguf = choose_gguf(name, listed or present)
        except ModelError:  # a later commit may have it
            return Cached()
    small = [] if gguf else small_files(listed or _not_known_absent(name.repo, snapshot.name))
    weights = shard_names(gguf) if gguf else weight_files(snapshot, listed or present)
    if absent := [file for file in weights if file not in present]:
        return Cached(missing=INDEX if INDEX in small and INDEX not in present else absent[0])
    if absent := [file for file in small if file not in present]:
        return Cached(missing=", ".join(absent), commit=snapshot.name)
    return Cached(snapshot / gguf if gguf else snapshot)


def _not_known_absent(repo: str, commit: str) -> list[str]:
    answers = {file: try_to_load_from_cache(repo, file, revision=commit) for file in SMALL_FILES}
    return [file for file, answer in answers.items() if isinstance(answer, str | None)]
