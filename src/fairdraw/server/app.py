"""The routes."""

import time
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from fairdraw.errors import UserError, require_between
from fairdraw.language import Engine
from fairdraw.server.errors import Refusal, refuse
from fairdraw.server.guards import Gate, RateLimit, read_body
from fairdraw.server.replies import Reply, can_be_marked
from fairdraw.server.requests import Chat, Completion, Detecting, Generating
from fairdraw.watermark import Key, detect

DEFAULT_DETECT_LIMIT = 10


def check_options(has_key: bool, only_marked: bool, detect_limit: int, token: str | None) -> None:
    require_between("--detect-limit", detect_limit, 0, 1_000_000)
    if only_marked and not has_key:
        raise UserError("--only-marked needs a --key to mark with.")
    if token is not None and not (
        token.isascii() and token.isprintable() and token.split() == [token]
    ):
        raise UserError("The token must be ASCII, without spaces, and not empty.")


def create_app(
    engine: Engine,
    *,
    key: Key | None = None,
    names: Sequence[str] = (),
    token: str | None = None,
    only_marked: bool = False,
    detect_limit: int = DEFAULT_DETECT_LIMIT,
) -> FastAPI:
    """An ASGI application. `serve` describes the options."""
    check_options(key is not None, only_marked, detect_limit, token)
    if key:
        key.require_for(engine.model.name, engine.model.tokenizer)
    names = list(dict.fromkeys([*names, engine.model.name]))
    started, limit = int(time.time()), RateLimit(detect_limit)
    app = FastAPI(openapi_url=None)
    app.add_middleware(Gate, token=token)
    for kind in (Refusal, UserError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    def card(name: str) -> dict[str, Any]:
        if name not in (*names, PurePath(engine.model.name).name):
            message = f"This server has the model {names[0]}. Ask for that, or serve with --name."
            raise Refusal(404, message, "model_not_found", "model")
        return {"id": name, "object": "model", "created": started, "owned_by": "fairdraw"}

    async def answer(request: Request, kind: type[Generating]) -> Response:
        body = kind.model_validate_json(await read_body(request))
        card(body.model)
        marked = bool(key) and (only_marked or can_be_marked(engine, body.options()))
        await (reply := Reply(body, key, marked)).start(engine, request)
        if not body.stream:
            return JSONResponse(await reply.whole())
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(reply.events(), 200, unbuffered, "text/event-stream")

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return card(name)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, Chat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, Completion)

    @app.post("/v1/detect")
    async def detection(request: Request) -> dict[str, Any]:
        if not (key and detect_limit):
            raise Refusal(404, "This server does not detect: it has no key, or detection is off.")
        body = Detecting.model_validate_json(await read_body(request))
        limit.take()
        found = await run_in_threadpool(detect, body.text, key, level=body.level)
        # Not where the evidence lies, which would show what to edit.
        return {name: getattr(found, name) for name in ("verdict", "p_value", "scored_tokens")}

    return app
