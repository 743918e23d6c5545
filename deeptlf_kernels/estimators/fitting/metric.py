"""`eval_metric`: a scikit-learn scorer, applied to outputs that have been worked out already."""

import math
from collections.abc import Callable

import numpy as np
import torch
from sklearn.utils import _safe_indexing
from torch import Tensor

from deeptlf_runtime.reading.table import read_table

from ..training.target import Target
from .design import TrainingSet
from .fitted import Fitted
from .options import Metric

# From the outputs for some rows. Greater is better, and a metric that is undefined gives -inf.
Score = Callable[[Tensor], float]


def scoring(
    metric: Metric, data: TrainingSet, rows: np.ndarray, target: Target, strict: bool = False
) -> Score:
    """Rows that lack a class may leave the metric undefined. If `strict`, that is an error now."""
    task, classes, lacks_class = data.design.task, data.design.task.classes, False
    y, weight, offset = (part[rows] for part in data.outcome)
    weight = weight * task.weight_unit
    if task.class_weights is None:
        y = y[:, 0] if task.loss.quantiles else y.reshape(-1, *task.row_shape)
    else:
        weight /= task.class_weights[y[:, 0]]  # which belong to the loss
        # A name cannot bring a `pos_label`, so its 1 is then the second class.
        if metric.by_name and 1 not in classes.tolist():
            classes = np.arange(len(classes))
        y, lacks_class = classes[y[:, 0]], len(np.unique(y)) < len(classes)
    weights = {} if np.allclose(weight, 1, rtol=1e-9) else {"sample_weight": weight}
    table, own = read_table(data.tables[-1]).source, rows - data.n_rows * (len(data.tables) - 1)
    X = table.take(own) if hasattr(type(table), "num_rows") else _safe_indexing(table, own)
    blank = Fitted(data.design.reader, target, [], None, [], classes, task.row_shape)

    def score(output: Tensor, lenient: bool = lacks_class) -> float:
        model = metric.stand_in(blank, X, output.numpy(force=True).astype(np.float64), offset)
        try:
            value = float(metric.scorer(model, X, y, **weights))
        except (AttributeError, TypeError, ValueError) as error:
            if lenient and isinstance(error, ValueError):
                return -math.inf
            which = ", which lack a class" * lacks_class + ", with their weights" * bool(weights)
            raise ValueError(
                f"eval_metric={metric.name} cannot score the validation rows{which}: {error}"
            ) from error
        return -math.inf if math.isnan(value) else value

    if strict and lacks_class and score(torch.zeros(len(y), target.n_outputs), False) == -math.inf:
        raise ValueError(f"eval_metric={metric.name} needs every class among the validation rows")
    return score
