"""The arrays that the kernels read, derived from the trees. csrc/core/forest.h is the reader.

Nodes that read one feature in one way form a *group*. The group's distinct thresholds, or listed
categories, are its sorted *cuts*, and they divide values into *bins*: bin 0 is missing, bin 1 is
below every cut (or unlisted), and bin 2 + i starts at (or equals) cut i.

Floats are compared as order-preserving integers, so that `torch.set_flush_denormal` cannot move a
threshold, and there is room above infinity for "never" and at both ends for NaN.
"""

from typing import Any, NamedTuple

import numpy as np

from .trees import KIND_MASK, LISTED_RIGHT, NEVER_RIGHT, Kind, Trees

MAX_SET_BITS = 2**33
_MISSING, _UNLISTED, _FIRST_CUT = range(3)  # a group's bins


class Plan(NamedTuple):
    groups: np.ndarray  # int32 [G, 4]: feature, kind, first cut, number of cuts
    cuts: np.ndarray  # int64: the keys of float64 values

    # For encode. A *slot* is a group's value with NaN replaced by the lowest or the highest key.
    slots: np.ndarray  # int32: 2 * group, plus 1 where NaN goes right
    # A numeric node goes right when its slot is above its limit: row 1 for float32 keys, row 2 for
    # bins. A categorical node has ~slot, and in both rows the start of its bit set over bins.
    tests: np.ndarray  # int32 [3, nodes padded to whole words]: slot and two limits
    sets: np.ndarray  # int32

    # For tree_linear, whose table has a row per bin. A bin's row is its parent's plus the weights
    # of its entries. Bins 0 and 1 have no parent; the parent of any other is the bin before it in
    # a numeric group, and bin 1 in a categorical one.
    entry_start: np.ndarray  # int32 [bins + 1]
    entries: np.ndarray  # int32: a node to add, or ~node to subtract

    # For soft_forest.
    tree_start: np.ndarray  # int32 [T + 1]
    extent: np.ndarray  # [the most nodes in a tree, the greatest depth, 0]


class _Nodes(NamedTuple):
    """The nodes, by how they route."""

    is_numeric: np.ndarray
    numeric: np.ndarray  # their numbers
    categorical: np.ndarray
    never_right: np.ndarray
    nan_right: np.ndarray
    listed_left: np.ndarray
    group: np.ndarray


class _Bins(NamedTuple):
    """Each group's cuts, and the bins within their groups that the nodes' own cuts start."""

    cuts: np.ndarray
    first_cut: np.ndarray  # [G]
    n_cuts: np.ndarray  # [G]
    of_threshold: np.ndarray  # for each numeric node
    of_listed: np.ndarray  # for each category that a node lists
    listed_by: np.ndarray  # that node


def make_plan(trees: Trees) -> Plan:
    nodes, group_feature, group_kind = _grouped(trees)
    bins = _binned(trees, nodes, len(group_feature))
    slots, slot = np.unique(
        2 * nodes.group + (nodes.nan_right & nodes.is_numeric), return_inverse=True
    )
    sets, set_start = _bit_sets(nodes, bins)
    entry_start, entries = _entries(nodes, bins)
    groups = np.stack([group_feature, group_kind, bins.first_cut, bins.n_cuts], axis=1)
    tree_start = trees.tree_start()
    most_nodes = np.diff(tree_start).max(initial=0)
    return Plan(
        groups=groups.astype(np.int32),
        cuts=bins.cuts,
        slots=slots.astype(np.int32),
        tests=_tests(trees.threshold, nodes, bins, slot, set_start),
        sets=sets,
        entry_start=entry_start.astype(np.int32),
        entries=entries.astype(np.int32),
        tree_start=tree_start.astype(np.int32),
        extent=np.empty((most_nodes, _depth(trees.links), 0), np.uint8),
    )


def set_bytes(trees: Trees) -> int:
    """About the size of `Plan.sets`, the only part that can outgrow the trees."""
    feature = trees.feature.astype(np.int64)
    listed = _distinct_cuts(feature[trees.category_node], _keys(trees.categories()))[0]
    read = feature[np.isnan(trees.threshold)]
    return int((np.searchsorted(listed, read, "right") - np.searchsorted(listed, read)).sum()) // 8


def _grouped(trees: Trees) -> tuple[_Nodes, np.ndarray, np.ndarray]:
    """The nodes, and each group's feature and kind."""
    rule, n_kinds = trees.rules(), KIND_MASK + 1
    kind = rule & KIND_MASK
    is_numeric = kind < Kind.FLOOR
    ways, group = np.unique(trees.feature.astype(np.int64) * n_kinds + kind, return_inverse=True)
    nodes = _Nodes(
        is_numeric=is_numeric,
        numeric=np.flatnonzero(is_numeric),
        categorical=np.flatnonzero(~is_numeric),
        never_right=(rule & NEVER_RIGHT) != 0,
        nan_right=~trees.default_left,
        listed_left=(rule & LISTED_RIGHT) == 0,
        group=group,
    )
    return nodes, ways // n_kinds, ways % n_kinds


