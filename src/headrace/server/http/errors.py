"""Errors as HTTP sees them, in each protocol's shape."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from headrace.engine.requests import QueueFullError
from headrace.errors import ContextLengthError, HeadraceError, ModelError, RequestError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}

    def for_anthropic(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _ANTHROPIC_TYPES.get(self.status, kind), "message": self.message}
        return {"type": "error", "error": details}


def unsupported(param: str, remedy: str = "leave it out") -> ApiError:
    return ApiError(400, f"{param} is not supported; {remedy}", "unsupported_parameter", param)


def too_long(length: str, context: int) -> ApiError:
    # Claude Code looks for this wording, and then compacts the conversation.
    return ApiError(
        400,
        f"prompt is too long: {length} tokens > {context} maximum. Shorten it, or start the "
        "server with a larger --context.",
        "context_length_exceeded",
    )


def as_api_error(error: ApiError | HeadraceError | ValidationError) -> ApiError:
    match error:
        case ApiError():
            return error
        case ValidationError():
            # Of a union's branches, the one that got furthest is the one the client meant.
            worst = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
            steps = (str(step) for step in worst["loc"])
            param = ".".join(step for step in steps if "[" not in step and step != "str")
            return ApiError(400, f"{param or 'the body'}: {worst['msg']}"[:500], param=param[:200])
        case ContextLengthError():
            return ApiError(400, str(error), "context_length_exceeded")
        case QueueFullError():
            return ApiError(429, str(error), "rate_limit_exceeded")
        case RequestError() | ModelError():
            return ApiError(400, str(error))
    return ApiError(500, str(error))
