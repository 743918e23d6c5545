"""The arrays that the kernels read, derived from the trees. csrc/core/forest.h is the reader.

Nodes that read one feature in one way form a *group*. The group's distinct thresholds, or listed
categories, are its sorted *cuts*, and they divide values into *bins*: bin 0 is missing, bin 1 is
below every cut (or unlisted), and bin 2 + i starts at (or equals) cut i.

Floats are compared as order-preserving integers, so that `torch.set_flush_denormal` cannot move a
threshold, and there is room above infinity for "never" and at both ends for NaN.
"""

from typing import NamedTuple

import numpy as np

from .trees import KIND_MASK, LISTED_RIGHT, NEVER_RIGHT, Kind, Trees

MAX_SET_BITS = 2**33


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


def make_plan(trees: Trees) -> Plan:
    n, rule = len(trees.feature), trees.rules()
    kind = rule & KIND_MASK
    never_right = (rule & NEVER_RIGHT) != 0
    numeric, categorical = np.flatnonzero(kind < Kind.FLOOR), np.flatnonzero(kind >= Kind.FLOOR)
    nan_right = np.flatnonzero(~trees.default_left)
    group_ids, group = np.unique(trees.feature.astype(np.int64) * 8 + kind, return_inverse=True)

    if len(trees.bound64):
        least_right = _keys(trees.bound64.view(np.float64)) + 1
    else:
        least_right = _keys(trees.threshold.astype(np.float64)) + never_right
    owner, listed_key, _ = _distinct_cuts(
        trees.category_node.astype(np.int64), _keys(trees.categories())
    )
    cut_node = np.concatenate([numeric, owner])
    cut_group, cuts, cut = _distinct_cuts(
        group[cut_node], np.concatenate([least_right[numeric], listed_key])
    )
    n_cuts = np.bincount(cut_group, minlength=len(group_ids))
    first_cut = np.cumsum(n_cuts) - n_cuts
    cut_bin = 2 + cut - first_cut[group[cut_node]]
    numeric_bin, listed_bin = cut_bin[: len(numeric)], cut_bin[len(numeric) :]

    slots, slot = np.unique(
        2 * group + (~trees.default_left & (kind < Kind.FLOOR)), return_inverse=True
    )
    set_words = (n_cuts[group[categorical]] + 2 + 31) // 32
    if 32 * set_words.sum() > MAX_SET_BITS:
        raise ValueError(
            f"the forest's categorical nodes times their features' categories come to "
            f"{32 * set_words.sum():,}; the limit is {MAX_SET_BITS:,}"
        )
    tests = np.zeros((3, -(-n // 32) * 32), np.int32)
    tests[1:, n:] = np.iinfo(np.int32).max
    tests[0, :n] = np.where(kind < Kind.FLOOR, slot, ~slot)
    tests[1, :n] = _keys(trees.threshold) - ~never_right
    tests[2, numeric] = numeric_bin - 1
    tests[1:, categorical] = np.cumsum(set_words) - set_words

    listed_left = (rule & LISTED_RIGHT) == 0
    sets = np.repeat(-listed_left[categorical].astype(np.int32), set_words)
    flips = (np.uint32(1) << (listed_bin % 32).astype(np.uint32)).view(np.int32)
    np.bitwise_xor.at(sets, tests[1, owner] + listed_bin // 32, flips)
    start = tests[1, categorical]
    sets[start] = (sets[start] & ~1) | ~trees.default_left[categorical]

    others_right = categorical[listed_left[categorical]]
    first_bin = (first_cut + 2 * np.arange(len(group_ids)))[group]
    entry_bin = np.concatenate(
        [first_bin[nan_right], first_bin[others_right] + 1, first_bin[cut_node] + cut_bin]
    )
    entries = np.concatenate(
        [nan_right, others_right, numeric, np.where(listed_left[owner], ~owner, owner)]
    )
    per_bin = np.bincount(entry_bin, minlength=len(cuts) + 2 * len(group_ids))

    tree_start = trees.tree_start().astype(np.int32)
    return Plan(
        groups=np.stack([group_ids // 8, group_ids % 8, first_cut, n_cuts], 1).astype(np.int32),
        cuts=cuts,
        slots=slots.astype(np.int32),
        tests=tests,
        sets=sets,
        entry_start=np.concatenate([[0], np.cumsum(per_bin)]).astype(np.int32),
        entries=entries[np.argsort(entry_bin, kind="stable")].astype(np.int32),
        tree_start=tree_start,
        extent=np.empty((np.diff(tree_start).max(initial=0), _depth(trees.links), 0), np.uint8),
    )
