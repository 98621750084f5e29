"""Reading a request's JSON body, within limits."""

import asyncio
import json
import re
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.types import Receive

from headrace.server.allowance import Lease
from headrace.server.http.errors import ApiError, client_left
from headrace.server.settings import MAX_BODY_BYTES, MAX_JSON_DEPTH

Json = dict[str, Any]

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ASTRAL = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_NOT_ASCII = re.compile(rb"[\x80-\xff]|\\u")

# What one costs as a Python object, with its validated form and the template's copies.
_VALUE_BYTES = 80
_STRING_BYTES = 128
_LIST_BYTES = 256
_OBJECT_BYTES = 2560


async def read_body(request: Request, lease: Lease, patience: float) -> bytearray:
    """`lease` grows with what has arrived, so that a slow sender holds little."""
    too_large = f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB; send less"
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError(415, "compressed bodies are not supported; send plain JSON")
    body, more = bytearray(), True
    while more:
        try:
            async with asyncio.timeout(patience):
                message = await request.receive()
        except TimeoutError:
            raise ApiError(408, f"the body stopped for {patience:g} seconds") from None
        if message["type"] == "http.disconnect":
            raise client_left()
        chunk, more = message.get("body", b""), message.get("more_body", False)
        if len(body) + len(chunk) > MAX_BODY_BYTES:
            raise ApiError(413, too_large)
        lease.resize(lease.nbytes + len(chunk))
        body += chunk
    return body


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@dataclass(frozen=True)
class Weight:
    """The most bytes that parsing a body takes."""

    document: int  # the whole body as a string, which goes once it is parsed
    text: int  # the characters of its strings
    structure: int


def weigh(body: bytearray, limit: int) -> Weight:
    """Allocates next to nothing, and stops once the structure alone is over `limit`."""
    if not json.detect_encoding(body).startswith("utf-8"):
        return Weight(2 * len(body), 2 * len(body), len(body) * _OBJECT_BYTES // 6)

    def structure_of(start: int, end: int) -> int:
        weights = ((b",", _VALUE_BYTES), (b"[", _LIST_BYTES), (b"{", _OBJECT_BYTES))
        return sum(body.count(mark, start, end) * weight for mark, weight in weights)

    text = structure = done = 0
    for string in _STRING.finditer(body):
        start, end = string.span()
        # Guarding a text against control tokens may cut it at each "<".
        strings = 1 + body.count(b"<", start, end)
        structure += structure_of(done, start) + strings * _STRING_BYTES
        if structure > limit:
            break
        done, length = end, end - start
        # Python stores a whole string at the width of its widest character.
        if _NOT_ASCII.search(body, start, end):
            escapes = body.count(b"\\u", start, end) - body.count(b"\\\\u", start, end)
            length = max(length - 5 * escapes, length // 6)
            length *= 4 if _ASTRAL.search(body, start, end) else 2
        text += length
    structure += structure_of(done, len(body))
    astral = any(lead in body for lead in range(0xF0, 0xF5))
    return Weight(len(body) * (1 if body.isascii() else 5 if astral else 3), text, structure)


def parse_object(body: bytearray) -> Json:
    too_deep = ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [member for items in members for member in items if type(member) in (dict, list)]
        if not level:
            return value
    raise too_deep


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
