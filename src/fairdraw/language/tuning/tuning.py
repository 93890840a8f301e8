"""`tune`: from a table to an adapter."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import torch

from fairdraw.errors import UserError
from fairdraw.files.adapters import Adapter, read_adapter, sample_weights
from fairdraw.files.hub import lasting_name, text_model_folder
from fairdraw.files.tokenizer import Tokenizer
from fairdraw.language.model import Source, end_tokens
from fairdraw.language.networks import read_config
from fairdraw.language.tuning import held_out
from fairdraw.language.tuning.adapting import as_tuned, new_adapter
from fairdraw.language.tuning.choices import Choices, checked, completed, make_plan
from fairdraw.language.tuning.examples import Encoder, Example, fingerprint
from fairdraw.language.tuning.objectives import Preference, Supervised, TextObjective
from fairdraw.language.tuning.rows import Rows, Table, read_rows
from fairdraw.language.tuning.scorer import Scorer
from fairdraw.language.tuning.scorers import choose_precision, load_scorer
from fairdraw.language.tuning.trees import Answer
from fairdraw.nets import lora
from fairdraw.progress import Progress, Report, silent
from fairdraw.training import team
from fairdraw.training.devices import choose_device
from fairdraw.training.loop import Trainer, batch_indices
from fairdraw.training.run import Run, require_unchanged
from fairdraw.training.supervise import recent_loss, supervise

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    """The figures count the whole run, before a resume too.

    Attributes:
        method: "supervised" or "dpo".
        examples: How many were trained on, repeats counted.
        seconds: Those of training and of the reference scores, but not of the held-out check.
        first_loss, last_loss: The first step's, and the mean over the last tenth of the steps.
        held_out: By measure: `loss`, and for DPO `accuracy`. Empty if nothing was held out.
        rows: How many were `tuned` on, `held_out` and `truncated`; and how many were left out as
            `incomplete`, `emptied` by truncation, or `identical` in both answers.
    """

    method: str
    examples: int
    steps: int
    seconds: float
    first_loss: float
    last_loss: float
    held_out: dict[str, held_out.Comparison]
    rows: dict[str, int]
    adapter: Path


def tune(
    model: Source,
    table: Table,
    out: Source,
    *,
    init: Source | None = None,
    test: Table | None = None,
    resume: bool = False,
    device: str | None = None,
    force: bool = False,
    report: Report = silent,
    **choices: Unpack[Choices],
) -> TuneResult:
    """Tune a LoRA adapter: by DPO if the table has `chosen` and `rejected`, or else supervised.

    Args:
        table: A table's path, or its rows as dictionaries.
        out: The adapter's folder, which is also the run's.
        init: An adapter to start from. With it the model is also DPO's reference.
        test: A table to measure on, instead of holding prompts out.
        resume: Continue the run in `out`. A new `epochs` is its new total; other options must
            stay as they were, or be left out.

    Raises:
        KeyboardInterrupt: On Ctrl-C, after saving.
    """
    name, given, run = os.fspath(model), checked(choices), Run(Path(out).expanduser())
    if test is not None and "holdout" in given:
        raise UserError("--test and --holdout both say what to measure on. Give one of them.")
    if (run.folder / "config.json").exists():
        raise UserError(f"{out} holds a model, which an adapter would change. Change --out.")
    place, rows = choose_device(device), read_rows(table)
    method = "dpo" if rows.are_preferences else "supervised"
    with run.claimed(resume, force), torch.random.fork_rng([]):
        folder = text_model_folder(name)
        config = read_config(name, folder)
        config = config.get("text_config") or config
        start = None if init is None or resume else read_adapter(init)
        stored, state = run.read([method]) if resume else ({}, {})
        if resume:
            require_unchanged({k: v for k, v in given.items() if k != "epochs"}, stored["choices"])
            chosen = stored["choices"] | given
        else:
            context = config.get("max_position_embeddings") or config.get("n_positions") or 1 << 24
            chosen = completed(given, rows.are_preferences, context, start)
            chosen["precision"] = chosen["precision"] or choose_precision(folder, place)
        if start:
            start.require_made_for(name, folder)

        examples, held, counts = _prepare(folder, config, rows, test, chosen)
        plan = make_plan(chosen, len(examples))
        network: dict[str, Any] = {"model": lasting_name(name), "sample": sample_weights(folder)}
        description = {
            "method": method,
            "plan": asdict(plan),
            "choices": chosen,
            "network": network,
            "data": {"rows": counts, "fingerprint": [fingerprint(examples), fingerprint(held)]},
        }
        if resume:
            _require_same_job(run, stored, description)

        scorer, adapter = _load(name, folder, place, chosen, start)
        objective, check = (_objective(each, scorer, chosen) for each in (examples, held))
        trainer = Trainer(scorer, objective, plan)
        log.info(
            "Tuning %s parameters (%s) on %s examples, for %s steps in %s on %s; %s held out.",
            f"{sum(each.numel() for each in trainer.average.values()):,}", method,
            f"{len(examples):,}", f"{plan.steps:,}", chosen["precision"], place, f"{len(held):,}",
        )  # fmt: skip
        if resume:
            trainer.restore(state)
            del state
        else:
            _score_start(trainer, scorer, objective, check, report)
        if isinstance(objective, Preference):
            objective.reference = trainer.constants["reference"]
        supervise(trainer, run, description, report)
        if team.current().leads:
            as_tuned(adapter, scorer, **network).write(run.folder)

    comparisons = {}
    if held:
        after = check.scores(scorer, lambda done: report(Progress("Checking", done)))
        comparisons = held_out.compare(check, trainer.constants["held_out"], after)
    losses = trainer.losses[0], recent_loss(trainer.losses)
    totals = plan.examples or 0, trainer.step, trainer.seconds
    return TuneResult(method, *totals, *losses, comparisons, counts, run.folder)


def _prepare(
    folder: Path,
    config: Mapping[str, Any],
    rows: Rows,
    test: Table | None,
    chosen: Mapping[str, Any],
) -> tuple[list[Example], list[Example], dict[str, int]]:
    tokenizer = Tokenizer(folder)
    vocabulary = config.get("vocab_size") or tokenizer.size
    options = (chosen[name] for name in ("max_length", "raw", "system"))
    encoder = Encoder(tokenizer, end_tokens(folder, tokenizer), vocabulary, *options)
    examples, counts = encoder.examples(rows)
    if test is None:
        examples, held = held_out.hold_out(examples, chosen["holdout"], chosen["seed"])
    elif (tests := read_rows(test)).are_preferences != rows.are_preferences:
        raise UserError(f"{tests.name} and {rows.name} must both hold preferences, or neither.")
    else:
        held = held_out.apart_from(examples, encoder.examples(tests)[0])
    return examples, held, {"tuned": len(examples), "held_out": len(held), **counts}


def _require_same_job(run: Run, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if stored["network"]["sample"] != wanted["network"]["sample"]:
        raise UserError(f"{run.folder} tunes {stored['network']['model']}. Give that model.")
    if stored["data"]["fingerprint"] != wanted["data"]["fingerprint"]:
        raise UserError(
            f"This is not the data that {run.folder} was tuned on. Give the same table and the "
            "same --test, or start a new run."
        )
    if wanted["plan"]["steps"] < stored["step"]:
        raise UserError("With --resume, --epochs is the new total. Give more than is done.")


def _load(
    name: str, folder: Path, device: torch.device, chosen: Mapping[str, Any], start: Adapter | None
) -> tuple[Scorer, Adapter]:
    targets = chosen["targets"]
    scorer = load_scorer(name, folder, device, chosen["precision"], Scorer.head in (targets or ()))
    adapter = start or new_adapter(scorer, targets, chosen["rank"], chosen["alpha"], chosen["seed"])
    adapter.require_shapes(scorer.shapes)
    lora.attach(scorer.module, adapter.layers, adapter.scale)
    # Compile the kernels, or load them, before the clock starts.
    scorer.to(device)([Answer.of([0, 0], 1)]).sum().backward()
    return scorer, adapter


def _objective(
    examples: Sequence[Example], scorer: Scorer, chosen: Mapping[str, Any]
) -> TextObjective:
    if chosen["beta"]:
        return Preference(examples, scorer.pass_rows, chosen["beta"])
    return Supervised(examples, scorer.pass_rows)


def _score_start(
    trainer: Trainer, scorer: Scorer, objective: TextObjective, check: TextObjective, report: Report
) -> None:
    """All that is ever needed of the starting policy, so that no copy of it is kept."""
    if len(check):
        trainer.constants["held_out"] = check.scores(
            scorer, lambda done: report(Progress("Checking", done))
        )
    if isinstance(objective, Preference):
        started, first = time.monotonic(), batch_indices(trainer.plan, 0, len(objective)).tolist()
        trainer.constants["reference"] = objective.scores(
            scorer, lambda done: report(Progress("Scoring the reference", done)), first
        )
        trainer.seconds = time.monotonic() - started
