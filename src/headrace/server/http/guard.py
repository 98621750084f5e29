"""Who may talk to the server: the Host header, cross-origin pages and the API key."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.server.http.errors import ApiError
from headrace.server.http.replies import error_response
from headrace.server.settings import Settings

_CALLER = "headrace.caller"


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, open_paths: Collection[str]) -> None:
        """`open_paths` need no key."""
        self._app = app
        self._settings = settings
        self._open_paths = open_paths
        self._keys = [_digest(key.encode()) for key in settings.api_keys]
        # Preflight requests carry no key, so they are answered before it is checked.
        self._after_origin: ASGIApp = self._check_key
        if settings.allowed_origins:
            self._after_origin = CORSMiddleware(
                self._check_key,
                allow_origins=sorted(settings.allowed_origins),
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif problem := self._foreign(Headers(scope=scope)):
            await error_response(ApiError(403, problem), scope["path"])(scope, receive, send)
        else:
            await self._after_origin(scope, receive, send)

    def _foreign(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = host
        # A hostile page can point a name of its own at this machine, but not an address.
        known = {name, "*"} & {"localhost", *self._settings.allowed_hosts}
        if not known and not _is_address(name):
            return f"the host {name!r} is not allowed; start the server with --allow-host"
        own = (None, f"http://{host}", f"https://{host}")
        if origin not in own and not {origin, "*"} & self._settings.allowed_origins:
            return f"the origin {origin!r} is not allowed; start the server with --allow-origin"
        return None

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        scope[_CALLER] = self._identify(Headers(scope=scope)) if self._keys else ""
        if caller_of(scope) is None and scope["path"] not in self._open_paths:
            error = ApiError(401, "the API key is missing or wrong", "invalid_api_key")
            app = error_response(error, scope["path"])
        await app(scope, receive, send)

    def _identify(self, headers: Headers) -> str | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for offered in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(offered.encode("latin-1").strip())
            if any(hmac.compare_digest(digest, key) for key in self._keys):
                return digest.hex()
        return None


def caller_of(scope: Scope) -> str | None:
    """Tells one key from another. Empty where none is needed, and None without a right one."""
    caller: str | None = scope[_CALLER]
    return caller


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(key).digest()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
