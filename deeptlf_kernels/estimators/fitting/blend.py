"""The weight of each family, from its members' outputs on rows that they never saw.

`outputs` is `[rows, n_outputs, families]` throughout, on the CPU.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ..training.batches import Batch
from ..training.loss import Objective
from .metric import Score

# A family with less of the blend than this is not worth its time at prediction.
_LEAST_WEIGHT = 0.03
# A family of no weight and this many times the best family's loss trains on no more folds.
_HOPELESS = 1.5
# So does one that is likely to lower the blend's loss by less than both of these shares: of the
# loss, and of what the blend has gained over a constant. The second rules where y is noisy.
_LEAST_GAIN, _LEAST_OF_EXPLAINED = 0.003, 0.01
# The pull towards equal weights, as a number of rows.
_PRIOR_ROWS = 10
# Under a metric, the shares of the way to one family alone that are tried in turn.
_STEPS = 1, 0.5, -0.5, 0.25, -0.25, 0.1, -0.1


def contenders(objective: Objective, outputs: Tensor, rows: Batch) -> np.ndarray:
    """Which families are worth more training. Of two that do one job, the later is given up."""
    outputs = outputs.double()

    def relative(losses: Tensor) -> np.ndarray:
        if objective.loss.starts_at_zero:
            return ((losses + 1e-12) / (losses[0] + 1e-12)).numpy()
        return (2 * (losses - losses[0])).exp().numpy()  # as variances

    def blended(kept: np.ndarray) -> Tensor:
        weights = torch.from_numpy(blend(objective, outputs[:, :, kept], rows))
        return objective.mean(outputs[:, :, kept] @ weights, rows)

    alone = relative(torch.stack([objective.mean(each, rows) for each in outputs.unbind(2)]))
    kept = ~(alone > _HOPELESS * alone.min())
    if not kept.all():
        kept |= blend(objective, outputs, rows) > 0

    # The root of a gain is known to about one over the root of the rows.
    weight = rows.weight.double()
    doubt = float(weight.square().sum().sqrt() / weight.sum())
    if doubt >= _LEAST_GAIN**0.5:
        return kept
    loss, constant = blended(kept), objective.mean(torch.zeros_like(outputs[:, :, 0]), rows)
    explained = max(relative(torch.stack([loss, constant]))[1] - 1, 0)
    least = max(min(_LEAST_GAIN, _LEAST_OF_EXPLAINED * explained) ** 0.5 - doubt, 0) ** 2
    for family in np.flatnonzero(kept)[::-1]:
        if (others := kept & (np.arange(len(kept)) != family)).any():
            without = blended(others)
            if relative(torch.stack([loss, without]))[1] - 1 < least:
                kept, loss = others, without
    return kept


def blend(objective: Objective, outputs: Tensor, rows: Batch) -> np.ndarray:
    """The non-negative weights of least loss.

    Their sum is free, since members that were stopped early are a little timid.
    """
    outputs = outputs.double()
    equal = np.full(outputs.shape[2], 1 / outputs.shape[2])
    # A likelihood has its own unit; the other losses are measured against their size.
    size = float(objective.mean(outputs.mean(2), rows)) + 1e-12
    unit = size if objective.loss.starts_at_zero else 1.0

    def penalized(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(values, requires_grad=True)
        misfit = len(outputs) * objective.mean(outputs @ weights, rows) / unit
        total = misfit + _PRIOR_ROWS * (weights - torch.from_numpy(equal)).square().sum()
        return total.item(), torch.autograd.grad(total, weights)[0].numpy()

    def solve(kept: np.ndarray) -> np.ndarray:
        bounds = [(0, 2 * keep) for keep in kept]
        return minimize(penalized, equal * kept, jac=True, bounds=bounds, method="L-BFGS-B").x

    weights = solve(np.ones(len(equal)))
    if ((weights > 0) & (weights < _LEAST_WEIGHT)).any():
        weights = solve(weights >= _LEAST_WEIGHT)
    # With nothing to learn from, every weight may fall to zero, but a model needs a member.
    return weights if weights.any() else equal * _LEAST_WEIGHT


def refined(
    weights: np.ndarray, outputs: Tensor, score: Score, late: Callable[[], bool]
) -> np.ndarray:
    """The weights, moved to and from each family for as long as that raises the score.

    A metric may have no slope, and may be blind to the weights' sum, which therefore stays.
    """
    best, total = score(outputs @ torch.from_numpy(weights)), weights.sum()
    for step, alone in itertools.product(_STEPS, total * np.eye(len(weights))):
        moved = weights + step * (alone - weights)
        moved *= moved >= _LEAST_WEIGHT * total
        moved *= total / moved.sum()
        if np.allclose(moved, weights) or late():
            continue
        if (value := score(outputs @ torch.from_numpy(moved))) > best:
            best, weights = value, moved
    return weights
