"""Losses on the link scale. Each gives one value per row and target."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .batches import Batch
from .own_loss import OwnLoss

Link = Literal["identity", "log", "logit", "softmax"]

INVERSES = {
    "identity": lambda margin: margin,
    "log": torch.exp,
    # `torch.sigmoid` rounds the last few values of a batch in another way.
    "logit": lambda margin: (margin.neg().exp() + 1).reciprocal(),
    "softmax": lambda margin: margin.softmax(-1),
}
_LINKS: dict[str, Link] = {
    "squared_error": "identity",
    "absolute_error": "identity",
    "gaussian": "identity",
    "quantile": "identity",
    "own": "identity",
    "poisson": "log",
    "gamma": "log",
    "tweedie": "log",
    "binary": "logit",
    "multilabel": "logit",
    "multiclass": "softmax",
}
REGRESSION_LOSSES = [
    name for name, link in _LINKS.items() if link in ("identity", "log") and name != "own"
]
# Keeps the Gaussian likelihood bounded on a target that the network can fit exactly.
_LEAST_STD = 1e-3


@dataclass(frozen=True)
class Loss:
    """A loss by name. `power` is the variance power of a deviance: 1 for Poisson, 2 for Gamma."""

    name: str
    power: float = 0.0
    quantiles: tuple[float, ...] = ()  # a level for each output
    own: OwnLoss | None = None  # only a fit needs it, so a saved model has none

    @property
    def link(self) -> Link:
        return _LINKS[self.name]

    @property
    def classifies(self) -> bool:
        return self.link in ("logit", "softmax")

    @property
    def predicts_mean(self) -> bool:
        return self.name not in ("absolute_error", "quantile", "own")

    @property
    def starts_at_zero(self) -> bool:
        """Whether a perfect fit has no loss, so that a ratio of two losses means something."""
        return self.name not in ("gaussian", "own")

    def __call__(self, output: Tensor, target: Tensor, offset: Tensor) -> Tensor:
        if self.name == "gaussian":
            mean, spread = output.chunk(2, dim=1)
            std = gaussian_std(spread)
            residual = (mean + offset - target) / std
            return 0.5 * residual.square() + std.log() + 0.5 * math.log(2 * math.pi)
        margin = output + offset
        if self.own:
            return self.own(margin, target)
        match self.name:
            case "squared_error":
                return F.mse_loss(margin, target, reduction="none")
            case "absolute_error":
                return F.l1_loss(margin, target, reduction="none")
            case "quantile":
                error = target - margin
                levels = _levels(self.quantiles, error.dtype, error.device)
                return error * levels - error.clamp(max=0)
            case "binary" | "multilabel":
                return F.binary_cross_entropy_with_logits(margin, target, reduction="none")
            case "multiclass":
                return F.cross_entropy(margin, target[:, 0].long(), reduction="none")[:, None]
        return _deviance(margin, target, self.power)

    def in_units(self, values: np.ndarray, scale: np.ndarray) -> float:
        """The mean loss of the real targets, given the `values` for those targets over `scale`."""
        if self.name == "gaussian":
            return float(np.mean(values + np.log(scale)))
        if self.own:
            return float(np.mean(values)) * self.own.unit
        degree = 1 if self.name in ("absolute_error", "quantile") else 2 - self.power
        with np.errstate(over="ignore"):
            return float(np.mean(values * scale**degree))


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


def gaussian_std(spread: Tensor) -> Tensor:
    return spread.exp() + _LEAST_STD


@functools.lru_cache(16)
def _levels(quantiles: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, since a copy to a GPU in every step would wait for it."""
    with torch.inference_mode(False):
        return torch.tensor(quantiles, dtype=dtype, device=device)


def _deviance(margin: Tensor, y: Tensor, power: float) -> Tensor:
    if power == 1:
        return 2 * (torch.xlogy(y, y) - y * margin - y + margin.exp())
    if power == 2:
        return 2 * (margin - y.log() + y * (-margin).exp() - 1)
    a, b = 1 - power, 2 - power
    return 2 * (y**b / (a * b) - y * (a * margin).exp() / a + (b * margin).exp() / b)
