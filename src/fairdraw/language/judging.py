"""`predict`: a model's verdict on each text of a table, with results that survive a stop."""

import hashlib
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Protocol

from fairdraw.errors import UserError, require_between
from fairdraw.files.hub import read_model_json, text_model_folder
from fairdraw.files.journal import Record, check_journal, journal_path, open_journal
from fairdraw.files.tables import find_column, scan_table, table_errors
from fairdraw.language.model import Source, load_model
from fairdraw.language.networks import resolve_device
from fairdraw.language.yes_no import YesNoJudge
from fairdraw.progress import Progress, Report, silent

log = logging.getLogger(__name__)

_CHARACTERS_PER_TEXT = 1000


class Judge(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...

    def __call__(self, texts: Sequence[str]) -> list[Record]: ...


@dataclass(frozen=True)
class Predicted:
    """`rows` were predicted by this call, and `resumed` before. `meaning` is `prediction`'s."""

    rows: int
    resumed: int
    meaning: str
    seconds: float


def _load_judge(
    name: str, question: str | None, positive: str | None, device: str | None
) -> tuple[Judge, str]:
    folder = text_model_folder(name)
    kinds = (read_model_json(str(folder), ["config.json"]) or {}).get("architectures") or []
    if not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        if not (question and question.strip()) or positive is not None:
            raise UserError(
                f"{name} is not a text classifier. Give a causal model a yes/no --question, and "
                "no --class."
            )
        model = load_model(name, draft="none", device=device)
        return YesNoJudge(model, question), "the probability of yes"
    if question is not None:
        raise UserError(f"{name} is a classifier with classes of its own. Leave out --question.")
    from fairdraw.language.stock.classifier import Classifier

    judge = Classifier(folder, resolve_device(device), positive)
    other = "the likeliest class" if len(judge.columns) > 2 else "the model's score"
    return judge, other if judge.counted is None else f"the probability of {judge.counted}"


def _batches(texts: Sequence[str], size: int) -> list[list[str]]:
    """Texts of like length share a batch, so that little is padding. Long ones go in fewer."""
    batches: list[list[str]] = []
    for text in sorted(texts, key=len, reverse=True):
        room = min(size, size * _CHARACTERS_PER_TEXT // len(batches[-1][0])) if batches else 0
        if room and len(batches[-1]) < room:
            batches[-1].append(text)
        else:
            batches.append([text])
    return batches


def _tell_doubts(records: Sequence[Record]) -> None:
    if count := sum(bool(each.get("truncated")) for each in records):
        log.warning("%d texts were too long, and were judged by their start.", count)
    if count := sum(each.get("prediction") is None for each in records):
        log.warning("%d rows have no text, and so no prediction.", count)
    answered = [each["answered"] for each in records if each.get("answered") is not None]
    if answered and (share := fmean(answered)) < 0.2:
        log.warning(
            "The model begins with yes or no only %.0f%% of the time. Reword --question.",
            100 * share,
        )


def predict(
    model: Source,
    table: Source,
    out: Source,
    *,
    text: str = "text",
    question: str | None = None,
    positive: str | None = None,
    batch_size: int = 16,
    resume: bool = False,
    force: bool = False,
    device: str | None = None,
    report: Report = silent,
) -> Predicted:
    """Write `table` to `out` with a column `prediction`. Equal texts are judged once.

    Args:
        model: A text classifier, or a causal model to be asked `question`.
        text: The column of texts.
        question: A yes/no question, which follows the text; or a whole prompt with `{text}` in it.
        positive: The classifier's class whose probability is wanted. Of two, by default the yes.
        resume: Keep the rows that a stopped run finished.
    """
    import polars as pl

    require_between("--batch-size", batch_size, 1, 1024)
    name, table, out = os.fspath(model), Path(table), Path(out)
    rows = scan_table(table)
    column = find_column(rows, text)
    check_journal(out, table, resume, force)
    with table_errors(table):
        inputs = rows.collect()
        texts = inputs[column].cast(pl.String).fill_null("").str.strip_chars().to_list()
    if not any(texts):
        raise UserError(f"The column {column!r} of {table} has no texts. Choose one with --text.")
    judge, meaning = _load_judge(name, question, positive, device)
    job = repr((str(Path(name).resolve()) if Path(name).exists() else name, question, meaning))

    def digest(cell: str) -> str:
        return hashlib.sha256((job + cell).encode()).hexdigest()[:12]

    with open_journal(out, resume) as journal:
        for row, record in journal.records.items():
            if not 0 <= row < len(texts) or record.get("job") != digest(texts[row]):
                raise UserError(
                    f"{journal_path(out)} was made from another model, question or table. Give the "
                    "same ones, or choose another output."
                )
        resumed, started = len(journal.records), time.perf_counter()
        waiting: dict[str, list[int]] = {}
        for row, cell in enumerate(texts):
            if row not in journal.records:
                waiting.setdefault(cell, []).append(row)
        journal.add({row: {"job": digest("")} for row in waiting.pop("", [])})
        total, done = sum(map(len, waiting)), 0
        for batch in _batches([*waiting], batch_size):
            pairs = zip(batch, judge(batch), strict=True)
            journal.add(
                {
                    row: found | {"job": digest(cell)}
                    for cell, found in pairs
                    for row in waiting[cell]
                }
            )
            done += sum(map(len, batch))
            report(Progress("Predicting", done / total, f"{len(journal.records):,} rows"))
        seconds = time.perf_counter() - started
        _tell_doubts([*journal.records.values()])
        # A JSON Lines output is its own journal, and needs the digests to be resumed again.
        journal.finish(inputs, [*judge.columns, *["job"] * (journal_path(out) == out)])
    return Predicted(len(texts) - resumed, resumed, meaning, seconds)
