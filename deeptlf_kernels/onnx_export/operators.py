"""The library's operators in standard ONNX. Each takes its rows as a value, and all else as arrays.

Rows are the last dimension of most intermediates, so that a selection copies whole lines. Groups
and bins are those of forest/plan.py.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ..forest import Forest
from ..forest.trees import ZERO_BAND, Kind
from ..ops.tree_linear import build_table
from .builder import Builder, Value


def searchsorted(op: Builder, values: Value, edges: np.ndarray) -> Value:
    """How many of `edges[G, K]` lie below each of `values[G, B]`."""
    n_lines, length = edges.shape
    start = np.arange(n_lines, dtype=np.int32)[:, None] * np.int32(length + 1)
    padded = np.pad(edges, ((0, 0), (1, 0))).ravel()
    found = _search(op, op.Less, padded, start, start + np.int32(length), values)
    return op.cast(op.Sub(found, start), np.int64)


def tree_linear(
    op: Builder, x: Value, forest: Forest, weight: np.ndarray, bias: np.ndarray | None = None
) -> Value:
    bins = _Groups(op, x, forest).table_rows()
    chunks = build_table(forest, torch.tensor(weight, dtype=torch.float64)).numpy()
    table = np.concatenate(chunks, axis=1)[:, : weight.shape[1]].astype(weight.dtype)
    total = op.ReduceSum(op.Gather(table, op.Transpose(bins)), [1], keepdims=0)
    return total if bias is None else op.Add(total, bias)


def neurotree(
    op: Builder, x: Value, weight: np.ndarray, bias: np.ndarray, leaves: np.ndarray
) -> Value:
    n_trees, n_leaves, _ = leaves.shape
    n_inner = n_leaves - 1
    tree, node = np.divmod(np.arange(n_trees * n_inner), n_inner)
    # A gate sends its weight to the first child, which is therefore the right one here.
    child = 2 * node[:, None] + [2, 1]
    first = tree[:, None] * n_inner
    links = np.where(child < n_inner, first + child, ~(tree[:, None] * n_leaves + child - n_inner))

    def gates(nodes: np.ndarray) -> Value:
        if weight.shape[1] == n_inner:
            own = tree[nodes], node[nodes]
            return _sigmoid(op, op.Gemm(weight[own], x, bias[own][:, None], transB=1), bias.dtype)
        level = int(node[nodes[0]] + 1).bit_length() - 1
        logits = op.Gemm(weight[:, level], x, bias[:, level, None], transB=1)
        return op.Gather(_sigmoid(op, logits, bias.dtype), tree[nodes])

    values = leaves.reshape(n_trees * n_leaves, -1) / n_trees
    return _soft_trees(op, np.arange(n_trees) * n_inner, links, values, gates)


def soft_forest(
    op: Builder,
    x: Value,
    forest: Forest,
    threshold: np.ndarray,
    sharpness: np.ndarray,
    leaves: np.ndarray,
) -> Value:
    """A hard route is an infinite value, which saturates the gate. So no sharpness may be 0."""
    dtype, groups = leaves.dtype, _Groups(op, x, forest)
    limit, infinity = np.finfo(dtype).max / 4, dtype.type(np.inf)
    value = op.Clip(op.cast(groups.columns, dtype), -limit, limit)
    lines = [op.Where(groups.gap, side, value) for side in (-infinity, infinity)]
    threshold, sharpness = threshold.clip(-limit / 2, limit / 2), sharpness.copy()
    upward = forest.default_left.numpy() == (sharpness < 0)
    line = groups.of_node + groups.count * upward
    if len(listing := np.flatnonzero(groups.categorical[groups.of_node])):
        right = op.cast(groups.goes_right(listing), dtype)
        lines.append(op.Mul(op.Sub(right, dtype.type(0.5)), infinity))
        line[listing] = 2 * groups.count + np.arange(len(listing))
        threshold[listing], sharpness[listing] = 0, 1
    columns = op.Concat(*lines, axis=0)

    def gates(nodes: np.ndarray) -> Value:
        distance = op.Sub(op.Gather(columns, line[nodes].astype(np.int32)), threshold[nodes, None])
        return _sigmoid(op, op.Mul(distance, sharpness[nodes, None]), dtype)

    return _soft_trees(op, forest.roots.numpy(), forest.links.numpy(), leaves, gates)


class _Groups:
    """The values `[G, B]` that the forest's groups read, and the bins that they fall in."""

    def __init__(self, op: Builder, x: Value, forest: Forest) -> None:
        self.op, self.forest = op, forest
        feature, self.kind, first_cut, self.n_cuts = forest.groups.numpy().T
        self.count = len(feature)
        self.categorical = self.kind >= Kind.FLOOR
        self.first_bin = (first_cut + 2 * np.arange(self.count)).astype(np.int32)[:, None]
        slot = forest.tests[0, : forest.n_nodes].numpy()
        self.of_node = forest.slots.numpy()[np.where(slot < 0, ~slot, slot)] // 2

        self.columns = op.Gather(op.Transpose(x), feature)
        single = op.cast(self.columns, np.float32)
        self.value = op.cast(self.columns if len(forest.bound64) else single, np.float64)
        self.gap = op.IsNaN(single)
        if len(forest.missing):
            self.gap = op.Or(self.gap, op.Equal(single, forest.missing.numpy()))
        if (banded := self.kind == Kind.ZERO_MISSING).any():
            band = np.where(banded, ZERO_BAND, -1)[:, None]
            self.gap = op.Or(self.gap, op.LessOrEqual(op.Abs(self.value), band))

    def table_rows(self) -> Value:
        op, value, base = self.op, self.value, self.first_bin + np.int32(1)
        if (floors := self.kind == Kind.FLOOR).any():
            value = op.Where(floors[:, None], op.Floor(value), value)
        if (truncates := self.kind == Kind.TRUNC).any():
            whole = op.Where(op.Less(value, np.float64(0)), op.Ceil(value), op.Floor(value))
            value = op.Where(truncates[:, None], whole, value)
        # The key above infinity's, which no value reaches, reads as NaN.
        keys = self.forest.cuts.numpy()
        cuts = np.copysign(abs(keys).view(np.float64), keys)
        edges = np.insert(cuts, np.repeat(np.cumsum(self.n_cuts) - self.n_cuts, 2), np.nan)
        row = _search(op, op.LessOrEqual, edges, base, base + self.n_cuts[:, None], value)
        if self.categorical.any():
            listed = op.Equal(op.Reshape(op.take(edges, op.flat(row)), [self.count, -1]), value)
            row = op.Where(op.Or(listed, ~self.categorical[:, None]), row, base)
        return op.Where(self.gap, self.first_bin, row)

    def goes_right(self, nodes: np.ndarray) -> Value:
        """The bits `[nodes, B]` of categorical nodes."""
        op, group = self.op, self.of_node[nodes]
        words = self.forest.sets.numpy().astype("<i4")
        sets = np.unpackbits(words.view(np.uint8), bitorder="little")
        start = 32 * self.forest.tests[2].numpy()[nodes, None] - self.first_bin[group]
        at = op.Add(op.Gather(self.table_rows(), group), start)
        return op.Reshape(op.take(sets, op.flat(at)), [len(nodes), -1])


