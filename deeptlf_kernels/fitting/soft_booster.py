"""The Hybrid's booster: XGBoost, stopped early, with gates as soft as validation rows like them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..forest import Forest
from ..forest.importers import import_model
from ..networks.features import LabelMeans
from ..networks.networks import SoftBooster, prefixed
from ..tables.schema import Schema
from ..training.batches import Batch
from .booster import boost, mean_loss
from .run import Fitting

_MAX_TREES, _ROUNDS_PER_EPOCH, _UNSTOPPED_ROUNDS = 2000, 100, 100
# The cells that all rounds together may read, so that a large table gets fewer and longer steps.
_CELL_VISITS, _LEAST_ROUNDS = 2_000_000_000, 200
# Logits per unit of rank, from all but hard to soft. At 40, a gate turns over a tenth of the rows.
_STEEPNESS = (10_000, 320, 160, 80, 40, 20, 10)
# The share of rows on each side of a threshold that measures how dense they are there.
_WINDOW = 0.03


def booster_state(
    run: Fitting, rows: Batch, validation: Batch | None, means: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Fit the state of a `SoftBooster`. `means` is what `label_means` made of `rows`."""
    lookup = LabelMeans(means["label_means.means"], means["label_means.held_out"]).to(run.device)

    def widened(batch: Batch, training: bool) -> Batch:
        x, _, codes = batch.inputs
        return batch._replace(inputs=(torch.cat([x, lookup.train(training)(x, codes)], dim=1),))

    wide, held = widened(rows, True), validation and widened(validation, False)
    x, width = wide.inputs[0].numpy(force=True), rows.offset.shape[1]
    n_labels = cast(Schema, run.design.reader).n_labels
    affordable = max(_CELL_VISITS // (x.size * width), _LEAST_ROUNDS)
    rounds = min(
        affordable, _ROUNDS_PER_EPOCH * run.recipe.max_epochs, -(-_MAX_TREES * 2 // (width + 1))
    )
    classes = run.target.loss.link == "softmax"
    booster = boost(
        wide,
        held,
        n_labels + [0] * (x.shape[1] - len(n_labels)),
        run.target.loss,
        rounds if held else min(rounds, _UNSTOPPED_ROUNDS),
        eta=min(max(0.05 * width**0.5, 40 / affordable), 0.3),
        # A class of many has few rows, and so little curvature to set against a penalty.
        max_depth=8 if classes else 6,
        reg_lambda=15 / width if classes else 15,
        min_child_weight=1 / width if classes else 1,
        colsample_bynode=0.4,
        seed=int(run.rng.integers(2**31)),
    )
    forest, leaves = _leaves(booster, run.target.n_outputs)
    threshold, density = _gates(forest, x)
    state = prefixed("forest.", forest.state()) | {
        "label_means.means": means["label_means.means"],
        "threshold": threshold,
        "sharpness": _STEEPNESS[0] * density,
        "leaves": leaves,
        "bias": torch.zeros(run.target.n_outputs),
    }
    network = SoftBooster(state).to(run.device).eval()
    judged = validation or rows
    if run.target.loss.name == "gaussian":
        # Trees give the mean; the spread is one number for each target.
        error = network(*judged.inputs)[:, :width] - judged.target
        variance = (judged.weight * error.square()).sum(0) / judged.weight.sum()
        network.bias[width:] = variance.clamp(min=1e-6).log() / 2
    best, best_loss = _STEEPNESS[0], np.inf
    for steepness in _STEEPNESS if validation else ():
        network.sharpness.copy_(steepness * density)
        value = float(mean_loss(run.target.loss, network(*judged.inputs), judged))
        if value >= best_loss:
            break
        best, best_loss = steepness, value
    return state | {"sharpness": best * density, "bias": network.bias.cpu()}


def _leaves(booster: Any, n_outputs: int) -> tuple[Forest, Tensor]:
    ensemble = import_model(booster)
    forest, margin = ensemble.forest, ensemble.require_margin()
    output = np.repeat(margin.tree_output, np.diff(forest.tree_start.numpy()) + 1)
    leaves = np.zeros((len(output), n_outputs), np.float32)
    leaves[np.arange(len(output)), output] = margin.leaf_values[:, 0]
    return forest, torch.from_numpy(leaves)


def _gates(forest: Forest, x: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each test's midpoint between the values it parts, and the share of rows per unit there.

    Softness in ranks suits any unit and any skew, and leaves a test between common values hard.
    """
    feature, threshold = forest.feature.numpy(), forest.threshold.double().numpy()
    # A test that only parts gaps from values stays hard.
    density = np.full(len(feature), np.inf)
    for column in np.unique(feature):
        values = np.sort(x[:, column][~np.isnan(x[:, column])]).astype(np.float64)
        nodes = np.flatnonzero(feature == column)
        count = values.searchsorted(threshold[nodes])
        inside = (count > 0) & (count < len(values))
        nodes, count = nodes[inside], count[inside]
        threshold[nodes] = middle = (values[count - 1] + values[count]) / 2
        reach = int(_WINDOW * len(values))
        ends = values.take([count - 1 - reach, count + reach], mode="clip")
        ranks = (values.searchsorted(ends) + values.searchsorted(ends, "right")) / 2
        density[nodes] = ((ranks - count) / (ends - middle)).max(axis=0) / len(values)
    return torch.from_numpy(threshold).float(), torch.from_numpy(density.clip(max=1e30)).float()
