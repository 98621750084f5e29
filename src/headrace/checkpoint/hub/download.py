"""Downloading a model into the hub's cache.

The hub's client fetches the small files. It starts a large one afresh in every process, so those
are fetched here, into the same layout.
"""

import glob
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import WeakFileLock, disable_progress_bars
from rich import progress
from rich.console import Console
from rich.markup import escape

from headrace.checkpoint.gguf_files import shard_names
from headrace.checkpoint.gguf_header import read_gguf_header
from headrace.checkpoint.hub.cache import home, partial_path
from headrace.checkpoint.hub.names import HubName
from headrace.checkpoint.hub.remote import Repository
from headrace.checkpoint.hub.selection import MODEL_CARD, choose_gguf, small_files, weight_files
from headrace.checkpoint.projector import SEEING_ARCHITECTURES, projectors
from headrace.errors import ModelError
from headrace.sizes import MIB, format_size


def download(name: HubName, repository: Repository) -> Path:
    """The model's folder or first GGUF file. Until it is whole, the revision means what it did."""
    gguf = choose_gguf(name, repository.files)
    snapshot = _snapshot(repository)
    snapshot.mkdir(parents=True, exist_ok=True)
    ref = home(name.repo) / "refs" / name.revision
    if name.revision != repository.commit and not ref.exists():
        _point(ref, repository.commit)
    _fetch_whole(repository, [MODEL_CARD, *([] if gguf else small_files(repository.files))])

    # A commit changes few files, and the other quantisations should not be lost with the old one.
    for file, remote in repository.files.items():
        if remote.sha256 and _blob(repository, file).exists():
            _link(repository, file)
    weights = shard_names(gguf) if gguf else weight_files(snapshot, repository.files)
    if reason := lack_of_room(repository, weights):
        raise ModelError(reason)
    _fetch(name, repository, weights)
    if name.revision != repository.commit:
        _point(ref, repository.commit)
    projector = projector_of(snapshot / gguf, repository) if gguf else []
    if projector and not lack_of_room(repository, projector):
        _fetch(name, repository, projector)
    return snapshot / gguf if gguf else snapshot


def projector_of(gguf: Path, repository: Repository) -> list[str]:
    """The file, if any, that comes with this model for its images."""
    with suppress(ModelError):  # opening the model will say what is wrong
        architecture = read_gguf_header(gguf).metadata.get("general.architecture")
        if str(architecture) in SEEING_ARCHITECTURES:
            return projectors(repository.files)[:1]
    return []


def _fetch(name: HubName, repository: Repository, files: list[str]) -> None:
    wanted = [file for file in files if not (_snapshot(repository) / file).exists()]
    if large := [file for file in wanted if repository.files[file].sha256]:
        with _progress(name, repository, large) as advance:
            for file in large:
                _fetch_resuming(repository, file, advance)
    if rest := [file for file in wanted if file not in large]:
        _fetch_whole(repository, rest)


def bytes_to_download(repository: Repository, files: Sequence[str]) -> int:
    return sum(repository.size(file) - _bytes_stored(repository, file) for file in files)


def lack_of_room(repository: Repository, files: Sequence[str]) -> str | None:
    cache = home(repository.repo).parent
    needed = bytes_to_download(repository, files)
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if needed <= free:
        return None
    return (
        f"{repository.repo} needs {format_size(needed)} more in {cache}, which has "
        f"{format_size(free)} free. Make room, or set HF_HOME to a folder on a larger disk."
    )


def _snapshot(repository: Repository) -> Path:
    return home(repository.repo) / "snapshots" / repository.commit


def _blob(repository: Repository, file: str) -> Path:
    remote = repository.files[file]
    return home(repository.repo) / "blobs" / (remote.sha256 or remote.git_id)


def _bytes_stored(repository: Repository, file: str) -> int:
    unfinished = partial_path(repository.repo, repository.files[file].git_id)
    places = _snapshot(repository) / file, _blob(repository, file), unfinished
    stored = next((path.stat().st_size for path in places if path.is_file()), 0)
    return min(stored, repository.size(file))


def _fetch_whole(repository: Repository, files: list[str]) -> None:
    """This also keeps the commit's listing, by which a model is known offline to be complete."""
    patterns = [glob.escape(file) for file in files]
    with disable_progress_bars():
        snapshot_download(repository.repo, revision=repository.commit, allow_patterns=patterns)


def _fetch_resuming(repository: Repository, file: str, advance: Callable[[int], None]) -> None:
    remote, blob = repository.files[file], _blob(repository, file)
    unfinished, folder = partial_path(repository.repo, remote.git_id), home(repository.repo)
    lock = folder.parent / ".locks" / folder.name / f"{blob.name}.lock"  # the client's own
    for path in blob, lock:
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if (_snapshot(repository) / file).exists():  # another process held the lock
            return
        for abandoned in blob.parent.glob(f"{blob.name}*.incomplete"):
            abandoned.unlink()
        if not blob.exists():
            digest = hashlib.sha256()
            with unfinished.open("a+b") as out:
                out.seek(0)
                while chunk := out.read(MIB):
                    digest.update(chunk)
                for chunk in repository.stream(file, out.tell(), remote.size):
                    out.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
                out.flush()
                os.fsync(out.fileno())
            if digest.hexdigest() != remote.sha256:
                unfinished.unlink()
                raise ModelError(
                    f"{file} of {repository.repo} arrived damaged: it does not match the hub's "
                    "hash, and was deleted. Run the command again."
                )
            unfinished.replace(blob)
        _link(repository, file)


def _link(repository: Repository, file: str) -> None:
    blob, link = _blob(repository, file), _snapshot(repository) / file
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.exists():
        return
    if are_symlinks_supported(home(repository.repo)):
        link.unlink(missing_ok=True)  # one that dangles
        link.symlink_to(os.path.relpath(blob, link.parent))
    else:
        blob.replace(link)


def _point(ref: Path, commit: str) -> None:
    ref.parent.mkdir(parents=True, exist_ok=True)
    draft = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
    draft.write_text(commit)
    draft.replace(ref)


@contextmanager
def _progress(
    name: HubName, repository: Repository, files: list[str]
) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. A log gets the first line and the bar's last state."""
    total, left = sum(map(repository.size, files)), bytes_to_download(repository, files)
    console = Console(stderr=True, highlight=False, emoji=False)
    amount = format_size(left) + ("" if left == total else f" more of {format_size(total)}")
    console.print(escape(f"Downloading {name}: {amount}."), soft_wrap=True)
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task("", total=total, completed=total - left))
