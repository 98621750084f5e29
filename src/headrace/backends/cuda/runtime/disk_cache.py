"""Results that are slow to work out and safe to lose: compiled kernels and calibrations."""

import hashlib
import uuid
from contextlib import suppress
from pathlib import Path

from headrace.platform.folders import cache_folder

DIGEST_BYTES = 32


def read(key: str) -> bytes | None:
    """None where the entry is missing or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    data = stored[DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == stored[:DIGEST_BYTES] else None


def write(key: str, data: bytes) -> bool:
    """Whether it could be stored. An entry appears whole or not at all."""
    partial = cache_folder() / f"{uuid.uuid4().hex}.partial"
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(data).digest() + data)
        partial.replace(_path(key))
    except OSError:
        return False
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)
    return True


def _path(key: str) -> Path:
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()
