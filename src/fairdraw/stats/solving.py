"""The prediction-powered root of an estimating equation, with its intervals."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from fairdraw.errors import UserError
from fairdraw.stats.design import Design, Errors, Floats
from fairdraw.stats.equations import Equation, Glm
from fairdraw.stats.fits import Fit, Method, Tuning, jackknife_fit, normal_fit
from fairdraw.stats.means import smallest_step

# Few enough that separated labels, which add about 1 to θ a step, fail before they saturate.
_MOST_STEPS, _MOST_HALVINGS = 28, 30
_MOST_LEVERAGE = 0.9
# Less than a mean allows for, by simulation: leverage already widens a regression's intervals.
_UNSEEN_ERRORS = 0.15


class NoRootError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "These labels do not settle every coefficient: some terms separate them perfectly, or "
            "hardly occur among them. Label more rows, or drop or merge terms."
        )


def find_root(
    total: Callable[[Floats], tuple[Floats, Floats]], theta: Floats
) -> tuple[Floats, Floats]:
    """The root and the inverse Jacobian there, by Newton's method with a step that must help."""
    score, jacobian = total(theta)
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        for _ in range(_MOST_STEPS):
            step = (inverse := np.linalg.inv(jacobian)) @ score
            if (size := np.linalg.norm(step)) <= 1e-6 * (np.linalg.norm(theta) + 1e-6):
                return theta - step, np.asarray(inverse, float)
            for _ in range(_MOST_HALVINGS):
                score, jacobian = total(theta - step)
                if np.linalg.norm(inverse @ score) < size:
                    break
                step /= 2
            else:
                break
            theta = theta - step
    raise NoRootError


class _Problem:
    def __init__(
        self, design: Design, equation: Equation, x: Floats, labels: Floats, predictions: Floats
    ) -> None:
        self.design, self.equation = design, equation
        self.x, self.labels, self.predictions = x, labels, predictions
        self._shift = design.on_reference.copy()
        self._shift[: len(labels)] -= design.on_labelled

    def root(self, lam: float, start: Floats) -> tuple[Floats, Floats]:
        def total(theta: Floats) -> tuple[Floats, Floats]:
            known = self.x[: len(self.labels)], self.labels, self.design.on_labelled
            score, jacobian = self.equation.total(theta, *known)
            if lam:
                shift, slope = self.equation.total(theta, self.x, self.predictions, self._shift)
                score, jacobian = score + lam * shift, jacobian + lam * slope
            return score, jacobian

        return find_root(total, start)

    def errors(self, theta: Floats, inverse: Floats) -> tuple[Errors, Floats]:
        """Each row's scores, as their effect on θ, take the place of its label and prediction."""
        of_labels = self.equation.scores(theta, self.x[: len(self.labels)], self.labels)
        of_predictions = self.equation.scores(theta, self.x, self.predictions) @ -inverse.T
        return self.design.errors(of_labels @ -inverse.T, of_predictions), of_predictions

    def first_root(self, lams: tuple[float, ...]) -> tuple[float, Floats, Floats]:
        start = self.equation.start(self.x[: len(self.labels)], self.labels)
        for lam in lams:
            with suppress(NoRootError):
                return lam, *self.root(lam, start)
        raise NoRootError


def fit_equation(
    design: Design,
    equation: Equation,
    x: Floats,
    labels: Floats,
    predictions: Floats,
    method: Method,
) -> Fit:
    equation.check(labels)
    problem = _Problem(design, equation, x, labels, predictions)
    # Where the labels alone have no root, the predictions may yet supply one.
    lam, theta, inverse = problem.first_root((0, 1, 0.5) if method.lam is None else (method.lam,))
    tuning = None
    if method.lam is None:
        tuned = float(Tuning(design, *problem.errors(theta, inverse), shared=True).lam[0])
        with suppress(NoRootError):
            theta, inverse = problem.root(tuned, theta)
            lam = tuned
    errors, effects = problem.errors(theta, inverse)
    lams = np.full(len(theta), float(lam))
    if method.normal:
        return normal_fit(design, errors, theta, lams)
    if method.lam is None:
        tuning = Tuning(design, errors, effects, shared=True)
    known, weights = x[: len(labels)], design.on_labelled
    pulls = weights * equation.pulls(theta, known, labels, inverse)
    leverage = ((1 - lam) * pulls).clip(0, _MOST_LEVERAGE)
    unseen_error = np.zeros(len(theta))
    if isinstance(equation, Glm):
        # Each coefficient's own rows are the ones where a missed error would matter to it.
        moves = np.square(weights[:, None] * known @ inverse)
        step = smallest_step(labels[:, None])
        unseen_error = (
            _UNSEEN_ERRORS * step**2 * (design.unseen @ moves**1.5) / np.sqrt(moves).sum(0)
        )
    return jackknife_fit(design, errors, theta, lams, tuning, unseen_error, leverage)
