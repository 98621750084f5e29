"""The prompt cache's folder: checksummed files, of which the least recently used go first.

Several processes may share it. Nothing is synced, since a damaged file only costs a recomputation.
"""

import logging
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.arrays import Bytes
from headrace.errors import RequestError

logger = logging.getLogger(__name__)

VERSION = 1
_HEADER = struct.Struct("<8sII")  # the magic, the version, and a CRC-32 of the name and the data
_MAGIC = b"HRPROMPT"


class Entry(NamedTuple):
    name: str
    used_ns: int
    data: Bytes | None  # None if the file is already there


class CacheFolder:
    """Its files lie in a private folder inside `parent`, so that it never removes any other."""

    def __init__(self, parent: Path, limit: int) -> None:
        self._folder = parent.expanduser().absolute() / f"headrace-prompts-{os.getuid()}"
        self._limit = limit
        self._unreadable: set[str] = set()
        self._has_warned = False
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if self._folder.lstat().st_uid != os.getuid():
                raise RequestError(f"{self._folder} is another user's; give another --prompt-cache")
            self._folder.chmod(0o700)
        except OSError as error:
            raise RequestError(
                f"The prompt cache cannot be kept in {parent}: {error.strerror}"
            ) from None
        self.write([])  # the limit may have been lowered

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self._folder)) - self._unreadable
        except OSError:
            return set()

    def read(self, name: str, nbytes: int) -> Bytes | None:
        """None if the file is missing or damaged. It is then no longer among the `names`."""
        data = np.empty(nbytes, np.uint8)
        with suppress(OSError), (self._folder / name).open("rb") as file:
            header = file.read(_HEADER.size)
            if file.readinto(data.data) == nbytes and header == _header(name, data):
                return data
        try:
            (self._folder / name).unlink(missing_ok=True)
        except OSError:
            self._unreadable.add(name)
        return None

    def write(self, entries: Sequence[Entry]) -> bool:
        """Whether all were stored. An entry takes room only from files used before it."""
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            for name, used_ns, data in entries:
                if data is None:
                    with suppress(FileNotFoundError):
                        os.utime(self._folder / name, ns=(used_ns, used_ns))
            return self._write_new(entry for entry in entries if entry.data is not None)
        except OSError as error:
            if not self._has_warned:
                logger.warning("The prompt cache in %s cannot be written: %s", self._folder, error)
            self._has_warned = True
            return False

    def _write_new(self, entries: Iterable[Entry]) -> bool:
        files = self._newest_first()
        used = sum(size for _, size, _ in files)

        def make_room(nbytes: int, before_ns: float) -> bool:
            nonlocal used
            while used + nbytes > self._limit and files and files[-1][0] < before_ns:
                _, size, path = files.pop()
                path.unlink(missing_ok=True)
                used -= size
            return used + nbytes <= self._limit

        make_room(0, float("inf"))
        for name, used_ns, data in entries:
            assert data is not None
            size = _HEADER.size + data.nbytes
            if size > self._limit or not make_room(size, used_ns):
                return False
            self._store(name, used_ns, data)
            used += size
        return True

    def _newest_first(self) -> list[tuple[int, int, Path]]:
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.lstat()
                files.append((status.st_mtime_ns, status.st_size, path))
        return sorted(files, reverse=True)

    def _store(self, name: str, used_ns: int, data: Bytes) -> None:
        descriptor, partial = tempfile.mkstemp(".partial", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_header(name, data))
                file.write(data.data)
            os.utime(partial, ns=(used_ns, used_ns))
            os.replace(partial, self._folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)


def _header(name: str, data: Bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(data.data, zlib.crc32(name.encode())))
