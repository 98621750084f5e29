"""Serving the page's files."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from headrace.server.http.replies import Endpoint

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_files() -> dict[str, Endpoint]:
    """By path. None needs the API key, since the page is what asks for it."""
    folder = Path(__file__).parent
    files = [file for file in folder.rglob("*") if file.suffix in _MEDIA_TYPES]
    endpoints = {f"/ui/{file.relative_to(folder).as_posix()}": _serving(file) for file in files}
    endpoints["/"] = endpoints.pop("/ui/index.html")
    return endpoints


def _serving(file: Path) -> Endpoint:
    content = file.read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, 200, _HEADERS, _MEDIA_TYPES[file.suffix])

    return endpoint
