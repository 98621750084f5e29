"""Naming the conversation that a request belongs to, so that Ray sends its turns to one replica."""

import hashlib
import re
import secrets
from typing import Any

from headrace.server.http.bodies import Json
from headrace.server.store import Store

_OPENING_CHARACTERS = 2048  # a prompt that is still shorter is cheap to read again
_RESPONSE_ID = re.compile(rb'"id":"(resp_\w+)"')


class Sessions:
    def __init__(self, nbytes: int) -> None:
        self._by_response = Store(nbytes)

    def of(self, caller: str, body: Json) -> str:
        if isinstance(earlier := body.get("previous_response_id"), str) and earlier:
            return self._by_response.get(caller, earlier) or "unknown"
        opening = _opening(body) or secrets.token_hex()
        return hashlib.sha256(f"{caller}\n{opening}".encode(errors="replace")).hexdigest()

    def note_response(self, caller: str, session: str, data: bytes) -> bool:
        """Whether this part of a reply has the id by which a later request may continue it."""
        if found := _RESPONSE_ID.search(data):
            self._by_response.put(caller, found[1].decode(), session)
        return bool(found)


def _opening(body: Json) -> str:
    """A system prompt is the same in many conversations, and some clients change it every turn."""
    turns = body.get("messages") or body.get("input")
    if isinstance(turns, list):
        asked = (turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
        return _text(next(asked, {}).get("content"))
    if turns:
        return _text(turns)
    prompt = body.get("prompt") or body.get("input_prefix")
    return str(prompt[:_OPENING_CHARACTERS]) if isinstance(prompt, str | list) else ""


def _text(content: Any) -> str:
    """Clients turn a string into parts, and move cache marks between them."""
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""
