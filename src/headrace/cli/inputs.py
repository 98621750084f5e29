"""What `run` reads: piped text, files, a schema and a grammar."""

import errno
import json
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headrace.checkpoint.textfiles import MAX_BYTES, decode_text, read_json_object, read_text
from headrace.errors import RequestError

_STDIN = Path("-")
_PATIENCE_SECONDS = 5


def read_question(
    prompt: str | None, files: Sequence[Path], raw: bool, note: Callable[[str], None]
) -> str | None:
    """Piped text, each file and then the prompt. None starts a chat."""
    if prompt is not None and not (prompt if raw else prompt.strip()):
        raise RequestError("The prompt is empty; type one, or leave it out to chat.")
    documents = []
    if _STDIN not in files and not (sys.stdin and sys.stdin.isatty()):
        piped = _read_stdin(note)
        if piped.strip() or not (files or prompt):
            documents.append(_checked(piped, "Standard input"))
    for file in files:
        if file == _STDIN:
            documents.append(_checked(_read_stdin(note), "Standard input"))
        else:
            documents.append(_checked(read_text(file.expanduser(), RequestError), str(file)))
    # A raw prompt loses only the line ending that editors add.
    parts = [text.removesuffix("\n") if raw else text.lstrip("\n").rstrip() for text in documents]
    return "\n\n".join([*parts, prompt] if prompt else parts) or None


def read_schema(given: str) -> dict[str, Any]:
    if not given.lstrip().startswith("{"):
        return read_json_object(Path(given).expanduser(), RequestError)
    try:
        return dict(json.loads(given))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"--json-schema is not valid JSON: {error}. Correct it.") from None


def read_grammar(given: str) -> str:
    """Every GBNF grammar has the first of these, and every Lark grammar the second."""
    if "::=" in given or "start:" in given:
        return given
    return _checked(read_text(Path(given).expanduser(), RequestError), given)


def _read_stdin(note: Callable[[str], None]) -> str:
    if not (sys.stdin and sys.stdin.readable()):
        return ""
    hint = "Waiting for standard input to end. If it has no text for the model, add < /dev/null."
    reminder = threading.Timer(_PATIENCE_SECONDS, note, [hint])
    reminder.start()
    try:
        return decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input", RequestError)
    except OSError as error:
        if error.errno != errno.EBADF:  # `nohup` leaves it unreadable
            raise
        return ""
    finally:
        reminder.cancel()


def _checked(document: str, source: str) -> str:
    if not document.strip():
        raise RequestError(f"{source} is empty; give some text.")
    return document
