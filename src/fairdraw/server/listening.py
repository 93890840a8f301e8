"""A port, and an application on it."""

import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from fairdraw.errors import UserError, require_between

_GRACE_SECONDS = 3


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any that is free."""
    require_between("--port", port, 0, 65_535)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(
            f"Cannot listen at {host}:{port}: {cause}. Change --host or --port."
        ) from error
    # Connections inherit this. Without it, a token waits for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(
    app: ASGIApp,
    listener: socket.socket,
    ready: Callable[[str], object],
    headers: list[tuple[str, str]] | None = None,
) -> None:
    """Until interrupted. `ready` is given the address, at which calls are taken from then on."""
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        app,
        headers=headers,
        log_level="warning",
        proxy_headers=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    config.load()
    ready(f"http://{f'[{host}]' if ':' in host else host}:{port}")
    uvicorn.Server(config).run([listener])
