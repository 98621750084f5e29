"""A named hub model: found in the cache, looked at from afar, or downloaded."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from headrace.checkpoint.adapted import open_folder
from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import DOWNLOAD_AGAIN
from headrace.checkpoint.gguf_files import open_gguf, shard_names
from headrace.checkpoint.hub.cache import Cached, look_up
from headrace.checkpoint.hub.headers import HeaderFetcher
from headrace.checkpoint.hub.names import HubName
from headrace.checkpoint.hub.remote import Repository, explained, list_repository
from headrace.checkpoint.hub.selection import choose_gguf, has_safetensors, quantisations
from headrace.errors import ModelError

Check = Callable[[Checkpoint], None]


@dataclass(frozen=True)
class Preview:
    """A model that has not been downloaded. Its weights read as zeros."""

    checkpoint: Checkpoint
    bytes_to_download: int
    lack_of_room: str | None  # why the cache's disk cannot take it


class HubModel:
    def __init__(self, name: HubName, *, update: bool = False) -> None:
        """With `update`, the hub is asked what the revision is now, whatever the cache holds."""
        self.name = name
        self._cached = Cached(missing="a newer listing") if update else look_up(name)

    @property
    def is_cached(self) -> bool:
        return self._cached.path is not None

    def open(self, check: Check | None = None) -> Checkpoint:
        return _open(self.fetch(check), self.name)

    def fetch(self, check: Check | None = None) -> Path:
        """`check` sees the headers before any download, and may refuse it by raising."""
        path = self._cached.path
        if path is None:
            from headrace.checkpoint.hub.download import download

            if check:
                with self.preview() as preview:
                    check(preview.checkpoint)
            with explained(self.name.repo, self._cached.missing):
                path = download(self.name, self._repository)
        return path

    def choices(self) -> dict[str, int]:
        """Each quantisation's bytes, if the name leaves open which is meant."""
        if self.is_cached or self.name.quant or has_safetensors(self._repository.files):
            return {}
        files = self._repository.files
        return {
            quant: sum(files[shard].size for shard in shard_names(first) if shard in files)
            for quant, first in quantisations(files).items()
        }

    @contextmanager
    def preview(self, quant: str | None = None) -> Iterator[Preview]:
        from headrace.checkpoint.hub.download import bytes_to_download, lack_of_room, projector_of

        name, repository = replace(self.name, quant=quant or self.name.quant), self._repository
        gguf = choose_gguf(name, repository.files)
        with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
            try:
                with explained(name.repo, self._cached.missing):
                    files = self._headers.fetch(gguf, Path(folder))
                    projector = projector_of(Path(folder, gguf), repository) if gguf else []
                    for file in projector:
                        with suppress(ModelError):  # a bad one costs only the images
                            self._headers.fetch(file, Path(folder))
                yield Preview(
                    _open(Path(folder, gguf or ""), name),
                    bytes_to_download(repository, files + projector),
                    lack_of_room(repository, files),
                )
            except ModelError as error:
                message = str(error).replace(folder, name.repo)
                raise type(error)(
                    message.replace(DOWNLOAD_AGAIN, "Use another release.")
                ) from error

    @cached_property
    def _repository(self) -> Repository:
        with explained(self.name.repo, self._cached.missing):
            return list_repository(self.name.repo, self._cached.commit or self.name.revision)

    @cached_property
    def _headers(self) -> HeaderFetcher:
        return HeaderFetcher(self._repository)


def _open(path: Path, name: HubName) -> Checkpoint:
    return replace(open_folder(path) if path.is_dir() else open_gguf(path), name=str(name))
