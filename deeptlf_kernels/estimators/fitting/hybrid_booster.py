"""The Hybrid's boosters: XGBoost on the columns and their label means, stopped early."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deeptlf_runtime.importers import import_model

from ...forest import from_trees, leaf_tensors
from ..networks.booster import HardBooster
from ..networks.features import LabelMeans, Means
from ..training.batches import Batch
from .booster import MAX_SET_LABELS, boost
from .folds import TREES_SHARE, Fold

_MAX_TREES, _ROUNDS_PER_EPOCH, _UNSTOPPED_ROUNDS = 1000, 100, 50
# The cells that all rounds together may read, so that a large table gets fewer and longer steps.
_CELL_VISITS, _LEAST_ROUNDS = 3_000_000_000, 200
# From so many rows, deeper trees still have full leaves.
_MANY_ROWS = 100_000
_ONE_LABEL_A_SPLIT = {"max_cat_to_onehot": MAX_SET_LABELS + 1}


class Stopped(NamedTuple):
    """What validation rows chose, for a booster that has none."""

    rounds: int
    bias: Tensor


def fit_booster(
    fold: Fold, sharp: bool, max_epochs: int, seed: int, stopped: Stopped | None
) -> HardBooster:
    design, means = fold.design, fold.label_means()
    rows, validation = fold.training_sample(), fold.validation_sample()
    lookup = LabelMeans(means).to(design.device)
    wide = _with_means(rows, lookup.train())
    held = validation and _with_means(validation, lookup.eval())

    x, width = wide.inputs[0], design.task.width
    n_labels = design.reader.n_labels + [0] * (x.shape[1] - rows.inputs[0].shape[1])
    rounds, rate = _rounds_and_rate(x.numel(), width, max_epochs)
    if not held:
        rounds = stopped.rounds if stopped else min(rounds, _UNSTOPPED_ROUNDS)
    n_classes = width if design.task.loss.link == "softmax" else None
    shape = _sharp_shape(len(x)) if sharp else _smooth_shape(n_classes)
    shape["eta"] = rate
    if not sharp and design.task.loss.link == "log":
        shape |= _rare_events_shape(rows.target, rate, stopped=bool(held or stopped))
    if design.signs:
        shape["monotone_constraints"] = tuple(design.signs.get(j, 0) for j in range(x.shape[1]))
    if score := fold.score:  # any outputs past the margin's are not known yet
        shape["score"] = lambda out: score(F.pad(out, (0, design.target.n_outputs - width)))
    late = fold.alarm(TREES_SHARE)
    booster = boost(wide, held, n_labels, fold.data.objective, rounds, late, seed=seed, **shape)

    network = as_network(booster, means, design.target.n_outputs).to(design.device).eval()
    if stopped:
        network.bias.copy_(stopped.bias)
    elif design.target.n_outputs > width:
        rows = validation or rows
        error = fold.data.outputs(network, rows)[:, :width] - rows.target
        network.bias[width:] = design.target.loss.constant_outputs(error, rows.weight)
    return network


def as_network(booster: Any, means: Means, n_outputs: int) -> HardBooster:
    ensemble = import_model(booster)
    leaves, _, tree_output = leaf_tensors(ensemble.require_margin(), np.float32)
    forest = from_trees(ensemble.trees)
    if tree_output is None:
        tree_output = torch.zeros(forest.n_trees)
    bias = leaves.new_zeros(n_outputs)
    return HardBooster(forest, means, leaves=leaves, bias=bias, tree_output=tree_output.long())


def _with_means(rows: Batch, lookup: LabelMeans) -> Batch:
    x, _, codes = rows.inputs
    return rows._replace(inputs=(torch.cat([x, lookup(codes)], dim=1),))


def _rounds_and_rate(cells: int, width: int, max_epochs: int) -> tuple[int, float]:
    """The most rounds, and the learning rate. A round grows `width` trees."""
    affordable = max(_CELL_VISITS // (cells * width), _LEAST_ROUNDS)
    by_trees = -(-2 * _MAX_TREES // (width + 1))
    rate = max(0.1 * width**0.5, 40 / affordable)
    return min(affordable, by_trees, _ROUNDS_PER_EPOCH * max_epochs), min(rate, 0.3)


def _smooth_shape(n_classes: int | None) -> dict[str, Any]:
    """A class of many has few rows, and so little curvature to set against a penalty."""
    return {
        "max_depth": 8 if n_classes else 6,
        "reg_lambda": 15 / (n_classes or 1),
        "min_child_weight": 1 / (n_classes or 1),
        "colsample_bynode": 0.4,
    }


def _rare_events_shape(y: Tensor, rate: float, stopped: bool) -> dict[str, Any]:
    """Where y is mostly 0, a leaf's evidence is its events, and sets of labels would fit noise."""
    rows_an_event = y.numel() / max(int(y.count_nonzero()), 1)
    if rows_an_event < 2:
        return {}
    shape: dict[str, Any] = {
        "reg_lambda": 15 * rows_an_event,
        "min_child_weight": rows_an_event,
        "colsample_bynode": 0.7,
        **_ONE_LABEL_A_SPLIT,
    }
    if stopped and len(y) >= _MANY_ROWS:
        # A sample of rows would waste events. Deep trees stop early, so shorter steps cost little.
        shape |= {"max_depth": 8, "subsample": 1, "colsample_bytree": 0.8, "eta": rate / 2}
    return shape


def _sharp_shape(n_rows: int) -> dict[str, Any]:
    """Where a rare value settles y, a penalty on small leaves or a sample of rows would hide it."""
    return {
        "max_depth": 8 if n_rows >= _MANY_ROWS else 6,
        "reg_lambda": 1,
        "min_child_weight": 0.1,
        "colsample_bynode": 0.3,
        "subsample": 1,
        **_ONE_LABEL_A_SPLIT,
    }
