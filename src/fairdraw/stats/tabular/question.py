"""What is asked of a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from fairdraw.errors import UserError, require_choice
from fairdraw.stats.arrays import as_method, is_finite_target
from fairdraw.stats.equations import FAMILIES, Equation
from fairdraw.stats.results import ALTERNATIVES, as_level
from fairdraw.stats.sample import Quantile


@dataclass(frozen=True, kw_only=True)
class Question:
    """The options of `estimate` and `plan`. Strings name columns, unless said otherwise.

    Attributes:
        label: Empty where a row has no label.
        prediction: One column, or one for each class's probability.
        positive: The class to count.
        shares: Treat numbers as classes, and estimate each one's share.
        formula: The terms of a regression, such as "age + sex".
        family: By default logistic for two classes, and else linear.
        by: Estimate each group, and their differences.
        versus: The label and prediction of a second system, scored on the same rows.
        id: Rows with one id count once.
        cross_fit: Terms from which to train a predictor on the labels.
        fill_missing: Give a neutral value to missing predictions, which keeps the interval valid.
        null: The value that p-values test. Differences and coefficients have 0 by default.
        lam, interval, target, weight, strata, cluster: As in `fairdraw.stats.Options`.
    """

    label: str = "label"
    prediction: str | Sequence[str] = "prediction"
    positive: object = None
    shares: bool = False
    quantile: float | None = None
    formula: str | None = None
    family: str | Equation | None = None
    by: str | None = None
    versus: tuple[str, str] | None = None
    weight: str | None = None
    strata: str | None = None
    cluster: str | None = None
    id: str | None = None
    cross_fit: str | None = None
    fill_missing: bool = False
    level: float = 0.95
    lam: float | None = None
    interval: str = "default"
    target: str = "population"
    null: float | None = None
    alternative: str = "two-sided"
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", as_level(self.level))
        as_method(self.lam, self.interval)
        is_finite_target(self.target)
        require_choice("--alternative", self.alternative, ALTERNATIVES)
        if self.quantile is not None:
            Quantile(self.quantile)
        if isinstance(self.family, str):
            require_choice("--family", self.family, FAMILIES)
        if self.family and self.formula is None:
            raise UserError("--family chooses a regression. Give its terms with --formula.")
        targets = {
            "--shares": self.shares or None,
            "--quantile": self.quantile,
            "--formula": self.formula,
            "--versus": self.versus,
        }
        if len(asked := [name for name, value in targets.items() if value is not None]) > 1:
            raise UserError(f"{' and '.join(asked)} ask for different things. Choose one.")
        if self.cross_fit and self.versus:
            raise UserError("--cross-fit trains one predictor, and --versus needs two. Choose one.")
