"""The options of `tune`: their limits, their defaults, and the plan that follows from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from fairdraw.errors import UserError, require_between, require_choice
from fairdraw.files.adapters import MAX_RANK, Adapter
from fairdraw.language.tuning.scorers import PRECISIONS
from fairdraw.nets.lora import SCALE
from fairdraw.training.plan import Plan

_DEFAULTS = {"rank": 8, "batch_size": 8, "seed": 0, "raw": False}
_SUPERVISED = {"epochs": 2, "learning_rate": 5e-4}
_PREFERENCES = {"epochs": 1, "learning_rate": 2e-4, "beta": 0.1}
_LONGEST_BY_DEFAULT = 4096


class Choices(TypedDict, total=False):
    """None means the default.

    Attributes:
        rank, alpha: An update is α/rank times a product of that rank. By default 8 and twice that.
        targets: The layers to adapt, such as `q_proj`. By default all linear ones but the output.
        beta: How closely DPO holds to the reference; by default 0.1.
        epochs: Passes over the examples: by default 2, or 1 for DPO.
        batch_size: Examples per optimiser step; by default 8.
        learning_rate: AdamW's peak rate: by default 5e-4, or 2e-4 for DPO.
        max_length: Longer texts lose their ends. By default the context, up to 4,096 tokens.
        holdout: The share of prompts to measure on instead. By default a tenth, up to 300.
        raw: Join prompts and answers as they are, even if the model has a chat template.
        system: A system message for the rows that have none.
        precision: Of matrix products: "float32" or "bfloat16". By default bfloat16 where the
            checkpoint is stored in it and the hardware has it.
        seed: By default 0.
    """

    rank: int | None
    alpha: float | None
    targets: Sequence[str] | None
    beta: float | None
    epochs: float | None
    batch_size: int | None
    learning_rate: float | None
    max_length: int | None
    holdout: float | None
    raw: bool | None
    system: str | None
    precision: str | None
    seed: int | None


def checked(choices: Choices) -> dict[str, Any]:
    """Those that are given."""
    if unknown := choices.keys() - Choices.__annotations__:
        raise TypeError(f"tune() has no option {unknown.pop()!r}")
    given: dict[str, Any] = {name: value for name, value in choices.items() if value is not None}
    for name, lowest, highest in (
        ("rank", 1, MAX_RANK),
        ("alpha", 1e-3, 100_000),
        ("beta", 1e-6, 1000),
        ("epochs", 1e-3, 100_000),
        ("batch_size", 1, 1_000_000),
        ("learning_rate", 1e-9, 10),
        ("max_length", 2, 1 << 24),
        ("holdout", 0, 0.5),
        ("seed", 0, 2**63 - 1),
    ):
        require_between(f"--{name.replace('_', '-')}", given.get(name), lowest, highest)
    require_choice("--precision", given.get("precision"), PRECISIONS)
    if targets := given.pop("targets", None):
        listed = targets if isinstance(targets, str) else ",".join(targets)
        given["targets"] = sorted(set(listed.replace(",", " ").split()))
    return given


def completed(
    given: Mapping[str, Any], are_preferences: bool, context: int, init: Adapter | None
) -> dict[str, Any]:
    if "beta" in given and not are_preferences:
        raise UserError("--beta is for DPO, which needs the columns chosen and rejected.")
    require_between("--max-length", given.get("max_length"), 2, context)
    choices: dict[str, Any] = dict.fromkeys(Choices.__annotations__) | _DEFAULTS
    choices |= _PREFERENCES if are_preferences else _SUPERVISED
    choices |= {"max_length": min(context, _LONGEST_BY_DEFAULT), **given}
    choices["alpha"] = choices["alpha"] or SCALE * choices["rank"]
    if init:
        own = {"rank": init.rank, "alpha": init.alpha, "targets": sorted(init.layers)}
        for name, value in own.items():
            if given.get(name, value) != value:
                raise UserError(f"With --init, the adapter keeps its own {name}. Leave that out.")
        choices |= own
    return choices


def make_plan(choices: Mapping[str, Any], size: int) -> Plan:
    examples, batch_size = max(1, round(choices["epochs"] * size)), min(choices["batch_size"], size)
    steps = math.ceil(examples / batch_size)
    return Plan(
        steps=steps,
        seconds=None,
        batch_size=batch_size,
        micro_batch_size=1,
        optimiser="adamw",
        learning_rate=choices["learning_rate"],
        warmup_steps=min(40, math.ceil(steps / 20)),
        seed=choices["seed"],
        examples=examples,
    )
