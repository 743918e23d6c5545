"""XGBoost inside the estimators: DeepTLF's default forest, and the Hybrid's booster."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from deeptlf_runtime.importers import ubjson
from deeptlf_runtime.importers.common import Options
from deeptlf_runtime.importers.xgboost import from_document

from ...forest import Forest, from_trees
from ..training.batches import Batch
from ..training.clock import alarm
from ..training.losses import Loss, Objective
from ..training.threads import stop_if_asked
from .interrupts import safe_interrupts

# Splits into sets overfit a category with more labels.
MAX_SET_LABELS = 64
_SHARED = {"subsample": 0.8, "colsample_bynode": 0.5, "reg_lambda": 10}
# On few rows a tree costs mostly its histograms, and a network smooths over coarse thresholds.
_BINS, _LEAST_BINS, _ROWS_A_BIN = 256, 64, 80
# Rounds between looks at the validation loss, and looks without gain before stopping.
_STRIDE, _PATIENCE = 10, 3
# Of the time that is left. What is then done with the trees takes longer than growing them.
_TIME_SHARE = 1 / 3


class Grown(NamedTuple):
    """A forest, and how much each of its nodes lowered the booster's loss, if that is known."""

    forest: Forest
    gain: np.ndarray | None = None


def grow_forest(
    rows: Batch, n_labels: Sequence[int], objective: Objective, n_trees: int, depth: int, seed: int
) -> Grown:
    """About `n_trees` trees in all. They leave categories with many labels to the network."""
    x = rows.inputs[0]
    many = torch.tensor(n_labels, device=x.device) > MAX_SET_LABELS
    rows = rows._replace(inputs=(x.masked_fill(many, 0),))
    rounds = -(-n_trees // len(objective.start))
    bins = int(np.clip(len(x) // _ROWS_A_BIN, _LEAST_BINS, _BINS))
    booster = boost(
        rows, None, n_labels, objective, rounds, bins, eta=0.1, max_depth=depth, seed=seed
    )
    document = ubjson.loads(bytes(booster.save_raw("ubj")))
    trees = document["learner"]["gradient_booster"]["model"]["trees"]
    # Grown level by level, XGBoost's nodes are already in the forest's order.
    gains = [tree["loss_changes"][tree["left_children"] >= 0] for tree in trees]
    forest = from_trees(from_document(document, Options(None, np.nan, False)).trees)
    return Grown(forest, np.concatenate(gains, dtype=np.float64))


@safe_interrupts()
def boost(
    rows: Batch,
    validation: Batch | None,
    n_labels: Sequence[int],
    objective: Objective,
    rounds: int,
    max_bin: int = _BINS,
    **settings: Any,
) -> Any:
    """A booster whose leaves add up to a network's output, cut at its best validation loss."""
    import xgboost as xgb

    def matrix(batch: Batch, **options: Any) -> Any:
        parts = (batch.inputs[0], batch.target, batch.weight, objective.offset(batch))
        x, y, weight, offset = (part.numpy(force=True) for part in parts)
        return xgb.QuantileDMatrix(
            x,
            y,
            weight=weight[:, 0],
            base_margin=offset,
            feature_types=["c" if 2 < n <= MAX_SET_LABELS else "q" for n in n_labels],
            enable_categorical=True,
            max_bin=max_bin,
            nthread=torch.get_num_threads(),
            **options,
        )

    params, slopes = _for_xgboost(objective, rows)
    params |= _SHARED | {"nthread": torch.get_num_threads(), "max_bin": max_bin} | settings
    data = matrix(rows)
    held = [] if validation is None else [matrix(validation, ref=data)]
    booster = xgb.Booster(params, [data, *held])
    means_only = objective._replace(loss=Loss("squared_error"))
    judge = means_only if objective.loss.name == "gaussian" else objective
    best, best_loss, late = rounds, np.inf, alarm(_TIME_SHARE)
    for done in range(1, rounds + 1):
        stop_if_asked()
        booster.update(data, done - 1, slopes)
        if late():
            return booster[: best if best < done - _STRIDE else done]
        if validation is None or (done % _STRIDE and done < rounds):
            continue
        margin = torch.from_numpy(booster.predict(*held, output_margin=True, strict_shape=True))
        value = judge.mean(margin.to(validation.offset) - judge.offset(validation), validation)
        if value < best_loss:
            best, best_loss = done, float(value)
        elif done - best >= _STRIDE * _PATIENCE:
            break
    return booster[:best]


def _for_xgboost(
    objective: Objective, rows: Batch
) -> tuple[dict[str, Any], Callable[..., Any] | None]:
    loss = objective.loss
    if loss.link == "logit":
        return {"objective": "binary:logistic"}, None
    if loss.link == "softmax":
        return {"objective": "multi:softprob", "num_class": len(objective.start)}, None
    if loss.name in ("squared_error", "gaussian"):
        return {"objective": "reg:squarederror"}, None
    y, weight = rows.target.numpy(force=True), rows.weight.numpy(force=True)

    # XGBoost's own deviances do not take several targets.
    def slopes(margin: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        margin = margin.reshape(y.shape)
        if loss.own:
            slope, bend = loss.own.newton(torch.tensor(margin), torch.tensor(y))
            return weight * slope.numpy(), weight * bend.numpy()
        if loss.link == "identity":
            # Reweighted least squares, whose fixed point is the quantile.
            level = np.array(loss.quantiles or 0.5)
            side = 2 * np.where(y > margin, level, 1 - level)
            curvature = side * weight / np.maximum(np.abs(margin - y), 0.1)
            return curvature * (margin - y), curvature
        mean = np.exp(margin)
        factor = weight * mean ** (1 - loss.power)
        return factor * (mean - y), factor * mean

    return {"max_delta_step": 1.0}, slopes
