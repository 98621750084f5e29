"""An evidence bundle on disk: a folder of files and a manifest of their hashes."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from headrace.measure.records import EvidenceError, R, Record, decoder, encode

FORMAT = "headrace-evidence"
VERSION = 2  # added ties and withheld prompts, as fields whose defaults are version 1's rules

MANIFEST = "manifest.json"
PLAN = "plan.json"
ENVIRONMENT = "environment.json"
TOKENS = "tokens.json"
SUMMARY = "summary.json"
REPORT = "report.md"

Kind = Literal["compare", "gate"]


@dataclass(frozen=True)
class Manifest(Record):
    format: str
    version: int
    kind: Kind
    sha256: dict[str, str]


@dataclass(frozen=True)
class Bundle:
    """The files that a manifest vouches for, by their names relative to the folder."""

    kind: Kind
    files: dict[str, bytes]

    def content(self, name: str) -> bytes:
        if name not in self.files:
            raise EvidenceError(f"the bundle has no {name}")
        return self.files[name]

    def record(self, kind: type[R], name: str) -> R:
        return decoder(kind)(self.content(name), name)

    def runs(self, kind: type[R]) -> list[R]:
        """Every raw run, in the order they were made."""
        names = [name for name in self.files if name.startswith("runs/")]
        decode = decoder(kind)
        return [decode(self.files[n], n) for n in sorted(names, key=lambda n: (len(n), n))]


class BundleWriter:
    """Changes a bundle so that the folder verifies after every `commit`."""

    def __init__(self, folder: Path, kind: Kind) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            used = any(folder.iterdir())
        except OSError as error:
            raise EvidenceError(f"cannot use {folder}: {error.strerror}; change --out") from None
        if used:
            raise EvidenceError(f"{folder} is not empty; give --out a new folder")
        self.folder = folder
        self.bundle = Bundle(kind, {})
        self._unwritten: set[str] = set()

    def put(self, name: str, content: bytes) -> None:
        self.bundle.files[name] = content
        self._unwritten.add(name)

    def commit(self) -> None:
        files = self.bundle.files
        hashes = {name: _digest(files[name]) for name in sorted(files)}
        manifest = encode(Manifest(FORMAT, VERSION, self.bundle.kind, hashes), indent=1)
        changes = {name: files[name] for name in self._unwritten} | {MANIFEST: manifest}
        # Everything is written before anything is renamed: a full disk keeps the last state.
        drafts = {name: self.folder / f".{index}.draft" for index, name in enumerate(changes)}
        try:
            for name, draft in drafts.items():
                (self.folder / name).parent.mkdir(exist_ok=True)
                draft.write_bytes(changes[name])
            for name, draft in drafts.items():
                os.replace(draft, self.folder / name)
        except OSError as error:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
            raise EvidenceError(
                f"cannot write to {self.folder}: {error.strerror}; the finished runs are kept"
            ) from None
        self._unwritten.clear()


def read_bundle(folder: Path) -> Bundle:
    """Read a bundle whose files are exactly those of its manifest, unchanged."""
    # Names come from the folder, never from the manifest, so that none can point outside it.
    paths = {
        path.relative_to(folder).as_posix(): path
        for path in (*folder.glob("*"), *folder.glob("runs/*"), *folder.glob("logs/*"))
        if path.is_file() and not path.is_symlink() and not path.name.startswith(".")
    }
    if MANIFEST not in paths:
        raise EvidenceError(f"{folder} has no {MANIFEST}; name the --out folder of compare or gate")
    manifest = _read_manifest(paths.pop(MANIFEST))
    if missing := manifest.sha256.keys() - paths.keys():
        raise EvidenceError(f"{min(missing)!r} is in the manifest but missing from the bundle")
    if extra := paths.keys() - manifest.sha256.keys():
        raise EvidenceError(f"{min(extra)!r} is not in the manifest; move it out of the bundle")
    files = {name: _read(path) for name, path in sorted(paths.items())}
    for name, content in files.items():
        if _digest(content) != manifest.sha256[name]:
            raise EvidenceError(f"{name!r} was changed: it does not match the manifest's hash")
    return Bundle(manifest.kind, files)


def _read_manifest(path: Path) -> Manifest:
    content = _read(path)
    try:
        header = json.loads(content)
        format_name, version = header["format"], header["version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        format_name = version = None
    if format_name != FORMAT:
        raise EvidenceError(f"{path} is damaged, or not the manifest of an evidence bundle")
    if version not in range(1, VERSION + 1):
        raise EvidenceError(
            f"the bundle has format version {version!r} and this Headrace reads up to {VERSION}; "
            "upgrade Headrace"
        )
    return decoder(Manifest)(content, MANIFEST)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EvidenceError(f"cannot read {path}: {error.strerror}") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
