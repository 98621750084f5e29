"""The listening socket, and uvicorn on it."""

import socket

import uvicorn

from headrace.errors import RequestError
from headrace.server.app import create_app
from headrace.server.service import Service

# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_IDLE_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a clash shows before the model loads."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found)  # IPv4 if there is a choice
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise RequestError(f"Cannot listen on {host!r} ({error}). Give another --host.") from None
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise RequestError(
            f"Cannot listen on {host} port {port} ({error.strerror}). Give another --port."
        ) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(service: Service) -> uvicorn.Server:
    """On SIGTERM or Ctrl-C it refuses new connections and lets running replies finish."""
    config = uvicorn.Config(
        create_app(service),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=service.settings.drain_seconds,
    )
    return uvicorn.Server(config)
