"""Refusals, in OpenAI's shape."""

import re
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from fairdraw.errors import UserError
from fairdraw.language import BusyError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPTION = re.compile(r"--([a-z]+(?:-[a-z]+)*)")


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        self.status, self.headers = status, headers
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        # A client's lone surrogates, quoted back, could not be encoded.
        message, param = (x and x.encode(errors="replace").decode()[:500] for x in (message, param))  # type: ignore[assignment]
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, BusyError):
            return cls(429, str(error), "queue_full", headers={"Retry-After": "1"})
        if isinstance(error, UserError):
            # The library names its options as the command line does.
            names = [name.replace("-", "_") for name in _OPTION.findall(str(error))]
            message = _OPTION.sub(lambda match: match[1].replace("-", "_"), str(error))
            code = "context_length_exceeded" if "has a context of" in message else None
            return cls(400, message, code, names[0] if names else None)
        if isinstance(error, ValidationError):
            first = max(error.errors(), key=lambda each: len(each["loc"]))
            place = ".".join(map(str, first["loc"]))
            param = str(first["loc"][0]) if place else None
            return cls(400, f"{place or 'The body'}: {first['msg']}.", first["type"], param)
        if isinstance(error, HTTPException):
            message = f"{error.detail}. The base URL ends in /v1; see /v1/models."
            return cls(error.status_code, message, headers=dict(error.headers or {}))
        return cls(500, "The server failed on this request. Its log has the cause.")

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self.headers)


async def refuse(_: Any, error: Exception) -> JSONResponse:
    return Refusal.of(error).response()
