"""`generate`, and its streaming and batched forms."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

import numpy as np

from fairdraw.errors import UserError, require_between
from fairdraw.language.decoding import Batch, Decoding, Round
from fairdraw.language.memory import Memory
from fairdraw.language.model import Source, TextModel, as_model
from fairdraw.language.options import Options, Prompt, Settings
from fairdraw.language.request import Request
from fairdraw.language.text import TextStream

DEFAULT_BATCH_SIZE, MAX_BATCH_SIZE = 8, 1024
# Long sequences take more than one place in a batch, which bounds the caches' memory.
_TOKENS_PER_PLACE = 2048


@dataclass(frozen=True)
class Generation:
    """One finished text.

    Attributes:
        row: The prompt's place among those given, from 0.
        token_ids: The new tokens, the end token or the one that completed a stop string included.
        finish_reason: "stop" for an end token or a stop string, or "length".
        drafted: The draft tokens proposed, of which `accepted` are in the output.
        seconds: The time of the passes that it took part in, of which reading the prompt took
            `prompt_seconds`.
        probabilities: If asked for, the model's own probability of each token: before any
            temperature, penalty or truncation.
    """

    row: int
    prompt: Prompt
    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    drafted: int
    accepted: int
    target_passes: int
    seconds: float
    prompt_seconds: float
    seed: int
    probabilities: list[float] | None

    @property
    def tokens_per_second(self) -> float:
        """In decoding, after the prompt was read."""
        return len(self.token_ids) / (self.seconds - self.prompt_seconds)

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def tokens_per_pass(self) -> float:
        return len(self.token_ids) / self.target_passes

    def as_dict(self) -> dict[str, Any]:
        rates = ("tokens_per_second", "acceptance", "tokens_per_pass")
        fields = vars(self) | {name: getattr(self, name) for name in rates}
        if self.probabilities is None:
            del fields["probabilities"]
        return fields


@dataclass(frozen=True)
class Piece(Round):
    """A round of a stream. The last one also has the `result`."""

    result: Generation | None


class Task(NamedTuple):
    """A numbered prompt that has been checked and tokenised."""

    row: int
    prompt: Prompt
    settings: Settings
    request: Request

    @classmethod
    def of(cls, model: TextModel, row: int, prompt: Prompt, settings: Settings) -> "Task":
        return cls(row, prompt, settings, settings.request(model, prompt))


def _result(task: Task, decoding: Decoding) -> Generation | None:
    rounds = decoding.rounds
    if not (reason := rounds[-1].finish_reason):
        return None
    probabilities = [value for each in rounds for value in each.probabilities or ()]
    return Generation(
        row=task.row,
        prompt=task.prompt,
        text="".join(each.text for each in rounds),
        token_ids=[token for each in rounds for token in each.token_ids],
        finish_reason=reason,
        prompt_tokens=len(decoding.request.prompt),
        drafted=sum(len(each.draft_ids) for each in rounds),
        accepted=sum(each.accepted for each in rounds),
        target_passes=len(rounds),
        seconds=decoding.seconds,
        prompt_seconds=decoding.prompt_seconds,
        seed=task.settings.seed,
        probabilities=probabilities or None,
    )


class Texts:
    """A `Batch` of up to `size` places, in terms of prompts and pieces of text."""

    def __init__(
        self, model: TextModel, size: int, memory: Memory | None = None, reading: int = sys.maxsize
    ) -> None:
        self._model, self._size = model, size
        self._batch = Batch(model.network, model.drafts, memory, reading)
        self._tasks: dict[Decoding, Task] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def has_room(self, task: Task) -> bool:
        reserved = sum(each.request.capacity for each in (task, *self._tasks.values()))
        return not self or (len(self) < self._size and reserved <= self._size * _TOKENS_PER_PLACE)

    def add(self, task: Task) -> Decoding:
        row, prompt, settings, request = task
        before = request.prompt if settings.continues(self._model, prompt) else ()
        text = TextStream(self._model.tokenizer.decode, request.stop, before)
        rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(row,)))
        self._tasks[decoding := self._batch.add(request, text, rng)] = task
        return decoding

    def remove(self, decoding: Decoding) -> None:
        del self._tasks[decoding]
        self._batch.remove(decoding)

    def clear(self) -> None:
        """After a failure, when no cache can be trusted."""
        self._tasks.clear()
        self._batch.running.clear()

    def step(self) -> Iterator[tuple[Decoding, Piece]]:
        for decoding, added in self._batch.step():
            if result := _result(self._tasks[decoding], decoding):
                del self._tasks[decoding]
            yield decoding, Piece(**vars(added), result=result)


def decode_rows(
    model: TextModel, rows: Iterable[tuple[int, Prompt]], settings: Settings, batch_size: int
) -> Iterator[Piece]:
    """The rounds of numbered prompts. A place that falls free is filled at once."""
    texts, waiting = Texts(model, batch_size), (Task.of(model, *row, settings) for row in rows)
    upcoming = next(waiting, None)
    while upcoming or texts:
        while upcoming and texts.has_room(upcoming):
            texts.add(upcoming)
            upcoming = next(waiting, None)
        yield from (piece for _, piece in texts.step())


def _prepare(model: TextModel | Source, options: Options) -> tuple[TextModel, Settings]:
    Settings.from_options(options)  # a mistake should not wait for the model to load
    model = as_model(model)
    return model, Settings.for_model(model, options)


def stream(
    model: TextModel | Source, prompt: Prompt, **options: Unpack[Options]
) -> Iterator[Piece]:
    """As `generate`, a round at a time. The pieces' texts join up to the result's."""
    model, settings = _prepare(model, options)
    return decode_rows(model, [(0, prompt)], settings, 1)


def generate(model: TextModel | Source, prompt: Prompt, **options: Unpack[Options]) -> Generation:
    """Draw a text from the model's own law, under the sampling options.

    Args:
        model: What `load_model` gave, or a name or folder to load with its defaults.
        prompt: A text, which goes through the chat template if there is one, or a list of
            messages, each with a `role` and `content`.
        options: See `Options`.
    """
    (last,) = deque(stream(model, prompt, **options), maxlen=1)
    assert last.result
    return last.result


def generate_many(
    model: TextModel | Source,
    prompts: Iterable[Prompt],
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    **options: Unpack[Options],
) -> Iterator[Generation]:
    """As `generate`, for prompts that share passes. Results come as they finish: see `row`."""
    require_between("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    if isinstance(prompts, str):
        raise UserError("generate_many takes a list of prompts. For one, call generate.")
    model, settings = _prepare(model, options)
    pieces = decode_rows(model, enumerate(prompts), settings, batch_size)
    return (piece.result for piece in pieces if piece.result)