def _search(
    op: Builder,
    passed: Callable[..., Value],
    edges: np.ndarray,
    start: np.ndarray,
    last: np.ndarray,
    values: Value,
) -> Value:
    """By bisection: the last index in `(start, last]` whose edge a value has passed, or `start`."""
    shape, values = op.Shape(values), op.flat(values)
    at, end = (op.flat(op.Expand(bound, shape)) for bound in (start, last))
    for power in reversed(range(int((last - start).max(initial=0)).bit_length())):
        probe = op.Min(op.Add(at, np.int32(1 << power)), end)
        at = op.Max(at, op.Mul(probe, op.cast(passed(op.take(edges, probe), values), np.int32)))
    return op.Reshape(at, shape, allowzero=1)


def _levels(roots: np.ndarray, links: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each depth's nodes, and which of the left and then right children above are those nodes."""
    levels, link = [], roots
    while (inner := link >= 0).any():
        levels.append((link[inner], inner))
        link = links[link[inner]].T.ravel()
    return levels


def _soft_trees(
    op: Builder,
    roots: np.ndarray,
    links: np.ndarray,
    leaves: np.ndarray,
    gates: Callable[[np.ndarray], Value],
) -> Value:
    """`gates(nodes)` is the share `[nodes, B]` that each sends right.

    A tree is worth its leftmost leaf, plus, at each node, the share of the row that turns right
    there times the difference between the leftmost leaves of its children.
    """
    levels = _levels(roots, links)
    leftmost = np.concatenate([np.zeros(len(links), int), np.arange(len(leaves))[::-1]])
    for nodes, _ in reversed(levels):
        leftmost[nodes] = leftmost[links[nodes, 0]]
    total: np.ndarray | Value = leaves[leftmost[roots]].sum(0)[:, None]
    reach = right = None
    for nodes, inner in levels:
        if right is not None:
            left = op.Sub(leaves.dtype.type(1) if reach is None else reach, right)
            reach = op.Concat(left, right, axis=0)
            if not inner.all():
                reach = op.Gather(reach, np.flatnonzero(inner).astype(np.int32))
        right = gates(nodes) if reach is None else op.Mul(reach, gates(nodes))
        step = leaves[leftmost[links[nodes, 1]]] - leaves[leftmost[nodes]]
        total = op.Gemm(step.T, right, total)
    return op.Transpose(total)


def _sigmoid(op: Builder, logits: Value, dtype: np.dtype) -> Value:
    if dtype == np.float32:
        return op.Sigmoid(logits)
    # In float64 this takes ONNX Runtime half the time.
    half = np.float64(0.5)
    return op.Add(op.Mul(op.Tanh(op.Mul(logits, half)), half), half)
