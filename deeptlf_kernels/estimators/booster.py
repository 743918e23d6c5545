"""The XGBoost forest that DeepTLF grows when it is given none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..forest import Forest
from ..training.losses import Loss
from .targets import Outcome

# Splits into sets overfit a category with more labels, so its codes are split as numbers instead.
_MAX_SET_LABELS = 64
PARAMS: dict[str, Any] = {"eta": 0.1, "subsample": 0.8, "colsample_bynode": 0.5}


def grow_forest(
    x: np.ndarray,
    n_labels: Sequence[int],
    loss: Loss,
    scaled: Outcome,
    n_trees: int,
    depth: int,
    seed: int,
) -> Forest:
    """About `n_trees` trees in all, boosted on the outcome as the network will see it."""
    import xgboost as xgb

    y, weight, offset = scaled
    width = offset.shape[1]
    params = {"max_depth": depth, "seed": seed, "nthread": torch.get_num_threads(), **PARAMS}
    objective = None
    match loss.link:
        case "logit":
            params["objective"] = "binary:logistic"
        case "softmax":
            params |= {"objective": "multi:softprob", "num_class": width}
        case "identity" if loss.name == "absolute_error":
            y = y.clip(-5, 5)
        case "log":
            params["max_delta_step"] = 1.0

            # XGBoost's own deviances do not take several targets.
            def objective(margin: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
                mean = np.exp(margin.reshape(y.shape))
                factor = weight[:, None] * mean ** (1 - loss.power)
                return factor * (mean - y), factor * mean

    data = xgb.QuantileDMatrix(
        x,
        y,
        weight=weight,
        base_margin=offset,
        feature_types=["c" if 2 < n <= _MAX_SET_LABELS else "q" for n in n_labels],
        enable_categorical=True,
        nthread=params["nthread"],
    )
    return Forest.from_model(xgb.train(params, data, -(-n_trees // width), obj=objective))
