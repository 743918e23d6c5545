"""The target, scaled for a float32 network and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import logit, logsumexp
from torch import Tensor

from ..tables.targets import Outcome, Task
from ..training.losses import INVERSES, Loss, Objective

_ABOVE_MEAN = 30


@dataclass(frozen=True)
class Target:
    """How a network's output stands for the target.

    The margin is `center + output + offset`, with the output times `scale` under the identity
    link. The network trains on the target over `scale`; a user's own loss reads it as it is.
    """

    loss: Loss
    center: np.ndarray
    scale: np.ndarray
    had_offset: bool = False

    @classmethod
    def fit(cls, task: Task, outcome: Outcome) -> Target:
        return replace(cls._start(task, outcome), had_offset=bool(outcome.offset.any()))

    @classmethod
    def _start(cls, task: Task, outcome: Outcome) -> Target:
        loss = task.loss
        y, weight, offset = (array[outcome.weight > 0] for array in outcome)
        share = weight / weight.sum()
        if loss.own:
            _, scale = _location(y - offset, share, robust=True)
            own, center = replace(loss.own, row_shape=task.row_shape).fitted(
                y, share, offset, scale
            )
            return cls(replace(loss, own=own), center, scale)
        if loss.quantiles:
            _, scale = _location(y - offset, share, robust=True)
            return cls(loss, weighted_quantiles(y - offset, share, loss.quantiles), scale)
        if loss.link == "identity":
            return cls(loss, *_location(y - offset, share, robust=loss.name == "absolute_error"))
        if loss.link == "log":
            mean = share @ y
            if not mean.all():
                raise ValueError(f"loss={loss.name!r} needs a y that is not all zero")
            return cls(loss, np.log(mean) - logsumexp(offset, 0, share[:, None]), mean)
        if loss.name == "multilabel":
            return cls(loss, logit((share @ y).clip(1e-12, 1 - 1e-12)) - share @ offset, np.ones(1))
        prior = np.bincount(y[:, 0].astype(int), share, minlength=task.width)
        prior = np.log(np.maximum(prior, 1e-12))
        center = prior[1:] - prior[0] if loss.link == "logit" else prior
        return cls(loss, center - share @ offset, np.ones(1))

    @property
    def n_outputs(self) -> int:
        return len(self.center) * (2 if self.loss.name == "gaussian" else 1)

    @property
    def unit(self) -> float:
        """About how far an output of 1 moves a prediction."""
        if self.loss.link != "log":
            return float(self.scale.max())
        # As far as the prediction is large, and that may be many times the mean, or the rate.
        return _ABOVE_MEAN * float(max(self.scale.max(), np.exp(min(self.center.max(), 100))))

    def objective(self, device: torch.device) -> Objective:
        """What a network lowers, on `scaled` outcomes."""
        if self.loss.link != "identity":
            start = self.center - np.log(self.scale)
        else:
            start = self.center / self.scale if self.loss.own else np.zeros_like(self.center)
        return Objective(self.loss, torch.tensor(start, dtype=torch.float32, device=device))

    def scaled(self, outcome: Outcome, unit: float | None = None, whose: str = "") -> Outcome:
        """The outcome for the network, in float32, with weights over `unit` or their mean."""
        y, weight, offset = outcome
        scale = self.scale
        if self.loss.own:
            offset, scale = np.broadcast_to(offset, y.shape) / scale, np.ones(1)
        elif self.loss.link == "identity":
            y, offset = y - offset - self.center, np.zeros((len(y), 1))
        weight = weight / (unit or weight[weight > 0].mean())
        with np.errstate(over="ignore"):  # a row of no weight may hold anything
            scaled = Outcome(*(a.astype(np.float32) for a in (y / scale, weight, offset)))
        self._require_in_range(outcome, scaled, whose)
        return scaled

    def _require_in_range(self, given: Outcome, scaled: Outcome, whose: str) -> None:
        """Otherwise the loss would not be finite, and the learning rate would be blamed."""
        counts = given.weight > 0
        lost_y = ~np.isfinite(scaled.y)
        if self.loss.link == "log" and self.loss.power >= 2:
            lost_y |= scaled.y == 0
        lost_y = lost_y.any(axis=1) & counts
        lost_offset = ~np.isfinite(scaled.offset).all(axis=1) & counts
        if not np.isfinite(scaled.weight).all() or not scaled.weight[lost_y].all():
            raise ValueError(
                f"{whose}sample_weight is past the range of float32, in which the networks train, "
                "beside the other weights: make the least weights 0, or the greatest smaller"
            )
        if (lost := lost_y | lost_offset).any():
            y, offset = (a[lost].flat[abs(a[lost]).argmax()] for a in (given.y, given.offset))
            # Under the identity link the offset has become part of y.
            in_offset = lost_offset.any() or (self.loss.link == "identity" and abs(offset) > abs(y))
            name, value = ("offset", offset) if in_offset else ("y", y)
            raise ValueError(
                f"{whose}{name} holds {value:g}, which beside the typical values is past the range "
                "of float32, in which the networks train: clip or drop such rows"
            )

    def margin(self, output: Tensor) -> Tensor:
        """The prediction on the link scale, without an offset."""
        output = output[:, : len(self.center)]
        if self.loss.link == "identity":
            output = output * output.new_tensor(self.scale)
        return output + output.new_tensor(self.center)

    def prediction(self, margin: Tensor) -> Tensor:
        """Means, quantiles, or the probability of each class or label."""
        if len(self.loss.quantiles) > 1:
            # Sorting never raises the pinball loss, and keeps any monotonic constraint.
            return margin.sort(dim=1).values
        if self.loss.name == "binary":
            margin = torch.cat([-margin, margin], dim=1)
        return INVERSES[self.loss.link](margin)


def weighted_quantiles(y: np.ndarray, weight: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Of each column of y, at its own level."""
    found = []
    for column, level in zip(y.T, levels, strict=True):
        order = column.argsort()
        passed = weight[order].cumsum()
        found.append(column[order[passed.searchsorted(level * passed[-1])]])
    return np.array(found)


def _location(y: np.ndarray, share: np.ndarray, robust: bool) -> tuple[np.ndarray, np.ndarray]:
    center = np.median(y, axis=0) if robust else share @ y
    distance = np.abs(y - center)
    # Squaring would overflow, or vanish, without this unit.
    unit = np.maximum(distance.max(axis=0), 1e-300)
    scale = unit * np.sqrt(share @ (distance / unit) ** 2)
    if robust:
        typical = 1.5 * np.median(distance, axis=0)
        scale = np.where(typical > 0, typical, scale)
    return center, np.where(scale > 0, scale, 1e-9)