def _binned(trees: Trees, nodes: _Nodes, n_groups: int) -> _Bins:
    if len(trees.bound64):
        least_right = _keys(trees.bound64.view(np.float64)) + 1
    else:
        least_right = _keys(trees.threshold.astype(np.float64)) + nodes.never_right
    # A node may list a category twice, or as both 0.0 and -0.0.
    listed_by, listed_key, _ = _distinct_cuts(
        trees.category_node.astype(np.int64), _keys(trees.categories())
    )
    group = nodes.group[np.concatenate([nodes.numeric, listed_by])]
    key = np.concatenate([least_right[nodes.numeric], listed_key])
    cut_group, cuts, cut = _distinct_cuts(group, key)
    n_cuts = np.bincount(cut_group, minlength=n_groups)
    first_cut = _starts(n_cuts)[:-1]
    of_threshold, of_listed = np.split(_FIRST_CUT + cut - first_cut[group], [len(nodes.numeric)])
    return _Bins(cuts, first_cut, n_cuts, of_threshold, of_listed, listed_by)


def _bit_sets(nodes: _Nodes, bins: _Bins) -> tuple[np.ndarray, np.ndarray]:
    """The categorical nodes' sets of the bins that go right, and the word where each starts."""
    categorical = nodes.categorical
    n_words = _words(_FIRST_CUT + bins.n_cuts[nodes.group[categorical]])
    if 32 * n_words.sum() > MAX_SET_BITS:
        raise ValueError(
            f"the forest's categorical nodes times their features' categories come to "
            f"{32 * n_words.sum():,}; the limit is {MAX_SET_BITS:,}"
        )
    start = _starts(n_words)[:-1]

    # Every bin goes the way of the unlisted ones, then the listed ones are flipped.
    all_ones_or_zeros = -nodes.listed_left[categorical].astype(np.int32)
    sets = np.repeat(all_ones_or_zeros, n_words)
    word, bit = np.divmod(bins.of_listed, 32)
    word += start[np.searchsorted(categorical, bins.listed_by)]
    np.bitwise_xor.at(sets.view(np.uint32), word, (1 << bit).astype(np.uint32))
    sets[start] = (sets[start] & ~1) | nodes.nan_right[categorical]  # the bin of missing values
    return sets, start


def _tests(
    threshold: np.ndarray, nodes: _Nodes, bins: _Bins, slot: np.ndarray, set_start: np.ndarray
) -> np.ndarray:
    n = len(threshold)
    tests = np.zeros((3, 32 * _words(n)), np.int32)
    tests[1:, n:] = np.iinfo(np.int32).max  # the padding never goes right
    slots, key_limit, bin_limit = tests[:, :n]
    slots[:] = np.where(nodes.is_numeric, slot, ~slot)
    key_limit[:] = _keys(threshold) - np.where(nodes.never_right, 0, 1)
    bin_limit[nodes.numeric] = bins.of_threshold - 1
    key_limit[nodes.categorical] = bin_limit[nodes.categorical] = set_start
    return tests


def _entries(nodes: _Nodes, bins: _Bins) -> tuple[np.ndarray, np.ndarray]:
    """For each bin, the nodes whose bit differs from that of its parent."""
    bins_of_group = _starts(_FIRST_CUT + bins.n_cuts)
    first_bin = bins_of_group[nodes.group]
    nan_right = np.flatnonzero(nodes.nan_right)
    unlisted_right = nodes.categorical[nodes.listed_left[nodes.categorical]]
    lister = bins.listed_by
    changes = [  # the bins, and their entries
        (first_bin[nan_right] + _MISSING, nan_right),
        (first_bin[unlisted_right] + _UNLISTED, unlisted_right),
        (first_bin[nodes.numeric] + bins.of_threshold, nodes.numeric),
        (first_bin[lister] + bins.of_listed, np.where(nodes.listed_left[lister], ~lister, lister)),
    ]
    entry_bin, entries = map(np.concatenate, zip(*changes, strict=True))
    per_bin = np.bincount(entry_bin, minlength=bins_of_group[-1])
    return _starts(per_bin), entries[np.argsort(entry_bin, kind="stable")]


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])


def _words(n_bits: Any) -> Any:
    return (n_bits + 31) // 32


def _keys(values: np.ndarray) -> np.ndarray:
    integer = np.dtype(f"i{values.itemsize}")
    bits = values.view(integer)
    return np.where(bits < 0, -(bits & np.iinfo(integer).max), bits)


def _distinct_cuts(group: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct (group, key) pairs in order, and the index among them of each input pair."""
    keys, rank = np.unique(key, return_inverse=True)
    stride = max(len(keys), 1)
    pairs, index = np.unique(group * stride + rank, return_inverse=True)
    return pairs // stride, keys[pairs % stride], index


def _depth(links: np.ndarray) -> int:
    """The most nodes on a path. Each pass doubles the stride, so that a long chain is quick too."""
    n = len(links)
    above = np.full(n + 1, n)
    above[links[links >= 0]] = np.nonzero(links >= 0)[0]
    depth = np.append(np.ones(n, np.int64), 0)
    while above.min() < n:
        depth, above = depth + depth[above], above[above]
    return int(depth.max())
