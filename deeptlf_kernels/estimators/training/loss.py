"""All that a fit or a prediction may ask of a loss. The losses themselves are in `losses`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from sklearn.metrics import r2_score
from torch import Tensor

from deeptlf_runtime.links import INVERSES

from ..tables.targets import read_regression
from .batches import Batch
from .margins import Margins

# The distance, in scaled units, over which a booster measures a change of slope.
REACH = 0.1
_TENSOR_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda margin: margin,
    "log": torch.exp,
    "logit": torch.sigmoid,
    "softmax": lambda margin: margin.softmax(1),
    "sorted": lambda margin: margin.sort(1).values,
}


def inverse(link: str, margin: Any) -> Any:
    """Of a NumPy array, as predictions have it, or of a tensor, as in an exported graph."""
    return (_TENSOR_INVERSES if isinstance(margin, Tensor) else INVERSES)[link](margin)


class Loss:
    """A subclass needs a `name` and a `value`. The defaults suit a regression on the identity link.

    A network works in scaled units: its output is added to `start` and to the rows' scaled offset,
    and that *margin* is compared with the scaled y. Arrays are `[rows, width]` throughout.
    """

    name: ClassVar[str]
    link: ClassVar[Literal["identity", "log", "logit", "softmax"]] = "identity"
    classifies: ClassVar[bool] = False
    several_targets: ClassVar[bool] = True
    # Whether a perfect fit has no loss, so that a ratio of two losses means something.
    starts_at_zero: ClassVar[bool] = True
    # Whether y is scaled by its median, so that a few wild values do not count.
    robust: ClassVar[bool] = False
    # XGBoost's own objective. Without one, a booster follows `newton`.
    xgboost: ClassVar[str | None] = None
    # The rows that `balance` is given, if any, and about how often it reads them.
    balanced_on: ClassVar[Literal["training", "validation"] | None] = None
    balance_passes: ClassVar[int] = 1

    # The level of each column of a prediction, where those are quantiles.
    quantiles: tuple[float, ...] = ()

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        """From a regressor's, which it checks."""
        return cls()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls.from_parameters(data)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name}

    def read(self, name: str, values: Any, classes: np.ndarray) -> np.ndarray:
        """The argument `name` as checked numbers, `[rows]` or `[rows, targets]`."""
        return read_regression(name, values)

    def row_shape(self, of_y: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one row's prediction, from that of its y."""
        return of_y

    def width(self, classes: np.ndarray, row_shape: tuple[int, ...]) -> int:
        """The columns of a margin."""
        return math.prod(row_shape)

    def n_outputs(self, width: int) -> int:
        """A network's. Any past the margin's are the loss's own affair."""
        return width

    def strata(self, y: np.ndarray) -> np.ndarray:
        """For each row, what a split keeps in proportion."""
        return np.zeros(len(y))

    def fit(
        self, y: np.ndarray, share: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[Loss, np.ndarray, np.ndarray]:
        """The loss to train with, the best constant on the link scale, and the scale of y.

        `share` is each row's part of the weight, and `shape` that of one row's prediction.
        """
        y = y - offset
        center = np.median(y, axis=0) if self.robust else share @ y
        distance = np.abs(y - center)
        # Squaring would overflow, or vanish, without this unit.
        unit = np.maximum(distance.max(axis=0), 1e-300)
        scale = unit * np.sqrt(share @ (distance / unit) ** 2)
        if self.robust:
            typical = 1.5 * np.median(distance, axis=0)
            scale = np.where(typical > 0, typical, scale)
        return self, center, np.where(scale > 0, scale, 1e-9)

    def start(self, center: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return np.zeros_like(center) if self.link == "identity" else center - np.log(scale)

    def scaled(
        self, y: np.ndarray, offset: np.ndarray, center: np.ndarray, scale: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.link == "identity":
            return (y - offset - center) / scale, np.zeros((len(y), 1))
        return y / scale, offset

    def in_range(self, y: np.ndarray) -> np.ndarray:
        """Where a scaled y can be trained on."""
        return np.isfinite(y)

    def value(self, margin: Tensor, y: Tensor) -> Tensor:
        """One for each row and target."""
        raise NotImplementedError

    def __call__(self, output: Tensor, y: Tensor, offset: Tensor) -> Tensor:
        return self.value(output + offset, y)

    def in_units(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Each target's mean loss in the units of y, from the scaled one."""
        return values * scale

    @property
    def boosted(self) -> Loss:
        """What a booster lowers, since it gives the margin alone."""
        return self

    def constant_outputs(self, error: Tensor, weight: Tensor) -> Tensor:
        """A booster's outputs past the margin, from the errors of that."""
        return error.new_zeros(0)

    def slope(self, margin: Tensor, y: Tensor) -> Tensor:
        margin = margin.detach().requires_grad_()
        values = self.value(margin, y)
        if not values.requires_grad:
            raise ValueError("loss must have a gradient in its prediction: use torch operations")
        return torch.autograd.grad(values.sum(), margin)[0]

    def error(self, margin: Tensor, y: Tensor) -> Tensor:
        return margin - y

    def newton(self, margin: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """A slope and a positive curvature for a booster, also where the loss is straight."""
        slope, above, below = (self.slope(margin + step, y) for step in (0, REACH, -REACH))
        bend = ((above - below) / (2 * REACH)).nan_to_num(0, 0, 0)
        slope, distance = slope.nan_to_num(0, 0, 0), self.error(margin, y).abs().clamp(min=REACH)
        return slope, torch.maximum(bend, slope.abs() / distance).clamp(min=1e-3)

    def balance(self, margins: Margins) -> np.ndarray:
        """The last move of the intercept. This one makes the predicted totals the observed ones."""
        return margins.means(lambda margin, y: (y - margin,))[0]

    def prediction(self, margin: Any) -> Any:
        """Means, quantiles, or the probability of each class or label."""
        return inverse(self.link, margin)

    def std(self, output: Any) -> Any:
        """Of the scaled y."""
        raise ValueError(f"return_std needs loss='gaussian', not {self.name!r}")

    def score(self, y: Any, prediction: np.ndarray, weight: Any) -> float:
        """A regressor's."""
        return r2_score(y, prediction, sample_weight=weight)


class Objective(NamedTuple):
    """The loss of a network's output on a batch. `start[width]` is added to every row's offset."""

    loss: Loss
    start: Tensor

    def offset(self, rows: Batch) -> Tensor:
        return rows.offset + self.start.to(rows.offset.device)

    def __call__(self, output: Tensor, rows: Batch) -> Tensor:
        """A value for each row and target, in the dtype of `output`."""
        return self.loss(output, rows.target.to(output.dtype), self.offset(rows).to(output.dtype))

    def mean(self, output: Tensor, rows: Batch) -> Tensor:
        weight = rows.weight.to(output.dtype)
        return (self(output, rows) * weight).mean() / weight.mean()
