"""Reading a request's JSON body, within limits."""

import json
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from headrace.server.http.errors import ApiError
from headrace.server.settings import MAX_BODY_BYTES, MAX_JSON_DEPTH


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB; send less")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError(415, "compressed bodies are not supported; send plain JSON")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body ended early") from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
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
