"""The first part of an update: an amount to add for each label, and for each range of a number.

Amounts for which the new rows give clear evidence are taken in full, one after another, and the
others move a little. Gradient descent alone would spread one label's change over all rows, and
leave boosters as they were. The amounts of all updates add up in one member of the committee, which
reads no constrained column.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional as F

from ...forest import Forest
from ...ops import tree_linear
from ..networks.columns import KNOT_RANKS
from ..networks.deeptlf import Bits, DeepTLFArchitecture, DeepTLFNetwork, DeepTLFSettings
from ..networks.features import FeatureSettings, Means
from ..networks.weights import Drawn
from ..training.batches import Batch
from .design import Design

ARCHITECTURE = DeepTLFArchitecture([], "relu", 0, 1, family="shift")
# The prior variance of an amount with clear evidence, and of the sum of a row's other amounts.
_CLEAR, _SLIGHT = 4.0, 0.02
_MOST_CLEAR, _EVALUATIONS = 20, 40
# A number with so few values is taken as labels. Values past the fit's get so many cuts.
_FEW_VALUES, _LATER_CUTS = 16, 8
# The size that all rows count as. A set that leaves out only a few is no better than they.
_WHOLE = 0.7
# Of y over its mean, where neither a file from an earlier release nor the new rows tell it.
_SPREAD = 4
# After a forest's own tests come one that every row passes, and one that none does.
_ALL, _NONE = -2, -1


class Shift(NamedTuple):
    """The arguments of `tree_linear`."""

    forest: Forest
    weight: Tensor
    bias: Tensor


class _Sets(NamedTuple):
    """Sets of rows: those that pass the test `low` of `forest`, and not its test `high`."""

    forest: Forest
    low: Tensor
    high: Tensor
    size: Tensor  # about what share of the fit's rows it holds
    slight: Tensor  # its part of that variance
    tested: Tensor  # whether it may be taken in full

    def weights(self, amounts: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias with which `tree_linear` adds each set's amount to its rows."""
        total = amounts.new_zeros(self.forest.n_nodes + 2, amounts.shape[1])
        total = total.index_add(0, self.low, amounts).index_add(0, self.high, amounts, alpha=-1)
        return total[:_ALL], total[_ALL]

    def sums(self, x: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        both = torch.cat(values, 1)
        zeros = both.new_zeros(len(self.low), both.shape[1], requires_grad=True)
        total = (tree_linear(x, self.forest, *self.weights(zeros)) * both).sum()
        return torch.autograd.grad(total, zeros)[0].chunk(len(values), 1)


def fit_shift(
    design: Design, rows: Batch, output: Tensor, tested: bool, ranges: bool
) -> tuple[Shift, Tensor]:
    """What to add to a model that gives `output` for `rows`, and its output then. On the CPU.

    No amount is taken in full unless they are `tested`. Networks follow a number more smoothly
    than steps do, so those within the fit's values are left to them, but for `ranges`.
    """
    x, weight, target = rows.inputs[0], rows.weight, design.target
    sets, width = _sets(design, x.numpy(), ranges), len(target.center)
    objective = target.objective(x.device)._replace(loss=target.loss.boosted)
    if target.loss.link == "log":  # the rarer its events, the less a row tells
        spread = target.spread / target.scale.max() or (rows.target.std() if tested else _SPREAD)
        weight = weight / (2 + 2 * spread**2)
    count, squares = (each.clamp(min=1e-12) for each in sets.sums(x, weight, weight.square()))

    def misfit(amounts: Tensor) -> tuple[Tensor, Tensor]:
        margin = output[:, :width] + tree_linear(x, sets.forest, *sets.weights(amounts))
        return (objective(margin, rows) * weight).sum(), margin

    def likeliest(start: Tensor, variance: Tensor) -> Tensor:
        free = variance.where(count[:, 0] > 1e-9, 0).nonzero()[:, 0]
        # In these units the loss curves about equally for large and small sets.
        unit = (count[free] + 1 / variance[free, None]).rsqrt()

        def placed(values: Tensor) -> Tensor:
            return torch.zeros_like(start).index_copy(0, free, values.view(-1, width) * unit)

        def penalized(values: np.ndarray) -> tuple[float, np.ndarray]:
            found = placed(given := torch.tensor(values, requires_grad=True))
            total = misfit(found)[0] + (found[free].square() / variance[free, None]).sum() / 2
            return total.item(), torch.autograd.grad(total, given)[0].numpy()

        values = (start[free] / unit).flatten().numpy()
        options = {"maxfun": _EVALUATIONS, "ftol": 1e-6}
        found = minimize(penalized, values, jac=True, method="L-BFGS-B", options=options)
        return placed(torch.from_numpy(found.x))

    amounts, clear = output.new_zeros(len(count), width), torch.zeros_like(sets.tested)
    # The largest of n squared normal scores is seldom above 2 log n. A small table gets a margin.
    by_chance = 2 * math.log(width * int(sets.tested.sum()) + 100)
    for _ in range(_MOST_CLEAR * tested):
        (slope,) = torch.autograd.grad(*misfit(amounts.clone().requires_grad_()))
        total, own = sets.sums(x, slope, slope.square())
        # A few wild rows raise a set's own variance. A set without events needs that of all rows,
        # and all rows may lack them, so it gets that of two more.
        own = own - total.square() / (count.square() / squares + 2)
        variance = own.maximum(squares * slope.square().sum(0) / weight.square().sum()) + 2
        unlikely = total.square() / variance > by_chance
        if not (new := unlikely.any(1) & sets.tested & ~clear).any():
            break
        # Of two sets that hold the same new rows, the smaller changes less of what was known.
        gain = (total.square() / count).sum(1) * (1 - sets.size / 100)
        clear[gain.where(new, 0).argmax()] = True
        amounts = likeliest(amounts, _CLEAR * clear)
    amounts = likeliest(amounts, _CLEAR * clear + _SLIGHT * sets.slight)
    moved = torch.cat([misfit(amounts)[1], output[:, width:]], 1)
    return Shift(sets.forest, *sets.weights(F.pad(amounts, (0, output.shape[1] - width)))), moved


@torch.no_grad()
def member(design: Design, added: Shift, earlier: Any) -> DeepTLFNetwork:
    """A linear network, with the amounts of the `earlier` one if any, and each test once."""
    old = [Shift(earlier.bits.forest.get(), earlier.bits.weight, earlier.bias)] if earlier else []
    forests, weights, biases = zip(added, *old, strict=True)
    tests = torch.cat([torch.stack([each.feature, each.threshold], 1) for each in forests])
    used = (weight := torch.cat(weights)).any(1)
    distinct, places = tests[used].unique(dim=0, return_inverse=True)
    features = FeatureSettings(design.normalizer, Means(torch.zeros(design.normalizer.n_codes, 0)))
    bits = Bits.plain(_forest(distinct.numpy()))
    network = DeepTLFNetwork(
        DeepTLFSettings(ARCHITECTURE, len(added.bias), features, bits), Drawn(0)
    )
    network.bits.weight.zero_().index_add_(0, places, weight[used].float())
    network.bias.copy_(torch.stack(biases).sum(0))
    network.column_weight.zero_()
    return network


def _sets(design: Design, x: np.ndarray, ranges: bool) -> _Sets:
    """All rows; each column's gaps; each label; and a number's values on each side of a cut."""
    normalizer, n_labels = design.normalizer, design.reader.n_labels
    columns = dict(zip(normalizer.numbers.tolist(), normalizer.knots.numpy(), strict=True))
    columns |= {j: np.arange(n, dtype=np.float32) for j, n in enumerate(n_labels) if n}
    sets: list[tuple[int, int, float, float, bool]] = [(_ALL, _NONE, _WHOLE, 1, True)]
    tests: list[tuple[int, float]] = []
    for j, knots in columns.items():
        first, levels = len(tests), np.unique(knots)
        sets.append((_ALL, first, 0, 1, True))
        if n_labels[j] or len(levels) <= _FEW_VALUES:
            tests += [(j, cut) for cut in (-np.inf, *levels[1:], np.nextafter(levels[-1], np.inf))]
            sets += [(k, k + 1, 1 / len(levels), 1, True) for k in range(first, len(tests) - 1)]
            sets.append((len(tests) - 1, _NONE, 0, 1, True))
            continue
        # The new rows' own ends let an amount stop where they do. And networks cannot tell apart
        # values past the fit's, such as the new dates.
        known, fixed = np.sort(x[np.isfinite(x[:, j]), j].astype(np.float32)), levels[2::4]
        ends, later = [*known[:1], *np.nextafter(known[-1:], np.inf)], known[known > knots[-1]]
        cuts = np.unique([*fixed, *ends, *later[:: len(later) // _LATER_CUTS + 1]])
        tests += [(j, cut) for cut in (-np.inf, *cuts)]
        ranks = np.r_[0, KNOT_RANKS][knots.searchsorted(cuts)]
        for k, (cut, rank) in enumerate(zip(cuts, ranks, strict=True), first + 1):
            part, in_full = (cut in fixed) / len(fixed), ranges or cut in ends
            sets.append((first, k, rank, part, in_full))
            sets.append((k, _NONE, 1 - rank, part, in_full or cut > knots[-1]))
    low, high, size, slight, tested = (torch.tensor(np.array(a)) for a in zip(*sets, strict=True))
    low, high, slight = low % (len(tests) + 2), high % (len(tests) + 2), slight / (len(columns) + 1)
    return _Sets(_forest(np.array(tests)), low, high, size, slight, tested)


def _forest(tests: np.ndarray) -> Forest:
    """A row passes the test `(column, cut)` from the cut upwards, and a gap passes none."""
    columns, cuts = tests.reshape(-1, 2).T
    return Forest.from_arrays(columns.astype(int), cuts, np.ones(len(cuts), bool))
