"""Target statistics for the categories with many labels, which splits and embeddings overfit."""

from __future__ import annotations

import torch
from torch import Tensor

from ..networks.features import row_groups
from ..training.batches import Batch
from .run import Fitting

_GROUPS = 8
# Of many classes or targets, only this many get means.
_MAX_OUTPUTS = 8


def label_means(run: Fitting, rows: Batch) -> dict[str, Tensor]:
    """The state of a `LabelMeans`, from a member's training rows, on the CPU."""
    x, _, codes = (tensor.cpu() for tensor in rows.inputs)
    sizes = (run.design.normalizer.embedded_sizes + 1).tolist()
    # The loss's slope at the start stands for the target, under every link and offset.
    start = rows.weight.new_zeros(len(x), run.target.n_outputs).requires_grad_()
    (slope,) = torch.autograd.grad(run.target.loss(start, rows.target, rows.offset).sum(), start)
    weight, residual = rows.weight.cpu().double(), -slope.cpu().double()
    residual = residual - (weight * residual).sum(0) / weight.sum()
    spread = (weight * residual.square()).sum(0)
    residual = residual[:, spread.argsort(descending=True, stable=True)[:_MAX_OUTPUTS]]

    groups = row_groups(x, _GROUPS)
    tables = [torch.zeros(_GROUPS + 1, 0, residual.shape[1])]
    for j, size in enumerate(sizes):
        tables.append(_column(codes[:, j] - sum(sizes[:j]), size, groups, residual, weight))
    table = torch.cat(tables, dim=1)
    return {"label_means.means": table[0].clone(), "label_means.held_out": table[1:].clone()}


def _column(code: Tensor, size: int, groups: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """`[1 + groups, size, outputs]`: standardised means of all rows, then without each group."""

    def totals(values: Tensor) -> Tensor:
        cells = values.new_zeros(_GROUPS * size, values.shape[1])
        cells = cells.index_add_(0, groups * size + code, values).view(_GROUPS, size, -1)
        return torch.cat([cells.sum(0, keepdim=True), cells.sum(0) - cells])

    sums, counts, tiny = totals(weight * residual), totals(weight), 1e-30
    # Shrink by the ratio of the variance within labels to that between them.
    variance = (weight * residual.square()).sum(0) / weight.sum()
    excess = (sums[0].square() / (counts[0] + tiny)).sum(0) - variance * (counts[0] > 0).sum()
    between = (excess / weight.sum()).clamp(min=tiny)
    means = sums / (counts + ((variance - between) / between).clamp(1, 100))

    # Means that do not foretell the rows that they left out are only noise.
    seen = means[1 + groups, code]
    evidence = weight * seen * residual
    useful = evidence.sum(0) > evidence.square().sum(0).sqrt()
    return (
        torch.where(useful, means / (seen.square().mean(0).sqrt() + tiny), 0).clamp(-8, 8).float()
    )
