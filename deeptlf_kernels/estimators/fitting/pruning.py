"""Fewer soft trees for the same predictions, since serving takes time in proportion to them.

The trees whose outputs vary most are kept, and their leaves are solved to do the work of all.
"""

import copy
from dataclasses import replace
from typing import Any

import torch

from ...ops import leaf_weights
from ..networks.committee import Architecture
from ..networks.neurotree import NeuroTreeArchitecture, ScaledNeuroTree
from ..networks.weights import Stored
from .folds import Fold

# Serving takes trees 16 at a time.
_COUNTS = (16, 32, 48, 64, 80)
_LEAST_ROWS, _MOST_ROWS, _MOST_LEAVES, _MOST_OUTPUTS = 2000, 4096, 1280, 32
_RIDGE, _LEAST_SECONDS = 1e-3, 5
# The share by which the validation loss may rise. A lucky draw of rows could hide a large change,
# so the mean of that rise and of the opposite change's is bounded too. Far past that, none will do.
_MOST_RISE, _MOST_CHANGE, _HOPELESS = 0.001, 0.003, 0.03


@torch.no_grad()
def pruned(trained: Any, shape: NeuroTreeArchitecture, fold: Fold) -> torch.nn.Module:
    """A smaller copy of the network, if its validation rows allow one; or else the network."""
    data, inner = fold.data, _inner(trained)
    layer, held = inner.layers[0], fold.validation_sample()
    n_leaves, n_outputs = layer.leaves.shape[1:]
    most = min(shape.n_trees * 5 // 8, _MOST_LEAVES // n_leaves)
    counts = [count for count in _COUNTS if shape.n_trees // 4 <= count <= most]
    plain = shape.n_layers == 1 and not shape.oblivious and inner.features.width
    affordable = n_outputs <= _MOST_OUTPUTS and data.clock.left > _LEAST_SECONDS
    if not (held and counts and plain and affordable and len(fold.rows) >= _LEAST_ROWS):
        return trained

    network = copy.deepcopy(trained).eval()
    inner = _inner(network)
    rows = data.take(fold.rows[:: -(-len(fold.rows) // _MOST_ROWS)])
    weight, bias, _ = layer.effective()
    logits = inner.features(*rows.inputs[1:]) @ weight.flatten(0, 1).T
    reach = leaf_weights(logits.view(-1, *bias.shape).add_(bias).sigmoid_())
    parts = torch.einsum("btl,tlo->bto", reach, layer.leaves)
    order, whole = parts.var(0).sum(1).argsort(descending=True, stable=True), parts.sum(1)
    output = data.outputs(network, held).double()
    before = data.objective.mean(output, held)
    unit = abs(before) if data.objective.loss.starts_at_zero else 1
    for count in counts:
        kept = {name: tensor[order[:count]] for name, tensor in layer.state_dict().items()}
        basis, leaves = reach[:, order[:count]].flatten(1), kept["leaves"].flatten(0, 1)
        gram = (basis.T @ basis).double()
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
        leaves += torch.linalg.solve(gram, (basis.T @ (whole - basis @ leaves)).double())
        leaves *= count / shape.n_trees  # a layer takes the mean of its trees
        fewer = replace(shape, n_trees=count)
        inner.layers[0] = ScaledNeuroTree(fewer, weight.shape[2], n_outputs, Stored(kept)).eval()
        change = data.outputs(network, held).double() - output
        rise, opposite = (data.objective.mean(output + k * change, held) - before for k in (1, -1))
        if rise <= _MOST_RISE * unit and (rise + opposite) / 2 <= _MOST_CHANGE * unit:
            return network
        if not (rise + opposite) / 2 < _HOPELESS * unit:
            break
    return trained


def shape_of(network: Any, planned: Architecture) -> Architecture:
    if not isinstance(planned, NeuroTreeArchitecture):
        return planned
    return replace(planned, n_trees=len(_inner(network).layers[0].leaves))


def _inner(network: Any) -> Any:
    """Under `monotonic_cst`, the NeuroTree is wrapped."""
    return getattr(network, "network", network)
