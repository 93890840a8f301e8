"""Who may call, how much they may send, and how often."""

import ipaddress
import math
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from fairdraw.server.errors import Refusal

MAX_BODY_BYTES = 4_000_000


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return (host or "").lower() == "localhost"


def _asked_host(request: Request) -> str:
    host = request.headers.get("host", "")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


class Gate:
    """Lets in those with the token. Without one, only callers on this machine that say so.

    A web page can reach a loopback port under a name of its own, which the Host header shows.
    """

    def __init__(self, app: ASGIApp, token: str | None = None) -> None:
        self._app, self._token = app, token

    def _objection(self, request: Request) -> Refusal | None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and secrets.compare_digest(
                given.strip().encode(), self._token.encode()
            ):
                return None
            message = "Give the server's token as the API key."
            return Refusal(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if is_loopback(_asked_host(request)) and is_loopback(
            request.client and request.client.host
        ):
            return None
        return Refusal(403, "Without a token, this server answers at localhost only.")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._objection(Request(scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)


async def read_body(request: Request) -> bytes:
    """A browser sends JSON to another site only with its leave, which this server never gives."""
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise Refusal(415, "Send JSON, with the header Content-Type: application/json.")
    too_large = Refusal(413, f"A body has at most {MAX_BODY_BYTES:,} bytes.", "body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect as error:
        raise Refusal(400, "The body was cut short.") from error
    return bytes(body)


class RateLimit:
    """At most `calls` in any minute, from all callers together: one caller has many addresses."""

    def __init__(self, calls: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._times, self._clock = deque[float](maxlen=calls), clock

    def take(self) -> None:
        now = self._clock()
        if len(self._times) == self._times.maxlen and (wait := self._times[0] + 60 - now) > 0:
            raise Refusal(
                429,
                f"Detection is limited to {self._times.maxlen} texts a minute.",
                "rate_limit_exceeded",
                headers={"Retry-After": str(math.ceil(wait))},
            )
        self._times.append(now)
