"""Target statistics for the categories with many labels, which splits and embeddings overfit."""

import numpy as np
import torch
from torch import Tensor

from ..networks.features import MEAN_GROUPS, Means
from .cross_fitting import MAX_OUTPUTS, residuals
from .design import TrainingSet


def label_means(data: TrainingSet, training_rows: np.ndarray) -> Means:
    """From a fold's training rows, on the CPU."""
    sizes = (data.design.normalizer.embedded_sizes + 1).tolist()
    n_outputs = data.design.target.n_outputs
    tables = [torch.zeros(MEAN_GROUPS + 1, 0, min(n_outputs, MAX_OUTPUTS))]
    if sizes:
        rows = data.take(training_rows)
        grouped = rows.inputs[2].cpu()
        residual = residuals(rows, data.objective)
        groups, codes = grouped[:, 0] // sum(sizes), grouped % sum(sizes)
        weight = rows.weight.cpu().double()
        for j, size in enumerate(sizes):
            tables.append(_column(codes[:, j] - sum(sizes[:j]), size, groups, residual, weight))
    table = torch.cat(tables, dim=1)
    return Means(table[0].clone(), table[1:].clone())


def _column(code: Tensor, size: int, groups: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    """`[1 + groups, size, outputs]`: standardised means of all rows, then without each group."""

    def totals(values: Tensor) -> Tensor:
        cells = values.new_zeros(MEAN_GROUPS * size, values.shape[1])
        cells = cells.index_add_(0, groups * size + code, values).view(MEAN_GROUPS, size, -1)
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
