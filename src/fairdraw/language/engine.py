"""Decoding for many callers at once, on a thread of its own."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, Unpack

from fairdraw.errors import UserError, require_between
from fairdraw.language.decoding import Decoding
from fairdraw.language.generation import DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE, Piece, Task, Texts
from fairdraw.language.memory import Memory
from fairdraw.language.model import TextModel
from fairdraw.language.options import Options, Prompt, Settings

log = logging.getLogger(__name__)

DEFAULT_QUEUE, DEFAULT_CACHE_TOKENS = 64, 8192
# How many draft tokens pay depends on the batch, so a seed repeats its text only at a fixed number.
_SEEDED_DRAFT_LENGTH = 3


class BusyError(UserError):
    """The queue is full."""


@dataclass(eq=False)
class Job:
    """Prompts under way. `cached_tokens` counts those of their tokens that were not read again."""

    deliver: Callable[[int, Piece | Exception], object]
    cached_tokens: int = 0
    cancelled: bool = False

    def cancel(self) -> None:
        """From any thread. Its places are free from the next pass on."""
        self.cancelled = True


class Engine:
    """Up to `batch_size` texts share passes, and `queue` more may wait.

    What was read for recent texts is kept, up to `cache_tokens`, for prompts that begin alike.
    """

    def __init__(
        self,
        model: TextModel,
        batch_size: int = DEFAULT_BATCH_SIZE,
        queue: int = DEFAULT_QUEUE,
        cache_tokens: int = DEFAULT_CACHE_TOKENS,
    ) -> None:
        self.check(batch_size, queue, cache_tokens)
        self.model, self.places = model, batch_size + queue
        memory = Memory(cache_tokens) if cache_tokens and model.network.rewinds else None
        self._texts = Texts(model, batch_size, memory, model.network.pass_tokens)
        self._waiting: deque[tuple[Job, Task]] = deque()
        self._running: dict[Decoding, tuple[Job, Task]] = {}
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="fairdraw engine", daemon=True)
        self._thread.start()

    @staticmethod
    def check(batch_size: int, queue: int, cache_tokens: int) -> None:
        require_between("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
        require_between("--queue", queue, 0, 100_000)
        require_between("--cache-tokens", cache_tokens, 0, 10**9)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    @property
    def load(self) -> int:
        """The texts that are running or waiting."""
        with self._changed:
            return sum(not job.cancelled for job, _ in (*self._running.values(), *self._waiting))

    def _require_room(self, count: int) -> None:
        if count > self.places:
            raise UserError(f"Ask for at most {self.places} texts at once, not {count:,}.")
        if self.load + count > self.places:
            raise BusyError(f"All {self.places} places are taken. Try again in a moment.")

    def submit(
        self,
        prompts: Sequence[Prompt],
        deliver: Callable[[int, Piece | Exception], object],
        **options: Unpack[Options],
    ) -> Job:
        """The engine's thread calls `deliver` with a prompt's place and each piece, or a failure.

        Raises:
            BusyError: At once, if the queue has no room for all the prompts.
        """
        self._require_room(len(prompts))
        if options.get("seed") is not None and options.get("draft_length") is None:
            options["draft_length"] = _SEEDED_DRAFT_LENGTH
        settings, job = Settings.for_model(self.model, options), Job(deliver)
        tasks = [Task.of(self.model, *each, settings) for each in enumerate(prompts)]
        with self._changed:
            self._require_room(len(prompts))
            self._waiting.extend((job, task) for task in tasks)
            self._changed.notify()
        return job

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._running or self._closed)
                if self._closed:
                    return
            try:
                self._admit()
                self._step()
            except Exception as error:  # it must not end the thread that all callers wait on
                log.exception("A pass failed, and with it the texts that shared it.")
                self._fail(error)

    def _admit(self) -> None:
        for decoding in [each for each, (job, _) in self._running.items() if job.cancelled]:
            self._texts.remove(decoding)
            with self._changed:
                del self._running[decoding]
        with self._changed:
            self._waiting = deque(each for each in self._waiting if not each[0].cancelled)
        while self._waiting and self._texts.has_room(self._waiting[0][1]):
            job, task = self._waiting[0]
            try:
                decoding = self._texts.add(task)
            except Exception as error:  # such as no memory for its cache, which the others have
                job.cancel()
                job.deliver(task.row, error)
                return
            job.cached_tokens += decoding.cached_tokens
            with self._changed:
                self._running[decoding] = self._waiting.popleft()

    def _step(self) -> None:
        for decoding, piece in self._texts.step():
            job, task = self._running[decoding]
            if piece.result:
                with self._changed:
                    del self._running[decoding]
            if not job.cancelled:
                job.deliver(task.row, piece)

    def _fail(self, error: Exception) -> None:
        self._texts.clear()
        with self._changed:
            failed, self._running = list(self._running.values()), {}
        for job, task in failed:
            if not job.cancelled:
                job.cancel()
                job.deliver(task.row, error)
