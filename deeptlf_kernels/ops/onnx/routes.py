"""The node rule in operators that ONNX has. Groups, slots and bins are those of plan.py.

The exporter shows a forest's shapes and not its contents, so all that follows from the contents is
computed in the graph, and a runtime folds it into constants when it loads the model. ONNX has no
cast of bits, and the exporter takes integer quotients and Python floats through float32, so bits
are read by remainders, and each Python float here is exact in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from deeptlf_runtime.trees import ZERO_BAND, Kind

from ...forest import Forest

_MANTISSA = 2**52


def take(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` in one dimension, where ONNX Runtime's Gather is many times slower."""
    return table.gather(0, index.flatten()).reshape(index.shape)


def bits_of(words: Tensor) -> Tensor:
    """Bool `[..., 32]`: the bits of each int32, lowest first."""
    place = (2.0 ** torch.arange(32, dtype=torch.float64, device=words.device)).long()
    return (words.long()[..., None] + 2**32) % (2 * place) >= place


def search(
    passed: Callable[[Tensor, Tensor], Tensor],
    edges: Tensor,
    start: Tensor,
    last: Tensor,
    values: Tensor,
    most: int,
) -> Tensor:
    """By bisection: the last index in `(start, last]` whose edge a value has passed, or `start`.

    `last - start` is at most `most`.
    """
    shape, values = values.shape, values.flatten()
    at, end = (bound.int().expand(shape).flatten() for bound in (start, last))
    for power in reversed(range(int(most).bit_length())):
        probe = (at + 2**power).minimum(end)
        # ONNX Runtime's Where takes several times as long as this.
        at = at.maximum(probe * passed(edges.gather(0, probe), values).int())
    return at.view(shape).long()


def _float_of(keys: Tensor) -> Tensor:
    """The float64 of each key. The key above infinity's, which no value reaches, gives NaN."""
    size = keys.abs()
    fraction = size % _MANTISSA
    exponent = (size - fraction).double() / _MANTISSA
    whole = fraction.double() + exponent.clamp(max=1) * _MANTISSA
    value = whole * 2.0 ** (exponent.clamp(min=1) - 1075)
    value = value.masked_fill((exponent == 2047) & (fraction > 0), torch.nan)
    return (-value).where(keys < 0, value)


class Groups:
    """The values `[G, B]` that a forest's groups read. Rows are last, so a gather copies lines."""

    def __init__(self, x: Tensor, forest: Forest) -> None:
        self.forest = forest
        feature, self.kind, self.first_cut, self.n_cuts = forest.groups.long().unbind(1)
        self.count = feature.shape[0]
        self.first_bin = self.first_cut + 2 * torch.arange(self.count, device=x.device)
        self.has_categories = forest.sets.shape[0] > 0

        self.columns = x.T.index_select(0, feature)
        single = self.columns.float()
        self.value = (self.columns if forest.bound64.shape[0] else single).double()
        self.gap = single.isnan()
        if forest.missing.shape[0]:
            self.gap = self.gap | (single == forest.missing)
        if forest.rule.shape[0]:
            banded = self.kind[:, None] == int(Kind.ZERO_MISSING)
            self.gap = self.gap | banded & (self.value.abs() <= ZERO_BAND)

    def bins(self) -> Tensor:
        """`[G, B]`: each value's bin, counted within its group."""
        value, kind, first = self.value, self.kind[:, None], self.first_cut[:, None]
        if self.has_categories:
            up = (kind == int(Kind.TRUNC)) & (value < 0)
            rounds = (kind == int(Kind.FLOOR)) | (kind == int(Kind.TRUNC))
            value = value.ceil().where(up, value.floor()).where(rounds, value)
        # Cut i is at i + 1, so that a search that passes none of a group's cuts ends at `first`.
        cuts = _float_of(torch.nn.functional.pad(self.forest.cuts, (1, 0)))
        last, most = first + self.n_cuts[:, None], self.forest.cuts.shape[0]
        at = search(torch.le, cuts, first, last, value, most)
        if self.has_categories:
            at = at.where((take(cuts, at) == value) | (kind < int(Kind.FLOOR)), first)
        return (at - (first - 1)) * (~self.gap).long()


class Routes:
    """Which way rows go at nodes."""

    def __init__(self, groups: Groups) -> None:
        forest, self.groups = groups.forest, groups
        slot, _, self.limit = forest.tests[:, : forest.n_nodes].long().unbind()
        self.categorical = slot < 0
        self.slot = (-1 - slot).where(self.categorical, slot)
        slots = forest.slots.long()
        self.gap_goes_right = slots % 2
        self.group = ((slots - self.gap_goes_right).double() / 2).long()

    def slot_bins(self) -> Tensor:
        """`[slots, B]`: the bins, with a gap above all others where it goes right."""
        bins = self.groups.bins().index_select(0, self.group)
        return bins.where(bins > 0, self.gap_goes_right[:, None] * 2**30)

    def right(self, nodes: Tensor, bins: Tensor) -> Tensor:
        """Whether each of `bins`, which are from the slots of `nodes`, goes right there."""
        limit = take(self.limit, nodes)
        if not self.groups.has_categories:
            return bins > limit
        categorical = take(self.categorical, nodes)
        sets = bits_of(self.groups.forest.sets).flatten()
        listed = take(sets, (32 * limit + bins).masked_fill(~categorical, 0))
        return categorical & listed | ~categorical & (bins > limit)

    def all_rows(self, nodes: Tensor) -> Tensor:
        """Bool `[nodes, B]`."""
        return self.right(nodes[:, None], self.slot_bins().index_select(0, take(self.slot, nodes)))


def children(forest: Forest) -> tuple[Tensor, Tensor]:
    """The roots `[T]` and children `[places, 2]`, as places: the nodes, and then the leaves.

    A leaf is its own child, so that a walk may go on after it has arrived.
    """

    def place(link: Tensor) -> Tensor:
        return (forest.n_nodes - 1 - link.long()).where(link < 0, link.long())

    own = forest.n_nodes + torch.arange(forest.n_leaves, device=forest.links.device)
    return place(forest.roots), torch.cat([place(forest.links), own[:, None].expand(-1, 2)])


def reached(x: Tensor, forest: Forest, threshold: Tensor | None = None) -> Tensor:
    """`[T, B]`: the number in the forest of each row's leaf. `threshold` is `hard_forest`'s."""
    roots, child = children(forest)
    at = roots[:, None].expand(-1, x.shape[0])
    if not forest.n_nodes:
        return at
    routes = Routes(Groups(x, forest))
    bins = routes.slot_bins()
    if threshold is not None:
        single = Groups(x.float(), forest)
        values = single.columns.masked_fill(single.gap, torch.nan).index_select(0, routes.group)
        moved = ~(threshold.isnan() | routes.categorical)
    for _ in range(forest.extent.shape[1]):
        nodes = at.clamp(max=forest.n_nodes - 1)
        slot = take(routes.slot, nodes)
        right = routes.right(nodes, bins.gather(0, slot))
        if threshold is not None:
            value, own = values.gather(0, slot), take(moved, nodes)
            gap_right = value.isnan() & take(~forest.default_left, nodes)
            right = own & ((value >= take(threshold, nodes)) | gap_right) | ~own & right
        at = take(child.flatten(), 2 * at + right.long())
    return at - forest.n_nodes
