"""Columns that are learned from y. A row's value never comes from its own y, nor its block's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor

from ..training.batches import Batch, chunk_rows
from ..training.loss import Objective

GROUPS = 8
# Of many classes or targets, only this many are learned from.
MAX_OUTPUTS = 8
# A mean is pulled to zero as by so many rows, and so is a term's weight.
_PRIOR_ROWS, _RIDGE = 3.0, 3.0


def residuals(
    rows: Batch, objective: Objective, outputs: Tensor | None = None, most: int = MAX_OUTPUTS
) -> Tensor:
    """The loss's downward slope at `outputs`, centred, in the outputs where it varies most.

    Without them it is that at the start, which stands for the target under every link and offset.
    """
    width = objective.loss.n_outputs(len(objective.start))
    size = chunk_rows(width)

    def chunks() -> Iterator[tuple[Tensor, Tensor]]:
        for k, chunk in enumerate(rows.split(size)):
            start = chunk.weight.new_zeros(len(chunk.weight), width)
            start += 0 if outputs is None else outputs[k * size : (k + 1) * size]
            start.requires_grad_()
            (slope,) = torch.autograd.grad(objective(start, chunk).sum(), start)
            yield chunk.weight.cpu().double(), -slope.where(chunk.weight > 0, 0).cpu().double()

    total = rows.weight.cpu().double().sum()
    mean = sum((weight * residual).sum(0) for weight, residual in chunks()) / total
    spread = sum((weight * (residual - mean).square()).sum(0) for weight, residual in chunks())
    widest = torch.as_tensor(spread).argsort(descending=True, stable=True)[:most]
    return torch.cat([(residual - mean)[:, widest] for _, residual in chunks()])


class Evidence(NamedTuple):
    """What is learned from. A row reads what the other groups say, and group `GROUPS` is empty."""

    residual: np.ndarray  # [rows, outputs]
    weight: np.ndarray
    groups: np.ndarray

    def of(self, rows: np.ndarray) -> Evidence:
        """Only these rows are learned from, and each of the others reads all of them."""
        weight, groups = np.zeros_like(self.weight), np.full_like(self.groups, GROUPS)
        weight[rows], groups[rows] = self.weight[rows], self.groups[rows]
        return Evidence(self.residual, weight, groups)


# To what predictions will use, and the value of each row.
Learner = Callable[[Evidence], tuple[np.ndarray, np.ndarray]]


def statistics(codes: np.ndarray, size: int, seen: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """The mean residuals and the count at `codes[rows, columns]`. The last code has none."""
    cell, cells = (codes + size * seen.groups[:, None]).ravel(), (GROUPS + 1) * size
    whole, others = [], []
    for values in (*(seen.weight * seen.residual.T), seen.weight):
        sums = np.bincount(cell, values.repeat(codes.shape[1]), cells).reshape(-1, size)
        sums[:, -1] = 0
        whole.append(sums.sum(0))
        others.append(whole[-1][codes] - sums.ravel()[cell].reshape(codes.shape))
    table, own = (
        np.stack([*(each / (count + _PRIOR_ROWS) for each in sums), count], -1, dtype=np.float32)
        for *sums, count in (whole, others)
    )
    return table, own.reshape(len(codes), -1)


def ridge(terms: Any, seen: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """A linear model of the residuals on the sparse `terms`. Groups are taken two at a time."""

    def learned(weight: np.ndarray) -> np.ndarray:
        model = Ridge(_RIDGE, fit_intercept=False, solver="sparse_cg", tol=1e-3)
        found = model.fit(terms, seen.residual, weight).coef_ if weight.any() else 0
        return np.broadcast_to(found, (seen.residual.shape[1], terms.shape[1])).T.astype(np.float32)

    directions = learned(seen.weight)
    values, parts = terms @ directions, np.where(seen.groups < GROUPS, seen.groups % 4, -1)
    for part in np.unique(parts[parts >= 0]):
        values[parts == part] = terms[parts == part] @ learned(seen.weight * (parts != part))
    return directions, values


class Learned(NamedTuple):
    """Which columns of a fit's matrix were learned, and how to learn them again from fewer rows."""

    evidence: Evidence
    columns: Sequence[int]
    learners: Sequence[Learner]
