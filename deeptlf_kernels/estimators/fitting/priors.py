"""What a network is told before it trains: its bits, their scales, and which columns matter.

Adam moves every weight at about the same speed, so unscaled, the thousands of tests that fit noise
would be learned as fast as the few that matter.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deeptlf_runtime.trees import number_tests, selected

from ...forest import Forest, from_trees, trees_of
from ...ops import encode, unpack
from ..networks.columns import Normalizer
from ..networks.deeptlf import Bits
from .booster import MAX_SET_LABELS, Grown

# Enough rows to know how often each bit is set.
_MEAN_ROWS = 8192
_UNPACKED_BITS = 2**21
_BIT_SCALE = 0.12
# Neighbouring tests learn the same thing, so their steps add up. More bits share these bits' scale.
_MOST_BITS = 4096
# Of more distinct tests than this, up to half are left out: those that gained least.
_LEAST_TESTS = 256
# Without gains no bit stands out, so a small forest's are scaled up to this norm, or to 1 each.
_LEAST_NORM = 6
# The importance of a category whose many labels an embedding would soon overfit.
_MANY_LABELS_IMPORTANCE = 0.2


def bits(grown: Grown, x: Tensor, unique: bool, normalize: bool) -> Bits:
    """A forest, with the means and scales of its bits on the rows `x`."""
    forest = grown.forest.unique() if unique else grown.forest
    if not (normalize and forest.n_nodes):
        return Bits.plain(forest)
    scales = torch.full([forest.n_nodes], _BIT_SCALE)
    if grown.gain is None:
        scales.clamp_(min=min(_LEAST_NORM / forest.n_nodes**0.5, 1))
    else:
        gain = _gain_of_tests(grown) if unique else grown.gain
        # Any split gains something by chance, and the median split little more than that.
        root = np.sqrt(np.maximum(gain - np.median(gain) / 2, 1e-6))
        scales *= torch.from_numpy(root / root.mean())
        if unique:
            keep = np.zeros(len(gain), bool)
            keep[np.argsort(-gain, kind="stable")[: max(len(gain) // 2, _LEAST_TESTS)]] = True
            forest, scales = from_trees(selected(trees_of(forest), keep)), scales[keep]
    return Bits(forest, _bit_means(forest, x), scales * min(_MOST_BITS / len(scales), 1))


def _bit_means(forest: Forest, x: Tensor) -> Tensor:
    sample = x[:: -(-len(x) // _MEAN_ROWS)].cpu()
    counts = torch.zeros(forest.n_nodes)
    for rows in sample.split(max(_UNPACKED_BITS // forest.n_nodes, 1)):
        counts += unpack(encode(rows, forest), forest.n_nodes).sum(0)
    return counts / len(sample)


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


def _gain_of_tests(grown: Grown) -> np.ndarray:
    """For each distinct test, the gain of all the nodes that make it."""
    return np.bincount(number_tests(trees_of(grown.forest)), grown.gain)
