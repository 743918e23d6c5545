"""Links: how a margin becomes a mean or a probability."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import _native


def _expm1(margin: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.expm1(margin)


def _softplus(margin: np.ndarray) -> np.ndarray:
    return np.logaddexp(margin, 0)


def _expectiles(margin: np.ndarray) -> np.ndarray:
    """XGBoost keeps them in order by making each a positive step above the one before."""
    return np.hstack([margin[:, :1], _softplus(margin[:, 1:]) + 1e-6]).cumsum(-1)


# By the name of the link. Each takes and gives `[rows, outputs]`.
INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda margin: margin,
    "log": _native.exp,
    "log1p": _expm1,
    "logit": _native.logistic,  # of each output alone
    "softmax": _native.softmax,
    "softplus": _softplus,
    "sqrt": lambda margin: margin * abs(margin),
    "hinge": lambda margin: (margin > 0).astype(margin.dtype),
    "sorted": lambda margin: np.sort(margin, -1),
    "expectiles": _expectiles,
    "mean_and_variance": lambda margin: np.hstack([margin[:, :1], _native.exp(2 * margin[:, 1:])]),
}
# The names of links that have no inverse here, and why.
_REFUSALS = {
    "custom": "the model has a custom objective, or records none",
    "unknown": "the link of the objective {!r} is not known",
    "altered": "a subclass or a setting changes the model's own predict",
}


class Link(NamedTuple):
    """A model's prediction is `INVERSES[name](scale * margin)`, unless that name is refused."""

    name: str
    scale: float = 1.0
    objective: str = ""

    def inverse(self, margin: np.ndarray) -> np.ndarray:
        """The prediction for `margin[rows, outputs]`, in the same shape."""
        if self.name not in INVERSES:
            problem = _REFUSALS.get(self.name, _REFUSALS["unknown"]).format(self.objective)
            raise ValueError(f"{problem}: call predict_margin, and apply the link yourself")
        return INVERSES[self.name](margin if self.scale == 1 else margin * self.scale)
