"""What a network is told before it trains: its bits, their scales, and which columns matter.

Adam moves every weight at about the same speed, so unscaled, the thousands of tests that fit noise
would be learned as fast as the few that matter.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..forest import Forest
from ..networks.columns import Normalizer
from ..networks.networks import prefixed
from ..ops import encode, unpack
from .booster import MAX_SET_LABELS, Grown
from .run import CHUNK_ROWS

# Enough rows to know how often each bit is set.
_MEAN_ROWS = 8192
_BIT_SCALE = 0.12
# Without gains no bit stands out, so a small forest's are scaled up to this norm, or to 1 each.
_LEAST_NORM = 6
# The importance of a category whose many labels an embedding would soon overfit.
_MANY_LABELS_IMPORTANCE = 0.2


def bit_state(grown: Grown, x: Tensor, unique: bool, normalize: bool) -> dict[str, Tensor]:
    """The forest of a `DeepTLFNetwork`, with the means and scales of its bits on the rows `x`."""
    forest = grown.forest.unique() if unique else grown.forest
    means, scales = torch.zeros(forest.n_nodes), torch.ones(forest.n_nodes)
    if normalize and forest.n_nodes:
        sample = x[:: -(-len(x) // _MEAN_ROWS)].cpu()
        chunks = sample.split(CHUNK_ROWS // 8)
        counts = [unpack(encode(chunk, forest), forest.n_nodes).sum(0) for chunk in chunks]
        means, scales = torch.stack(counts).sum(0) / len(sample), scales * _BIT_SCALE
        if grown.gain is None:
            scales.clamp_(min=min(_LEAST_NORM / forest.n_nodes**0.5, 1))
        else:
            gain = _gain_of_tests(grown, forest) if unique else grown.gain
            # Any split gains something by chance, and the median split little more than that.
            root = np.sqrt(np.maximum(gain - np.median(gain) / 2, 1e-6))
            scales *= torch.from_numpy(root / root.mean())
    return prefixed("bits.forest.", forest.state()) | {"bit_means": means, "bit_scales": scales}


def importance(grown: Grown, n_labels: Sequence[int]) -> Tensor:
    """A scale for each column, from the gain of its splits. The mean square is about 1."""
    gain = np.bincount(grown.forest.feature.numpy(), grown.gain, len(n_labels)) + 1e-12
    scale = np.sqrt(gain / gain.mean() + 1e-3)
    many = np.array(n_labels) > MAX_SET_LABELS
    return torch.from_numpy(np.where(many, _MANY_LABELS_IMPORTANCE, scale)).float()


def curved(normalizer: Normalizer, most: int, importance: Tensor | None = None) -> Tensor:
    """The dense columns that get learned curves: the most important, or else the least tied.

    Curves cost more than the rest of a small network, and add nothing to a number of few values.
    """
    steps = (normalizer.knots.diff() > 0).sum(1).cpu()
    merit = steps if importance is None else importance[normalizer.numbers.cpu()]
    order = merit.neg().argsort(stable=True)
    return order[steps[order] > 2][:most].clone()


def _gain_of_tests(grown: Grown, tests: Forest) -> np.ndarray:
    """For each of the distinct `tests`, the gain of all the nodes that make it."""

    def keys(forest: Forest) -> np.ndarray:
        listed = forest.category32.double().add(1).sin().numpy()  # a sum of these names a set
        sets = np.bincount(forest.category_node.numpy(), listed, forest.n_nodes).round(9)
        parts = (forest.feature, forest.threshold.nan_to_num(), forest.default_left)
        return np.column_stack([*(part.numpy() for part in parts), sets])

    both = np.concatenate([keys(tests), keys(grown.forest)])
    own, of_nodes = np.split(np.unique(both, axis=0, return_inverse=True)[1], [tests.n_nodes])
    return np.bincount(of_nodes.ravel(), grown.gain, len(both))[own.ravel()]
