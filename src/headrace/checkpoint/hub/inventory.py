"""The models in the hub's cache, and removing them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo, HFCacheInfo, constants, errors, scan_cache_dir

from headrace.checkpoint.gguf_files import shard_names
from headrace.checkpoint.hub.cache import listed_files, partial_path, present_files
from headrace.checkpoint.hub.names import HubName
from headrace.checkpoint.hub.selection import (
    MODEL_CARD,
    has_safetensors,
    quantisations,
    small_files,
    weight_files,
)
from headrace.checkpoint.projector import projectors
from headrace.errors import ModelError


@dataclass(frozen=True)
class CachedModel:
    name: HubName
    first_file: str | None  # of a GGUF model
    weights: frozenset[Path]  # in the snapshot, or unfinished
    others: frozenset[Path]
    complete: bool
    detached: bool  # no branch or tag leads to its commit

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.weights | self.others)

    @property
    def blobs(self) -> frozenset[Path]:
        return frozenset(path.resolve() for path in self.weights)


def cached_models(warn: Callable[[str], None]) -> list[CachedModel]:
    """Weights that several snapshots share are listed once for each branch or tag."""
    cache = _scan()
    for fault in cache.warnings if cache else ():
        warn(f"Part of the cache is not listed. {fault}")
    repos = sorted(_repos(cache), key=lambda repo: repo.repo_id.lower())
    return [model for repo in repos for model in _distinct(repo)]


def remove(name: HubName, *, everything: bool = False) -> int:
    """Delete a listed model, or `everything` of its repository. Returns the bytes freed."""
    cache = _scan()
    repo = next((repo for repo in _repos(cache) if repo.repo_id == name.repo), None)
    if cache is None or repo is None:
        raise ModelError(f"{name} is not in the cache. `headrace list` shows what is.")
    models = list(_models(repo))
    doomed = models if everything else _doomed(name, repo, models)
    paths = {path for model in doomed for path in model.weights | model.others}
    paths -= {path for m in models if m.first_file and m not in doomed for path in m.others}
    kept = {path for model in models if model not in doomed for path in model.weights}
    stored = [file for revision in repo.revisions for file in revision.files]
    unfinished = paths - kept - {file.file_path for file in stored}
    freed = sum(path.stat().st_size for path in unfinished)
    for path in unfinished:
        path.unlink()
    others = {file.file_name for file in stored if file.file_path not in paths}
    if everything or (others <= {MODEL_CARD} and not kept):
        # Another repository, such as a fork, can have the same commits.
        alone = replace(cache, repos=frozenset([repo]))
        deletion = alone.delete_revisions(*(revision.commit_hash for revision in repo.revisions))
    else:
        deletion = cache.delete_files(*(file for file in stored if file.file_path in paths))
    deletion.execute()
    return freed + deletion.expected_freed_size


def _doomed(name: HubName, repo: CachedRepoInfo, models: list[CachedModel]) -> list[CachedModel]:
    for model in models:
        spellings = model.name, replace(model.name, quant=model.first_file)
        if str(name).upper() in (str(one).upper() for one in spellings):
            # An older snapshot of the same weights would keep them on the disk.
            return [model, *(m for m in models if m.detached and m.blobs == model.blobs)]
    names = ", ".join(str(model.name) for model in _distinct(repo)) or "no model"
    raise ModelError(f"The cache holds {names}, and not {name}. Name one, or add --all.")


def _scan() -> HFCacheInfo | None:
    with suppress(errors.CacheNotFound):
        return scan_cache_dir(constants.HF_HUB_CACHE)
    return None


def _repos(cache: HFCacheInfo | None) -> list[CachedRepoInfo]:
    return [repo for repo in (cache.repos if cache else ()) if repo.repo_type == "model"]


def _distinct(repo: CachedRepoInfo) -> list[CachedModel]:
    found: list[CachedModel] = []
    for model in sorted(_models(repo), key=lambda model: (model.detached, str(model.name))):
        if not (model.detached and any(model.blobs == other.blobs for other in found)):
            found.append(model)
    return found


def _models(repo: CachedRepoInfo) -> Iterator[CachedModel]:
    for revision in repo.revisions:
        snapshot, present = revision.snapshot_path, present_files(revision.snapshot_path)
        listed = listed_files(repo.repo_id, revision.commit_hash) or dict.fromkeys(present, "")
        candidates: dict[str | None, tuple[str | None, list[str]]] = {
            quant: (file, shard_names(file)) for quant, file in quantisations(listed).items()
        }
        if has_safetensors(listed):
            with suppress(ModelError):
                candidates[None] = None, weight_files(snapshot, listed)
        for quant, (first_file, files) in candidates.items():
            places = {
                snapshot / file if file in present else partial_path(repo.repo_id, listed[file])
                for file in files
                if file in listed
            }
            weights = frozenset(path for path in places if path.exists())
            besides = projectors(present) if quant else small_files(present)
            others = frozenset(snapshot / file for file in besides)
            if weights:
                for ref in revision.refs or [revision.commit_hash]:
                    name = HubName(repo.repo_id, ref, quant)
                    whole = present.issuperset(files)
                    yield CachedModel(name, first_file, weights, others, whole, not revision.refs)
