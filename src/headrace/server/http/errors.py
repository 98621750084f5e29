"""Errors as HTTP sees them, in each protocol's shape."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from headrace.engine.requests import QueueFullError
from headrace.errors import (
    ContextLengthError,
    HeadraceError,
    ModelError,
    PromptTooLongError,
    RequestError,
)

_BRANCH = re.compile(r"\[|^(constrained-\w+|str|int|float|bool)$")  # pydantic's names for them
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}

    def for_anthropic(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _ANTHROPIC_TYPES.get(self.status, kind), "message": self.message}
        return {"type": "error", "error": details}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.message}


def unsupported(param: str, remedy: str = "leave it out") -> ApiError:
    return ApiError(400, f"{param} is not supported; {remedy}", "unsupported_parameter", param)


def client_left() -> ApiError:
    return ApiError(499, "the client left")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def as_api_error(error: ApiError | HeadraceError | ValidationError) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            return _invalid(error)
        case PromptTooLongError():
            # Claude Code looks for this wording, and then compacts the conversation.
            message = (
                f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. Shorten it."
            )
            return ApiError(400, message, "context_length_exceeded")
        case ContextLengthError():
            return ApiError(400, str(error), "context_length_exceeded")
        case QueueFullError():
            return ApiError(429, str(error), "rate_limit_exceeded")
        case RequestError() | ModelError():
            return ApiError(400, str(error))
    return ApiError(500, str(error))


def _invalid(error: ValidationError) -> ApiError:
    # Of a union's branches, the client meant the one that got furthest, and had the right type.
    meant = max(
        error.errors(include_input=False, include_url=False),
        key=lambda one: (len(one["loc"]), not one["type"].endswith("_type")),
    )
    param = ".".join(step for step in map(str, meant["loc"]) if not _BRANCH.search(step))
    return ApiError(400, f"{param or 'the body'}: {meant['msg']}"[:500], param=param[:200])
