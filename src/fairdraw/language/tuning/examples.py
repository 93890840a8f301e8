"""From a table's rows to the tokens that are trained on."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fairdraw.errors import UserError
from fairdraw.files.names import listing
from fairdraw.files.tokenizer import Messages, Tokenizer
from fairdraw.language.tuning.rows import Cell, Row, Rows
from fairdraw.language.tuning.trees import Answer, common_length

log = logging.getLogger(__name__)

_LEFT_OUT = {
    "incomplete": "an empty cell",
    "emptied": "no room for an answer within --max-length",
    "identical": "two answers that are the same, or are so within --max-length",
}


class Example(NamedTuple):
    """The assistant's turns of one row, or its chosen and rejected answer.

    Examples of one prompt have the same `group`, and are held out together.
    """

    answers: tuple[Answer, ...]
    group: bytes


@dataclass(frozen=True)
class Encoder:
    """Prompts are encoded as `generate` encodes them, so that what is tuned is what is used."""

    tokenizer: Tokenizer
    end_tokens: Sequence[int]
    vocabulary: int
    max_length: int
    raw: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if not self.end_tokens:
            raise UserError("This model names no end token, so it cannot learn to stop.")
        if self.raw and self.system is not None:
            raise UserError("A system message needs the chat template. Leave out --raw.")

    def examples(self, table: Rows) -> tuple[list[Example], dict[str, int]]:
        """Also counts the rows that are cut, and those left out for each reason."""
        examples, rows = [], defaultdict(list, incomplete=table.incomplete)
        for row in table.rows:
            try:
                whole = list(self._answers(row, table.are_preferences))
            except UserError as error:
                raise table.at(row.number, error) from error
            answers, fate = self._fit(whole, table.are_preferences)
            rows[fate].append(row.number)
            if answers:
                examples.append(Example(answers, _group(row, whole)))
        for fate, reason in _LEFT_OUT.items():
            if rows[fate]:
                log.warning("Left out for %s: %s of %s.", reason, _count(rows[fate]), table.name)
        if cut := rows["truncated"]:
            log.warning("Cut at %d tokens: %s of %s.", self.max_length, _count(cut), table.name)
        if not examples:
            causes = "; ".join(reason for fate, reason in _LEFT_OUT.items() if rows[fate])
            raise UserError(f"No row of {table.name} is left to tune on. They have {causes}.")
        return examples, {fate: len(rows[fate]) for fate in ("truncated", *_LEFT_OUT)}

    def _fit(self, whole: list[Answer], is_pair: bool) -> tuple[tuple[Answer, ...], str]:
        answers = [Answer(each.packed[: 4 * self.max_length], each.start) for each in whole]
        fate = "whole" if answers == whole else "truncated"
        answers = [each for each in answers if each.scored > 0]
        if len(answers) < (2 if is_pair else 1):
            return (), "emptied"
        if is_pair:
            # What both answers begin with cancels in the loss. This also settles where the prompt
            # ends if its last token merges into one answer only.
            start = common_length(*(each.tokens for each in answers))
            answers = [Answer(each.packed, start) for each in answers]
            if not all(each.scored for each in answers):
                return (), "identical"
        return tuple(answers), fate

    def _answers(self, row: Row, is_pair: bool) -> Iterator[Answer]:
        plain = self.raw or not row.prompt or not (self.tokenizer.template or self.system)
        if plain and isinstance(row.prompt, str) and isinstance(row.answers[0], str):
            found = self._continuations(row.prompt, map(str, row.answers), is_pair)
        elif self.raw:
            raise UserError("A conversation needs the chat template. Leave out --raw.")
        else:
            found = [turn for answer in row.answers for turn in self._turns(row, answer, is_pair)]
        for tokens, start in found:
            if max(tokens) >= self.vocabulary:
                raise UserError("It holds a token that the model has no weights for.")
            yield Answer.of(tokens, start)

    def _continuations(
        self, prompt: str, answers: Iterable[str], is_pair: bool
    ) -> list[tuple[list[int], int]]:
        """Each answer is tokenised with its prompt, as the last token of that may merge into it."""
        lead, texts = self._plain(prompt), [self._plain(prompt + answer) for answer in answers]
        starts = [common_length(np.array(lead), np.array(text)) for text in texts]
        # Nothing scores a first token. A lone text can do without; a choice of answers cannot.
        opening = []
        if not min(starts) and (prompt or is_pair):
            named = self.tokenizer.named_id("bos_token")
            opening = [self.end_tokens[0] if named is None else named]
        return [
            ([*opening, *text, self.end_tokens[0]], max(1, len(opening) + start))
            for text, start in zip(texts, starts, strict=True)
        ]

    def _plain(self, text: str) -> list[int]:
        """With at most one start token, and no end token last."""
        tokens = self.tokenizer.encode(text)
        if tokens[:2] == [self.tokenizer.named_id("bos_token")] * 2:
            del tokens[0]
        while len(tokens) > 1 and tokens[-1] in self.end_tokens:
            del tokens[-1]
        return tokens

    def _turns(self, row: Row, answer: Cell, is_pair: bool) -> list[tuple[list[int], int]]:
        """Each turn is rendered after its own history, which some templates later rewrite."""
        before, after = _messages("user", row.prompt), _messages("assistant", answer)
        if self.system is not None and not any(x["role"] == "system" for x in before):
            before = [{"role": "system", "content": self.system}, *before]
        if not before:
            raise UserError("The conversation starts with the assistant. Put a prompt first.")
        messages = [*before, *after]
        ends = [i for i in range(len(before), len(messages)) if messages[i]["role"] == "assistant"]
        if is_pair:
            return [self._turn(before, messages[: ends[-1] + 1])]
        turns = []
        for end in ends:
            turns.append(self._turn(messages[:end], messages[: end + 1]))
            if turns[-1][1] >= self.max_length:
                break
        return turns

    def _turn(self, history: Messages, whole: Messages) -> tuple[list[int], int]:
        lead = self.tokenizer.encode_chat(history)
        tokens = self.tokenizer.encode_chat(whole, awaiting_reply=False)
        if not (start := common_length(np.array(lead), np.array(tokens))):
            raise UserError("The chat template does not put the prompt first. Pass --raw.")
        # What a template puts after the turn's end, such as a line break, is never generated.
        ends = [at for at in range(start, len(tokens)) if tokens[at] in self.end_tokens]
        while len(ends) > 1 and not self.tokenizer.decode(tokens[ends[-2] : ends[-1]]).strip():
            del ends[-1]
        return tokens[: ends[-1] + 1] if ends else [*tokens, self.end_tokens[0]], start


def _messages(role: str, cell: Cell) -> Messages:
    return [{"role": role, "content": cell}] if isinstance(cell, str) else cell


def _group(row: Row, answers: list[Answer]) -> bytes:
    """A row without a prompt goes by its text, or by the start that its two texts share."""
    if row.prompt:
        key = " ".join(" ".join(x["content"] for x in _messages("", row.prompt)).split())
        return hashlib.sha256(key.encode()).digest()
    shared = common_length(answers[0].tokens, answers[-1].tokens)
    return hashlib.sha256(
        answers[0].packed[: 4 * shared] if shared > 1 else answers[0].packed
    ).digest()


def _count(numbers: list[int]) -> str:
    return f"{len(numbers):,} row{'s' * (len(numbers) > 1)} ({listing(numbers, 5)})"


def fingerprint(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        for answer in example.answers:
            digest.update(f"{answer.start} {answer.length}".encode() + answer.packed)
        digest.update(example.group)
    return digest.hexdigest()
