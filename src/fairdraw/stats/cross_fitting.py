"""Predictions from a model that has to be trained on the labels (Zrnic and Candès, 2024)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fairdraw.errors import UserError, require_between
from fairdraw.stats.arrays import as_array, as_numbers, numbered
from fairdraw.stats.design import Floats

# From so many labels, boosted trees usually beat a linear model.
_TREES_FROM = 2000


def _default_model(labels: int) -> Any:
    from sklearn import ensemble, linear_model, pipeline, preprocessing

    if labels >= _TREES_FROM:
        return ensemble.HistGradientBoostingRegressor(random_state=0)
    ridge = linear_model.RidgeCV(np.geomspace(0.1, 1e4, 11))
    return pipeline.make_pipeline(preprocessing.StandardScaler(), ridge)


def cross_fit(
    x: ArrayLike,
    labels: ArrayLike,
    unlabelled_x: ArrayLike,
    model: Any = None,
    *,
    folds: int = 10,
    clusters: ArrayLike | None = None,
    unlabelled_clusters: ArrayLike | None = None,
    seed: int = 0,
) -> tuple[Floats, Floats]:
    """Predictions for the labelled and the unlabelled rows, to give to any estimating function.

    Every row, or cluster, falls in a fold, and is predicted by a model that saw no label of that
    fold. So both kinds of row get predictions of the same law.

    Args:
        labels: Numbers; 0 and 1 for two classes.
        model: A scikit-learn estimator, which is cloned. By default ridge regression, or boosted
            trees from 2,000 labels.
    """
    from sklearn.base import clone

    require_between("--folds", folds, 2, 100)
    require_between("--seed", seed, 0, 2**63 - 1)
    y = as_numbers(labels, "labels")
    known, others = as_array(x, "x", len(y), axes=2), as_array(unlabelled_x, "unlabelled_x", axes=2)
    every = np.concatenate([known, others]) if len(others) else known
    units = np.arange(len(every))
    if clusters is not None:
        sides = [as_array(clusters, "clusters", len(y))]
        sides += [as_array(unlabelled_clusters, "unlabelled_clusters", len(others))] * bool(
            len(others)
        )
        units = numbered(np.concatenate(sides), "clusters")[1]
    if len(with_labels := np.unique(units[: len(y)])) < 2 * folds:
        raise UserError(
            f"{folds} folds need {2 * folds} labelled rows or clusters. Use fewer folds."
        )
    rng = np.random.default_rng(seed)
    fold_of = rng.integers(folds, size=units.max() + 1)
    fold_of[with_labels] = rng.permutation(len(with_labels)) % folds
    fold_of, found = fold_of[units], np.empty(len(every))
    common = every[rng.permutation(len(every))[:10_000]]
    levels = np.empty(folds)
    for fold in range(folds):
        training = fold_of[: len(y)] != fold
        fitted = clone(_default_model(len(y)) if model is None else model)
        fitted.fit(known[training], y[training])
        found[fold_of == fold] = _predict(fitted, every[fold_of == fold])
        levels[fold] = _predict(fitted, common).mean()
    # A fold with high labels lowers its own model's level. Left in, λ would be tuned to that.
    found -= (levels - levels.mean())[fold_of]
    return found[: len(y)], found[len(y) :]


def _predict(model: Any, x: Any) -> Floats:
    if hasattr(model, "predict_proba"):
        return model.predict_proba(x) @ np.asarray(model.classes_, float)
    return np.ravel(model.predict(x))
