"""The last step of a fit: an intercept that makes the predicted totals the observed ones.

Early stopping leaves the intercept wherever it was, and a mean on the link scale is below the mean
of the predictions. A GLM has neither fault, and those who price by one check for both.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ..training.batches import Batch
from ..training.losses import INVERSES, Loss
from ..training.ranks import ALONE, Ranks
from .fitted import Fitted

# How far a class's predicted total may stay from the observed one, as a share of it.
_TOLERANCE = 1e-3
_MAX_PASSES = 200
# Margins are kept between passes up to this many values, and beyond that are predicted again.
_KEPT_VALUES = 2**22


class Rows(NamedTuple):
    """All of this rank's training rows. Each pass over `batches` gives them in one order."""

    batches: Iterable[Batch]
    ranks: Ranks = ALONE


def balanced(fitted: Fitted, rows: Rows, device: torch.device) -> Fitted:
    """Unchanged, if its loss is not one whose prediction is a mean or a probability."""
    target = fitted.target
    if not target.loss.predicts_mean:
        return fitted
    fitted.place(device)
    totals = _Totals(fitted, rows, device)
    if target.loss.classifies:
        shift = _class_shift(totals, target.loss)
    elif target.loss.link == "log":
        observed, predicted = totals(lambda margin, y: (y, margin.exp()))
        shift = np.log(observed / predicted)
    else:
        shift = totals(lambda margin, y: (y - margin,))[0] * target.scale
    return replace(fitted, target=replace(target, center=target.center + shift))


class _Totals:
    """Weighted means, over the rows of all ranks, of functions of the scaled margin and y."""

    def __init__(self, fitted: Fitted, rows: Rows, device: torch.device) -> None:
        self.fitted, self.rows, self.width = fitted, rows, len(fitted.target.center)
        self.objective = fitted.target.objective(device)
        self.kept: list[list[Tensor]] = []
        self.n_values, self.whole = 0, False

    def __call__(self, terms: Callable[[Tensor, Tensor], tuple[Tensor, ...]]) -> list[np.ndarray]:
        def own() -> np.ndarray | int:
            return sum(
                np.stack(np.broadcast_arrays(weight.sum(), *(weight.T @ t for t in terms(m, y))))
                for m, y, weight in self._margins()
            )

        weight, *sums = np.sum(np.broadcast_arrays(*self.rows.ranks.gather(own)), axis=0)
        return [(each / weight)[0] for each in sums]

    def _margins(self) -> Iterator[list[Tensor]]:
        yield from self.kept
        if self.whole:
            return
        for batch in itertools.islice(self.rows.batches, len(self.kept), None):
            outputs = [output for _, output in self.fitted.margins([batch.inputs[0]], None)]
            parts = (self.objective.offset(batch), batch.target, batch.weight)
            offset, y, weight = (part.cpu().double() for part in parts)
            found = [torch.cat(outputs)[:, : self.width] + offset, y, weight]
            self.n_values += found[0].numel()
            if self.n_values <= _KEPT_VALUES:
                self.kept.append(found)
            yield found
        self.whole = self.n_values <= _KEPT_VALUES


def _class_shift(totals: _Totals, loss: Loss) -> np.ndarray:
    """The log loss is convex in the shift, and its slope is each class's excess."""
    softmax, classes = loss.link == "softmax", torch.arange(totals.width)
    (observed,) = totals(lambda _, y: ((y == classes).double() if softmax else y,))
    # A logit's total must suit both answers. A class of no weight has none to reach.
    size = observed if softmax else np.minimum(observed, 1 - observed)
    free = size > 1e-12
    # In these units the loss curves about equally for rare and common classes.
    unit = np.where(free, 1 / np.sqrt(np.maximum(size, 1e-12)), 0)

    def misfit(step: np.ndarray) -> tuple[float, np.ndarray]:
        shift = torch.from_numpy(step * unit)

        def terms(margin: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            share = INVERSES[loss.link](margin + shift)
            return loss(margin, y, shift).sum(1, keepdim=True), share

        value, predicted = totals(terms)
        excess = predicted - observed
        # A slope of zero ends the search.
        close = (abs(excess) <= _TOLERANCE * size)[free].all()
        return value[0], excess * unit * (not close)

    options = {"ftol": 0, "gtol": 0, "maxfun": _MAX_PASSES}
    start = np.zeros(totals.width)
    return unit * minimize(misfit, start, jac=True, method="L-BFGS-B", options=options).x
