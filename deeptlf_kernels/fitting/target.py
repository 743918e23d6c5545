"""The target, scaled for a float32 network and back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from ..forest.links import INVERSES
from ..tables.targets import Outcome, Task
from ..training.losses import Loss, Objective


@dataclass(frozen=True)
class Target:
    """How a network's output stands for the target.

    The margin is `center + output + offset`, with the output times `scale` under the identity
    link. The network trains on the target over `scale`.
    """

    loss: Loss
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, task: Task, outcome: Outcome) -> Target:
        loss = task.loss
        y, weight, offset = (array[outcome.weight > 0] for array in outcome)
        share = weight / weight.sum()
        if loss.link == "identity":
            return cls(loss, *_location(y - offset, share, robust=loss.name == "absolute_error"))
        if loss.link == "log":
            mean = share @ y
            if not mean.all():
                raise ValueError(f"loss={loss.name!r} needs a y that is not all zero")
            return cls(loss, np.log(mean) - logsumexp(offset, 0, share[:, None]), mean)
        prior = np.bincount(y[:, 0].astype(int), share, minlength=task.width)
        prior = np.log(np.maximum(prior, 1e-12))
        center = prior[1:] - prior[0] if loss.link == "logit" else prior
        return cls(loss, center - share @ offset, np.ones(1))

    @property
    def n_outputs(self) -> int:
        return len(self.center) * (2 if self.loss.name == "gaussian" else 1)

    def objective(self, device: torch.device) -> Objective:
        """What a network lowers, on `scaled` outcomes."""
        shifted = self.loss.link == "identity"
        start = np.zeros_like(self.center) if shifted else self.center - np.log(self.scale)
        return Objective(self.loss, torch.tensor(start, dtype=torch.float32, device=device))

    def scaled(self, outcome: Outcome, unit: float | None = None) -> Outcome:
        """The outcome for the network, in float32, with weights over `unit` or their mean."""
        y, weight, offset = outcome
        if self.loss.link == "identity":
            y, offset = y - offset - self.center, np.zeros((len(y), 1))
        weight = weight / (unit or weight[weight > 0].mean())
        with np.errstate(over="ignore"):  # a row of no weight may hold anything
            return Outcome(*(a.astype(np.float32) for a in (y / self.scale, weight, offset)))

    def margin(self, output: Tensor) -> Tensor:
        """The prediction on the link scale, without an offset."""
        output = output[:, : len(self.center)]
        if self.loss.link == "identity":
            output = output * output.new_tensor(self.scale)
        return output + output.new_tensor(self.center)

    def prediction(self, margin: Tensor) -> Tensor:
        """Means, or each class's probability."""
        if self.loss.link == "logit":
            margin = torch.cat([-margin, margin], dim=1)
        return INVERSES[self.loss.link](margin)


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
