"""Asking the hub for a repository's listing, and for ranges of its files."""

import errno
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
from huggingface_hub import (
    RepoFile,
    constants,
    errors,
    get_session,
    hf_hub_url,
    list_repo_tree,
    model_info,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from headrace.checkpoint.damage import shown
from headrace.checkpoint.safetensors_files import stays_inside
from headrace.errors import HeadraceError, ModelError
from headrace.sizes import GIB

LISTING_TIMEOUT_SECONDS = 30
PAUSES = (0.1, 1, 2, 4, 8)  # in seconds, between tries that bring nothing
LONGEST_RANGE = 4 * GIB  # the hub does not serve its largest files in one response
_BUSY = (408, 429, 500, 502, 503, 504)


class HubError(ModelError):
    """The hub, the connection or the cache failed, whatever the model is like."""


@dataclass(frozen=True)
class RemoteFile:
    size: int
    git_id: str
    sha256: str | None  # of a file in large file storage, as weights are


@dataclass(frozen=True)
class Repository:
    """A repository at one commit, so that it cannot change between two requests."""

    repo: str
    commit: str
    files: dict[str, RemoteFile]

    def size(self, file: str) -> int:
        if file not in self.files:
            raise ModelError(f"{self.repo} lacks {shown(file)}. Use another release of the model.")
        return self.files[file].size

    def read(self, file: str, start: int, end: int) -> bytes:
        return b"".join(self.stream(file, start, min(end, self.size(file))))

    def stream(self, file: str, start: int, end: int) -> Iterator[bytes]:
        """A range's bytes. A connection that drops is taken up where it stopped."""
        pauses = iter(PAUSES)
        while start < end:
            try:
                for chunk in self._request(file, start, end):
                    start += len(chunk)
                    pauses = iter(PAUSES)
                    yield chunk
            except (httpx2.TransportError, ConnectionError):
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    def _request(self, file: str, start: int, end: int) -> Iterator[bytes]:
        """Yields some bytes, or raises. The client keeps the token from other hosts."""
        wanted = f"bytes={start}-{min(end, start + LONGEST_RANGE) - 1}"
        headers = build_hf_headers(headers={"Range": wanted, "Accept-Encoding": "identity"})
        url = hf_hub_url(self.repo, file, revision=self.commit)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            if response.status_code in _BUSY:
                raise ConnectionError(f"the hub answered {response.status_code}")
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # some mirrors ignore Range
            for chunk in response.iter_bytes():
                if part := chunk[max(0, start - position) : end - position]:
                    yield part
                if (position := position + len(chunk)) > end:
                    return
        if position <= start:
            raise ConnectionError(f"{file} ends before its listed size")


def list_repository(repo: str, revision: str) -> Repository:
    commit = model_info(repo, revision=revision, timeout=LISTING_TIMEOUT_SECONDS).sha
    files = {
        file.path: RemoteFile(file.size, file.blob_id, file.lfs.sha256 if file.lfs else None)
        for file in list_repo_tree(repo, revision=commit, recursive=True)
        if isinstance(file, RepoFile) and stays_inside(file.path)
    }
    # These become file names in the cache.
    hashes = [commit, *(h for f in files.values() for h in (f.sha256 or f.git_id, f.git_id))]
    if not all(re.fullmatch(r"[0-9a-f]{40,64}", one or "") for one in hashes):
        raise ModelError(f"The listing of {repo} has a malformed hash. Check HF_ENDPOINT.")
    return Repository(repo, str(commit), files)


@contextmanager
def explained(repo: str, missing: str = "its files") -> Iterator[None]:
    """Turn whatever the hub's client raises into one line."""
    cache = constants.HF_HUB_CACHE
    try:
        yield
    except HeadraceError:
        raise
    except errors.GatedRepoError as error:
        raise HubError(
            f"{repo} is gated. Accept its terms on its hub page, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise HubError(f"{repo} has no such revision. Check what follows the @.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise HubError(
            f"{repo} is neither a path here nor a model on the hub. "
            "Check the spelling, or run `hf auth login` if it is private."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise HubError(
            f"{repo} is not complete in {cache}, which lacks {missing}, and HF_HUB_OFFLINE is set. "
            "Unset it to download."
        ) from error
    except Exception as error:
        code = error.errno if isinstance(error, OSError) else None
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = f"the disk of {cache} is full. Make room, or set HF_HOME to a larger disk"
        elif code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            remedy = f"{cache} cannot be written to. Set HF_HOME to a folder that can"
        else:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            remedy = (
                f"{cause}, and the cache lacks {missing}. "
                "Check the name and the connection, then run the command again"
            )
        raise HubError(f"Cannot download {repo}: {remedy}.") from error
