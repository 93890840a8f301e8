"""The one error type for mistakes that a user can mend."""

from collections.abc import Collection

_FLAGS = {"label": "class"}


class UserError(Exception):
    """Bad input or options. The message names the cause and the remedy."""


def require_between(option: str, value: float | None, lowest: float, highest: float) -> None:
    """Refuse a given `value` outside the closed range, or NaN."""
    if value is not None and not lowest <= value <= highest:
        raise UserError(f"{option} must be from {lowest:,} to {highest:,}, not {value}.")


def require_choice(option: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def refuse_options(given: Collection[str], unused: Collection[str], reason: str) -> None:
    """Names are Python's, such as `time_steps`."""
    for name in (name for name in unused if name in given):
        raise UserError(f"{reason}. Leave out --{_FLAGS.get(name, name).replace('_', '-')}.")


def require_all_between(
    option: str, values: Collection[float], lowest: float, highest: float, most: int = 20
) -> None:
    require_between(f"The number of values in {option}", len(values), 1, most)
    for value in values:
        require_between(option, value, lowest, highest)
