"""The Hybrid's booster: XGBoost, stopped early, with gates as soft as validation rows like them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..forest import Forest
from ..forest.importers import import_model
from ..networks.booster import BoosterSettings, SoftBooster
from ..networks.features import LabelMeans, Means
from ..nn.softening import gate_density
from ..training.batches import Batch
from ..training.clock import alarm
from .booster import boost
from .constraints import reads
from .folds import Fold

_MAX_TREES, _ROUNDS_PER_EPOCH, _UNSTOPPED_ROUNDS = 2000, 100, 100
# The cells that all rounds together may read, so that a large table gets fewer and longer steps.
_CELL_VISITS, _LEAST_ROUNDS = 2_000_000_000, 200
# Logits per unit of rank, from all but hard to soft. At 40, a gate turns over a tenth of the rows.
_STEEPNESS = (10_000, 320, 160, 80, 40, 20, 10)


def fit_soft_booster(fold: Fold, means: Means, max_epochs: int, seed: int) -> SoftBooster:
    design, table = fold.design, fold.table
    rows, validation = fold.boosted(), fold.judged()
    lookup = LabelMeans(means).to(design.device)
    wide = _with_means(rows, lookup.train())
    held = validation and _with_means(validation, lookup.eval())

    x, width = wide.inputs[0], design.task.width
    n_labels = design.reader.n_labels + [0] * (x.shape[1] - rows.inputs[0].shape[1])
    rounds, rate = _pace(x.numel(), width, max_epochs)
    rounds = rounds if held else min(rounds, _UNSTOPPED_ROUNDS)
    shape = _tree_shape(width if design.task.loss.link == "softmax" else None)
    if design.signs:
        # XGBoost keeps all leaves on one side of such a test above all on the other, so the trees
        # stay monotone however softly their other tests share a row out.
        shape["monotone_constraints"] = tuple(design.signs.get(j, 0) for j in range(x.shape[1]))
    booster = boost(wide, held, n_labels, table.objective, rounds, eta=rate, seed=seed, **shape)

    forest, leaves = _leaves(booster, design.target.n_outputs)
    threshold, density = gate_density(x, forest)
    # Rounding would make a gate that has all but closed waver.
    density = density.masked_fill(reads(forest, design.signs), 1e30)
    sharpness, bias = _STEEPNESS[0] * density, leaves.new_zeros(leaves.shape[1])
    network = SoftBooster(BoosterSettings(forest, means, threshold, sharpness, leaves, bias))
    network.to(design.device).eval()
    if design.task.loss.name == "gaussian":
        _fit_spread(network, validation or rows, fold)
    if validation:
        _soften(network, density, validation, fold)
    return network


def _with_means(rows: Batch, lookup: LabelMeans) -> Batch:
    x, _, codes = rows.inputs
    return rows._replace(inputs=(torch.cat([x, lookup(codes)], dim=1),))


def _pace(cells: int, width: int, max_epochs: int) -> tuple[int, float]:
    """The most rounds, and the learning rate. A round grows `width` trees."""
    affordable = max(_CELL_VISITS // (cells * width), _LEAST_ROUNDS)
    by_trees = -(-2 * _MAX_TREES // (width + 1))
    rate = max(0.05 * width**0.5, 40 / affordable)
    return min(affordable, by_trees, _ROUNDS_PER_EPOCH * max_epochs), min(rate, 0.3)


def _tree_shape(n_classes: int | None) -> dict[str, Any]:
    """A class of many has few rows, and so little curvature to set against a penalty."""
    return {
        "max_depth": 8 if n_classes else 6,
        "reg_lambda": 15 / (n_classes or 1),
        "min_child_weight": 1 / (n_classes or 1),
        "colsample_bynode": 0.4,
    }


def _leaves(booster: Any, n_outputs: int) -> tuple[Forest, Tensor]:
    ensemble = import_model(booster)
    values, _, tree_output = ensemble.require_margin().tensors(torch.float32)
    forest, leaves = ensemble.forest, values.new_zeros(len(values), n_outputs)
    if tree_output is None:
        tree_output = torch.zeros(forest.n_trees, dtype=torch.int32)
    # `soft_forest` takes a value for every output in each leaf.
    output = tree_output.long().repeat_interleave(forest.tree_start.diff() + 1)
    return forest, leaves.scatter_(1, output[:, None], values)


def _fit_spread(network: SoftBooster, rows: Batch, fold: Fold) -> None:
    """Trees give the mean; the spread is one number for each target."""
    width = rows.target.shape[1]
    error = fold.table.outputs(network, rows)[:, :width] - rows.target
    variance = (rows.weight * error.square()).sum(0) / rows.weight.sum()
    network.bias[width:] = variance.clamp(min=1e-6).log() / 2


def _soften(network: SoftBooster, density: Tensor, rows: Batch, fold: Fold) -> None:
    """Soften the gates for as long as the loss on `rows` falls."""
    best, best_loss, late = _STEEPNESS[0], np.inf, alarm(1 / 2)
    for steepness in _STEEPNESS:
        network.sharpness.copy_(steepness * density)
        loss = float(fold.table.objective.mean(fold.table.outputs(network, rows), rows))
        if loss >= best_loss:
            break
        best, best_loss = steepness, loss
        if late():
            break
    network.sharpness.copy_(best * density)
