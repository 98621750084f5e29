"""A hub model's headers without its weights, in sparse files that open like the real ones."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headrace.checkpoint.adapter import ADAPTER_CONFIG
from headrace.checkpoint.gguf_files import shard_names
from headrace.checkpoint.gguf_header import holds_header, read_gguf_header
from headrace.checkpoint.hub.remote import Repository
from headrace.checkpoint.hub.selection import weight_files
from headrace.checkpoint.pooling import POOLING_FILES
from headrace.checkpoint.safetensors_files import CONFIG, INDEX, MAX_INDEX_BYTES
from headrace.checkpoint.safetensors_header import MAX_HEADER_BYTES
from headrace.sizes import KIB

FIRST_READ = 128 * KIB
AT_ONCE = 8
_EDGE = 4 * KIB


class HeaderFetcher:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._vocabulary = b""

    def fetch(self, gguf: str | None, folder: Path) -> list[str]:
        """Put stand-ins for a GGUF model, or else the safetensors one, in the folder.

        Returns the names of the weights' files.
        """
        if gguf:
            files, fetch_one = shard_names(gguf), self._gguf
        else:
            listed = self._repository.files.keys()
            settings = {CONFIG, INDEX, ADAPTER_CONFIG, *filter(POOLING_FILES.fullmatch, listed)}
            for file in listed & settings:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(self._repository.read(file, 0, MAX_INDEX_BYTES + 1))
            files, fetch_one = weight_files(folder, self._repository.files), self._safetensors
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
        _in_parallel(lambda file: fetch_one(file, folder / file), files)
        return files

    def _safetensors(self, file: str, path: Path) -> None:
        start = self._repository.read(file, 0, FIRST_READ)
        length = int.from_bytes(start[:8], "little")
        if length <= MAX_HEADER_BYTES:
            start += self._repository.read(file, len(start), 8 + length)
        path.write_bytes(start)
        os.truncate(path, self._repository.size(file))

    def _gguf(self, file: str, path: Path) -> None:
        size, step = self._repository.size(file), FIRST_READ
        with path.open("wb", buffering=0) as out:
            out.write(self._with_known_vocabulary(file, self._repository.read(file, 0, step)))
            while out.tell() < size and not holds_header(path):  # nothing states its length
                out.write(self._repository.read(file, out.tell(), out.tell() + step))
                step *= 2
            out.truncate(size)
            header = read_gguf_header(path)
            for tensor in header.tensors.values():
                # The only values that a model reads while it is built: its rotary factors.
                if tensor.name.startswith("rope_") and tensor.nbytes <= FIRST_READ:
                    start = out.seek(tensor.data.offset)
                    out.write(self._repository.read(file, start, start + tensor.nbytes))
        if (span := header.metadata.vocabulary_span()) and len(span) > FIRST_READ:
            with path.open("rb") as stored:
                self._vocabulary = os.pread(stored.fileno(), len(span), span.start)

    def _with_known_vocabulary(self, file: str, start: bytes) -> bytes:
        """A repository's quantisations share a vocabulary, which is nearly all of each header.

        One that begins and ends like the last, and is as long, is not fetched again.
        """
        known = self._vocabulary
        if known and (at := start.find(known[:_EDGE])) >= 0:
            end = at + len(known)
            rest = self._repository.read(file, end - _EDGE, end + FIRST_READ)
            if rest.startswith(known[-_EDGE:]):
                return start[:at] + known + rest[_EDGE:]
        return start


def _in_parallel(action: Callable[[str], None], files: Iterable[str]) -> None:
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        list(pool.map(action, files))
    finally:
        pool.shutdown(cancel_futures=True)
