"""The commands `estimate`, `plan` and `conformal`, as functions of tables."""

from fairdraw.stats.tabular.answers import Answer
from fairdraw.stats.tabular.estimating import estimate
from fairdraw.stats.tabular.planning import Plan, plan
from fairdraw.stats.tabular.predicting import ConformalTable, conformal
from fairdraw.stats.tabular.question import Question

__all__ = ["Answer", "ConformalTable", "Plan", "Question", "conformal", "estimate", "plan"]
