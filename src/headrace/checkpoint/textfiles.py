"""Text and JSON files as people save them: with a byte-order mark, in UTF-16, with CRLF."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.checkpoint.damage import LFS_POINTER
from headrace.errors import HeadraceError, ModelError

# Room for any model's settings and tokenizer, and for any prompt.
MAX_BYTES = 64 << 20
MAX_JSON_VALUES = 400_000


def decode_text(data: bytes, source: object, error: type[HeadraceError] = ModelError) -> str:
    """Decode a file's bytes, with every line ending as LF. `source` names it in messages."""
    if len(data) > MAX_BYTES:
        raise _too_large(source, error)
    return _decode(data, source, error).replace("\r\n", "\n").replace("\r", "\n")


def parsed_bytes(json_text: bytes) -> int:
    """The most its strings can take: one wide character widens a whole string to four bytes."""
    return len(json_text) * (1 if json_text.isascii() and b"\\u" not in json_text else 4)


def read_text(path: Path, error: type[HeadraceError] = ModelError) -> str:
    """`error` is the class to raise, since a prompt's file is not a fault of the model."""
    return decode_text(_read(path, error), path, error)


def read_json_text(
    path: Path,
    error: type[HeadraceError] = ModelError,
    most_bytes: int = MAX_BYTES,
    most_values: int = MAX_JSON_VALUES,
) -> str:
    """JSON to be parsed, whose size is bounded because a stranger may have written it."""
    data = _read(path, error, most_bytes)
    if parsed_bytes(data) > most_bytes or sum(map(data.count, b",[{")) > most_values:
        raise _too_large(path, error)
    return _decode(data, path, error)


def read_json(path: Path, error: type[HeadraceError] = ModelError) -> Any:
    text = read_json_text(path, error)
    try:
        return json.loads(text)
    except json.JSONDecodeError as fault:
        reason = f"{fault.msg.removesuffix(' at')} at line {fault.lineno}, column {fault.colno}"
    except RecursionError:
        reason = "it is nested too deeply"
    except ValueError:
        reason = "it holds a number that is too long"
    raise error(f"{path} is not valid JSON: {reason}. Correct it or get a fresh copy.")


def read_json_object(path: Path, error: type[HeadraceError] = ModelError) -> dict[str, Any]:
    value = read_json(path, error)
    if not isinstance(value, dict):
        raise error(f"{path} does not hold a JSON object. Correct it or get a fresh copy.")
    return value


def _read(path: Path, error: type[HeadraceError], most_bytes: int = MAX_BYTES) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as fault:
        raise error(
            f"Cannot read {path}: {fault.strerror}. Check the path and its permissions."
        ) from fault
    if data.startswith(LFS_POINTER):
        raise error(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")
    return data


def _too_large(source: object, error: type[HeadraceError]) -> HeadraceError:
    return error(f"{source} is too large for a text of its kind. Check that it is the right one.")


def _decode(data: bytes, source: object, error: type[HeadraceError]) -> str:
    """By its byte-order mark, or without one by its first character, as RFC 4627 does."""
    encoding = json.detect_encoding(data)
    with suppress(UnicodeDecodeError):
        text = data.decode(encoding)
        # Spaces, line endings and plain ASCII do not come of reading text in the wrong byte order.
        is_sure = text.isascii() or " " in text or "\n" in text
        if "\0" not in text and (is_sure or not encoding.endswith(("-le", "-be"))):
            return text
    raise error(
        f"{source} is binary, or is not UTF-8 text. Save it as UTF-8, or as UTF-16 with a "
        "byte-order mark."
    )
