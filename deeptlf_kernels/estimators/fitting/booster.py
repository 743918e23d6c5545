"""XGBoost inside the estimators: DeepTLF's default forest, and the Hybrid's booster."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from deeptlf_runtime.importers import ubjson
from deeptlf_runtime.importers.common import Options
from deeptlf_runtime.importers.xgboost import from_document

from ...forest import Forest, from_trees
from ..training.batches import Batch
from ..training.loss import Objective
from .interrupts import deferred_interrupts

# Splits into sets overfit a category with more labels.
MAX_SET_LABELS = 64
_SHARED = {"subsample": 0.8, "colsample_bynode": 0.5, "reg_lambda": 10}
# On few rows a tree costs mostly its histograms, and a network smooths over coarse thresholds.
_BINS, _LEAST_BINS, _ROWS_A_BIN = 256, 64, 80
# Rounds between looks at the validation loss, and looks without gain before stopping.
_STRIDE, _PATIENCE = 10, 3


class Grown(NamedTuple):
    """A forest, and how much each of its nodes lowered the booster's loss, if that is known."""

    forest: Forest
    gain: np.ndarray | None = None


def grow_forest(
    rows: Batch,
    n_labels: Sequence[int],
    objective: Objective,
    n_trees: int,
    depth: int,
    seed: int,
    late: Callable[[], bool],
) -> Grown:
    """About `n_trees` trees in all. They leave categories with many labels to the network."""
    x = rows.inputs[0]
    many = torch.tensor(n_labels, device=x.device) > MAX_SET_LABELS
    rows = rows._replace(inputs=(x.masked_fill(many, 0),))
    rounds = -(-n_trees // len(objective.start))
    bins = int(np.clip(len(x) // _ROWS_A_BIN, _LEAST_BINS, _BINS))
    booster = boost(
        rows, None, n_labels, objective, rounds, late, bins, eta=0.1, max_depth=depth, seed=seed
    )
    document = ubjson.loads(bytes(booster.save_raw("ubj")))
    trees = document["learner"]["gradient_booster"]["model"]["trees"]
    # Grown level by level, XGBoost's nodes are already in the forest's order.
    gains = [tree["loss_changes"][tree["left_children"] >= 0] for tree in trees]
    forest = from_trees(from_document(document, Options()).trees)
    return Grown(forest, np.concatenate(gains, dtype=np.float64))


def boost(
    rows: Batch,
    validation: Batch | None,
    n_labels: Sequence[int],
    objective: Objective,
    rounds: int,
    late: Callable[[], bool],
    max_bin: int = _BINS,
    score: Callable[[torch.Tensor], float] | None = None,
    **settings: Any,
) -> Any:
    """A booster whose leaves add up to a network's output, cut at its best `score`, then loss."""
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

    objective = objective._replace(loss=objective.loss.boosted)
    params, slopes = _for_xgboost(objective, rows)
    params |= _SHARED | {"nthread": torch.get_num_threads(), "max_bin": max_bin} | settings
    best, least = rounds, (np.inf, np.inf)
    with deferred_interrupts() as take_interrupt:
        data = matrix(rows)
        held = [] if validation is None else [matrix(validation, ref=data)]
        booster = xgb.Booster(params, [data, *held])
        for done in range(1, rounds + 1):
            take_interrupt()
            booster.update(data, done - 1, slopes)
            if late():
                return booster[: best if best < done - _STRIDE else done]
            if validation is None or (done % _STRIDE and done < rounds):
                continue
            margin = torch.from_numpy(booster.predict(*held, output_margin=True, strict_shape=True))
            output = margin.to(validation.offset) - objective.offset(validation)
            value = -score(output) if score else 0, float(objective.mean(output, validation))
            if value < least:
                best, least = done, value
            elif done - best >= _STRIDE * _PATIENCE:
                break
        return booster[:best]


def _for_xgboost(
    objective: Objective, rows: Batch
) -> tuple[dict[str, Any], Callable[..., Any] | None]:
    loss = objective.loss
    if loss.xgboost:
        classes = {"num_class": len(objective.start)} if loss.link == "softmax" else {}
        return {"objective": loss.xgboost, **classes}, None
    y, weight = rows.target.cpu(), rows.weight.cpu()

    def slopes(margin: np.ndarray, _: Any) -> tuple[np.ndarray, ...]:
        return tuple((weight * t).numpy() for t in loss.newton(torch.tensor(margin).view_as(y), y))

    return {"max_delta_step": 1.0}, slopes
