"""Formulas such as `age + sex` as matrices of terms."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from fairdraw.errors import UserError
from fairdraw.stats.design import Floats

MAX_TERMS = 2000


@contextmanager
def _formula_errors(formula: str) -> Iterator[None]:
    from formulaic.errors import FormulaicError

    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (FormulaicError, SyntaxError, ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot use the formula {formula!r}: {cause}. Write terms as in `age + sex`, with "
            "backticks round a name that has spaces or hyphens."
        ) from error


def split_formula(formula: str) -> tuple[str | None, str]:
    """The label's column, if there is one before a `~`, and the terms."""
    label, _, terms = formula.rpartition("~")
    return label.strip().strip("`") or None, terms


def terms_of(formula: str, columns: Iterable[str]) -> str:
    """With backticks round the columns' names: `education-num` would else be a subtraction."""
    odd = sorted((name for name in columns if re.search(r"\w\W+\w", name)), key=len, reverse=True)
    names = "|".join(map(re.escape, odd)) or "(?!)"
    pattern = re.compile(rf"`[^`]*`|(?<!\w)({names})(?!\w)", re.IGNORECASE)
    return pattern.sub(
        lambda found: f"`{found[1]}`" if found[1] else found[0], split_formula(formula)[1]
    )


def variables(formula: str) -> list[str]:
    from formulaic import Formula

    with _formula_errors(formula):
        return sorted(map(str, Formula(formula).required_variables))


def term_matrix(
    formula: str, columns: Mapping[str, pl.Series], rows: int
) -> tuple[Floats, list[str]]:
    import pandas as pd
    from formulaic import model_matrix

    def as_pandas(name: str, cells: pl.Series) -> Any:
        if cells.dtype != pl.String:
            return cells.to_numpy()
        if len(names := cells.unique().sort()) > MAX_TERMS:
            raise UserError(
                f"{name!r} has over {MAX_TERMS:,} values, each a term. Merge or drop it."
            )
        codes = cells.cast(pl.Enum(names)).to_physical().to_numpy()
        return pd.Categorical.from_codes(codes, names.to_list())

    frame = pd.DataFrame({n: as_pandas(n, cells) for n, cells in columns.items()}, range(rows))
    with _formula_errors(formula):
        matrix = model_matrix(formula, frame, output="numpy", na_action="ignore", context={})
    x, names = np.ascontiguousarray(matrix, float), list(matrix.model_spec.column_names)
    if not 0 < len(names) <= MAX_TERMS:
        raise UserError(f"The formula gives {len(names):,} terms. Give 1 to {MAX_TERMS:,}.")
    for index in np.flatnonzero(~np.isfinite(x).all(0)):
        raise UserError(f"The term {names[index]} is not finite in some rows. Change the formula.")
    return x, names
