"""The target, scaled for a float32 network and back."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..tables.targets import Outcome
from .loss import Loss, Objective

_ABOVE_MEAN = 30


@dataclass(frozen=True)
class Target:
    """How a network's output stands for the target.

    The margin is `center + output + offset`, with the output times `scale` under the identity
    link.
    """

    loss: Loss
    center: np.ndarray
    scale: np.ndarray
    had_offset: bool = False
    spread: float = 0.0  # y's standard deviation, which under a robust loss may far exceed `scale`
    class_weights: np.ndarray | None = None  # those of the fit, for an update

    @property
    def n_outputs(self) -> int:
        return self.loss.n_outputs(len(self.center))

    @property
    def unit(self) -> float:
        """About how far an output of 1 moves a prediction."""
        if self.loss.link != "log":
            return max(float(self.scale.max()), self.spread)
        # As far as the prediction is large, and that may be many times the mean, or the rate.
        return _ABOVE_MEAN * float(max(self.scale.max(), np.exp(min(self.center.max(), 100))))

    def objective(self, device: torch.device) -> Objective:
        """What a network lowers, on `scaled` outcomes."""
        start = self.loss.start(self.center, self.scale)
        return Objective(self.loss, torch.tensor(start, dtype=torch.float32, device=device))

    def scaled(self, outcome: Outcome, unit: float | None = None, whose: str = "") -> Outcome:
        """The outcome for the network, in float32, with weights over `unit` or their mean."""
        weight = outcome.weight / (unit or outcome.weight[outcome.weight > 0].mean())
        with np.errstate(over="ignore"):  # a row of no weight may hold anything
            y, offset = self.loss.scaled(outcome.y, outcome.offset, self.center, self.scale)
            scaled = Outcome(*(a.astype(np.float32) for a in (y, weight, offset)))
        self._require_in_range(outcome, scaled, whose)
        return scaled

    def _require_in_range(self, given: Outcome, scaled: Outcome, whose: str) -> None:
        """Otherwise the loss would not be finite, and the learning rate would be blamed."""
        counts = given.weight > 0
        lost_y = ~self.loss.in_range(scaled.y).all(axis=1) & counts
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

    @property
    def rescaling(self) -> tuple[np.ndarray, np.ndarray]:
        """The shift and factor that bring outputs to the link scale.

        Any outputs past the margin's are the logs of spreads.
        """
        count, ones = self.n_outputs, np.ones(self.n_outputs)
        factor = np.r_[self.scale, ones] if self.loss.link == "identity" else ones
        return np.r_[self.center, np.log(self.scale)][:count], factor[:count]

    def margin(self, output: np.ndarray) -> np.ndarray:
        """The prediction on the link scale, without an offset."""
        output = output[:, : len(self.center)]
        return (output * self.scale if self.loss.link == "identity" else output) + self.center

    def in_units(self, losses: np.ndarray) -> float:
        """The mean loss in the units of y, from each scaled target's."""
        with np.errstate(over="ignore"):
            return float(np.mean(self.loss.in_units(losses, self.scale)))

    def shifted(self, output: np.ndarray) -> Target:
        """As if this were added to every row's output."""
        unit = self.scale if self.loss.link == "identity" else 1
        return replace(self, center=self.center + output * unit)

    def prediction(self, margin: Any) -> Any:
        return self.loss.prediction(margin)
