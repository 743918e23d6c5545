"""The weight of each family, from its members' outputs on rows that they never saw.

`outputs` is `[rows, n_outputs, families]` throughout.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ..training.batches import Batch
from ..training.losses import Objective

# A family with less of the blend than this is not worth its time at prediction.
_LEAST_WEIGHT = 0.03
# A family of no weight and this many times the best family's loss trains on no more folds.
_HOPELESS = 1.5
# The pull towards equal weights, as a number of rows.
_PRIOR_ROWS = 10


def contenders(objective: Objective, outputs: Tensor, rows: Batch) -> np.ndarray:
    """Which families are worth more training. Tables that train longest part them most clearly."""
    losses = torch.stack([objective.mean(output, rows) for output in outputs.unbind(2)])
    if not objective.loss.starts_at_zero:
        losses = (2 * (losses - losses.min())).exp()  # as variances
    close = (losses <= _HOPELESS * losses.min()).numpy(force=True)
    return close if close.all() else close | (blend(objective, outputs, rows) > 0)


def blend(objective: Objective, outputs: Tensor, rows: Batch) -> np.ndarray:
    """The non-negative weights of least loss.

    Their sum is free, since members that were stopped early or softened are a little timid.
    """
    rows = Batch((), *(tensor.cpu() for tensor in rows[1:]))
    outputs = outputs.cpu().double()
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
    weights = solve(weights >= _LEAST_WEIGHT)
    # With nothing to learn from, every weight may fall to zero, but a model needs a member.
    return weights if weights.any() else equal * _LEAST_WEIGHT
