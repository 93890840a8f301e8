"""From the pieces of a job to OpenAI's responses, whole or as events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from fairdraw.errors import UserError
from fairdraw.language import Engine, Generation, Job, Options, Piece
from fairdraw.language.options import Settings
from fairdraw.server.errors import Refusal
from fairdraw.server.requests import Completion, Generating
from fairdraw.watermark import Key

_SHORTEST_GAP_SECONDS = 0.05
_NO_CHOICE = "These sampling options leave no choice among tokens, which is where a mark lies."
_TOO_SHORT = "The text is too short: its first tokens are never marked."


def can_be_marked(engine: Engine, options: Options) -> bool:
    sampling = Settings.for_model(engine.model, options).sampling
    with suppress(UserError):
        sampling.require_choice()
        return True
    return False


class Part(NamedTuple):
    row: int
    text: str
    result: Generation | None


class _Gatherer:
    """Joins quick pieces into parts. Each event takes a core from the model for a moment."""

    def __init__(self, send: Callable[[Part | Exception], None], streams: bool) -> None:
        self._send, self._streams = send, streams
        self._held: dict[int, tuple[str, float]] = {}

    def __call__(self, row: int, piece: Piece | Exception) -> None:
        if isinstance(piece, Exception):
            self._send(piece)
            return
        (text, due), now = self._held.get(row, ("", 0)), time.monotonic()
        text += piece.text
        if piece.result or (self._streams and text and now >= due):
            self._send(Part(row, text, piece.result))
            text, due = "", now + _SHORTEST_GAP_SECONDS
        self._held[row] = text, due


class Reply:
    """One request's choices. Choice i answers prompt i // n."""

    def __init__(self, body: Generating, key: Key | None, marked: bool) -> None:
        self._body, self._key, self._marked = body, key, marked
        self._prompts = [prompt for prompt in body.prompts() for _ in range(body.n or 1)]
        self._arrived: asyncio.Queue[Part | Exception] = asyncio.Queue()
        self._results: dict[int, Generation] = {}
        self._id = f"{'chatcmpl' if body.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._job: Job

    async def start(self, engine: Engine, request: Request) -> None:
        loop, options = asyncio.get_running_loop(), self._body.options()
        options["key"] = self._key if self._marked else None

        def send(item: Part | Exception) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._arrived.put_nowait, item)

        deliver = _Gatherer(send, bool(self._body.stream))
        self._job = await run_in_threadpool(engine.submit, self._prompts, deliver, **options)
        self._watching = asyncio.create_task(self._watch(request))

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._job.cancel()
        self._arrived.put_nowait(Refusal(400, "The client has left."))

    async def _parts(self) -> AsyncGenerator[Part]:
        try:
            while len(self._results) < len(self._prompts):
                if isinstance(part := await self._arrived.get(), Exception):
                    raise part if isinstance(part, Refusal) else Refusal.of(Exception())
                if part.result:
                    self._results[part.row] = part.result
                yield part
        finally:
            self._job.cancel()
            self._watching.cancel()

    def _lead(self, row: int) -> str:
        return self._prompts[row] if isinstance(self._body, Completion) and self._body.echo else ""

    def _watermark(self) -> dict[str, Any]:
        if not self._key:
            return {}
        reason = None if self._marked else _NO_CHOICE
        # An end token is no text, so it carries no mark.
        lengths = (len(x.token_ids) - (x.finish_reason == "stop") for x in self._results.values())
        if self._marked and any(length <= self._key.scores.width for length in lengths):
            reason = _TOO_SHORT
        return {"watermark": {"marked": not reason, "reason": reason}}

    def _usage(self) -> dict[str, Any]:
        many = self._body.n or 1
        asked = sum(x.prompt_tokens for x in self._results.values()) // many
        written = sum(len(x.token_ids) for x in self._results.values())
        return {
            "prompt_tokens": asked,
            "completion_tokens": written,
            "total_tokens": asked + written,
            "prompt_tokens_details": {"cached_tokens": self._job.cached_tokens // many},
        }

    def _envelope(self, choices: list[dict[str, Any]], **more: Any) -> dict[str, Any]:
        chat = "chat.completion" + ".chunk" * bool(self._body.stream)
        return {
            "id": self._id,
            "object": chat if self._body.is_chat else "text_completion",
            "created": self._created,
            "model": self._body.model,
            "choices": choices,
            **self._watermark(),
            **more,
        }

    def _choice(self, row: int, text: str, reason: str | None, first: bool) -> dict[str, Any]:
        choice = {"index": row, "logprobs": None, "finish_reason": reason}
        if not self._body.is_chat:
            return choice | {"text": self._lead(row) * first + text}
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return choice | {"delta" if self._body.stream else "message": message}

    async def whole(self) -> dict[str, Any]:
        async for _ in self._parts():
            pass
        results = sorted(self._results.items())
        choices = [self._choice(row, x.text, x.finish_reason, True) for row, x in results]
        return self._envelope(choices, usage=self._usage())

    async def events(self) -> AsyncIterator[str]:
        def event(data: dict[str, Any]) -> str:
            return f"data: {json.dumps(data)}\n\n"

        begun = set()
        try:
            async with aclosing(self._parts()) as parts:
                async for row, text, result in parts:
                    choice = self._choice(
                        row, text, result.finish_reason if result else None, row not in begun
                    )
                    begun.add(row)
                    yield event(self._envelope([choice]))
        except Refusal as refusal:
            yield event(refusal.body)
            return
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield event(self._envelope([], usage=self._usage()))
        yield "data: [DONE]\n\n"
