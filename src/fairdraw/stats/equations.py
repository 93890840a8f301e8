"""Estimating equations: a target is the θ at which some scores average to zero."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from fairdraw.errors import UserError
from fairdraw.stats.design import Floats


class Equation(ABC):
    """Subclass it and give `scores`. Derivatives are then taken numerically."""

    @abstractmethod
    def scores(self, theta: Floats, x: Floats, y: Floats) -> Floats:
        """Rows × parameters, smooth in θ. `y` holds labels or, in their place, predictions."""

    def start(self, x: Floats, y: Floats) -> Floats:
        """Where the search begins. By default there is a parameter for each column of `x`."""
        return np.zeros(x.shape[1])

    def check(self, labels: Floats) -> None:  # noqa: B027
        """Refuse labels that the target is not defined for."""

    def _slopes(self, theta: Floats, x: Floats, y: Floats) -> Iterator[Floats]:
        for step in np.diag(1e-6 * (1 + np.abs(theta))):
            rise = self.scores(theta + step, x, y) - self.scores(theta - step, x, y)
            yield rise / (2 * step.sum())

    def total(self, theta: Floats, x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """The weighted sum of the scores, and its Jacobian."""
        slopes = [weights @ each for each in self._slopes(theta, x, y)]
        return weights @ self.scores(theta, x, y), np.stack(slopes, 1)

    def pulls(self, theta: Floats, x: Floats, y: Floats, inverse: Floats) -> Floats:
        """For each row, the trace of `inverse` times its own Jacobian."""
        pairs = zip(self._slopes(theta, x, y), inverse, strict=True)
        return np.sum([slopes @ row for slopes, row in pairs], 0)


class Glm(Equation):
    """A regression with its canonical link: the scores are x (mean − y)."""

    _CHUNK = 8192

    @abstractmethod
    def respond(self, linear: Floats) -> tuple[Floats, Floats]:
        """The mean, and its derivative."""

    def scores(self, theta: Floats, x: Floats, y: Floats) -> Floats:
        return x * (self.respond(x @ theta)[0] - y)[:, None]

    def total(self, theta: Floats, x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
        score, jacobian = np.zeros(len(theta)), np.zeros((len(theta), len(theta)))
        for start in range(0, len(x), self._CHUNK):  # a chunk stays in the processor's cache
            part = slice(start, start + self._CHUNK)
            mean, slope = self.respond(x[part] @ theta)
            score += (weights[part] * (mean - y[part])) @ x[part]
            jacobian += (x[part].T * (weights[part] * slope)) @ x[part]
        return score, jacobian

    def pulls(self, theta: Floats, x: Floats, y: Floats, inverse: Floats) -> Floats:
        return self.respond(x @ theta)[1] * np.einsum("ij,ij->i", x @ inverse, x)


class Linear(Glm):
    def respond(self, linear: Floats) -> tuple[Floats, Floats]:
        return linear, np.ones(len(linear))


class Logistic(Glm):
    def respond(self, linear: Floats) -> tuple[Floats, Floats]:
        mean = 1 / (1 + np.exp(-linear.clip(-300, 300)))
        return mean, mean * (1 - mean)

    def check(self, labels: Floats) -> None:
        if labels.min() < 0 or labels.max() > 1:
            raise UserError("Logistic regression needs labels from 0 to 1, or of two classes.")


class Poisson(Glm):
    def respond(self, linear: Floats) -> tuple[Floats, Floats]:
        return (mean := np.exp(linear.clip(-300, 300))), mean

    def start(self, x: Floats, y: Floats) -> Floats:
        return np.linalg.lstsq(x, np.log(np.maximum(y, 0) + np.abs(y).mean() + 1e-9))[0]

    def check(self, labels: Floats) -> None:
        if labels.min() < 0:
            raise UserError("Poisson regression needs labels of 0 or more.")


FAMILIES: dict[str, Glm] = {"linear": Linear(), "logistic": Logistic(), "poisson": Poisson()}
