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


def make_plan(trees: Trees) -> Plan:
    n, rule, n_kinds = len(trees.feature), trees.rules(), KIND_MASK + 1
    kind, never_right = rule & KIND_MASK, (rule & NEVER_RIGHT) != 0
    nan_right, listed_left = ~trees.default_left, (rule & LISTED_RIGHT) == 0
    is_numeric = kind < Kind.FLOOR
    numeric, categorical = np.flatnonzero(is_numeric), np.flatnonzero(~is_numeric)
    ways, group = np.unique(trees.feature.astype(np.int64) * n_kinds + kind, return_inverse=True)

    # The cuts, and the bin that each numeric node's threshold and each listed category starts.
    if len(trees.bound64):
        least_right = _keys(trees.bound64.view(np.float64)) + 1
    else:
        least_right = _keys(trees.threshold.astype(np.float64)) + never_right
    # A node may list a category twice, or as both 0.0 and -0.0.
    lister, listed, _ = _distinct(trees.category_node.astype(np.int64), _keys(trees.categories()))
    owner = group[np.concatenate([numeric, lister])]
    cut_group, cuts, cut = _distinct(owner, np.concatenate([least_right[numeric], listed]))
    n_cuts = np.bincount(cut_group, minlength=len(ways))
    first_cut = starts(n_cuts)[:-1]
    threshold_bin, listed_bin = np.split(_FIRST_CUT + cut - first_cut[owner], [len(numeric)])

    # The sets of the bins that go right. All go the unlisted way, then the listed ones are flipped.
    n_words = (_FIRST_CUT + n_cuts[group[categorical]] + 31) // 32
    if 32 * n_words.sum() > MAX_SET_BITS:
        raise ValueError(
            f"the forest's categorical nodes times their features' categories come to "
            f"{32 * n_words.sum():,}; the limit is {MAX_SET_BITS:,}"
        )
    first_word = starts(n_words)[:-1]
    sets = np.repeat(-listed_left[categorical].astype(np.int32), n_words)
    word = first_word[np.searchsorted(categorical, lister)] + listed_bin // 32
    np.bitwise_xor.at(sets.view(np.uint32), word, (1 << listed_bin % 32).astype(np.uint32))
    sets[first_word] = (sets[first_word] & ~1) | nan_right[categorical]  # the bin of missing values

    slots, slot = np.unique(2 * group + (nan_right & is_numeric), return_inverse=True)
    tests = np.zeros((3, (n + 31) // 32 * 32), np.int32)
    tests[1:, n:] = np.iinfo(np.int32).max  # the padding never goes right
    tests[0, :n] = np.where(is_numeric, slot, ~slot)
    tests[1, :n] = _keys(trees.threshold) - np.where(never_right, 0, 1)
    tests[2, numeric] = threshold_bin - 1
    tests[1:, categorical] = first_word

    # For each bin, the nodes whose bit differs from that of its parent.
    bin_start = starts(_FIRST_CUT + n_cuts)
    first_bin, unlisted_right = bin_start[group], categorical[listed_left[categorical]]
    changes = [  # the bins, and their entries
        (first_bin[nan_right] + _MISSING, np.flatnonzero(nan_right)),
        (first_bin[unlisted_right] + _UNLISTED, unlisted_right),
        (first_bin[numeric] + threshold_bin, numeric),
        (first_bin[lister] + listed_bin, np.where(listed_left[lister], ~lister, lister)),
    ]
    entry_bin, entries = map(np.concatenate, zip(*changes, strict=True))

    tree_start = trees.tree_start()
    return Plan(
        groups=np.stack([*np.divmod(ways, n_kinds), first_cut, n_cuts], axis=1).astype(np.int32),
        cuts=cuts,
        slots=slots.astype(np.int32),
        tests=tests,
        sets=sets,
        entry_start=starts(np.bincount(entry_bin, minlength=bin_start[-1])).astype(np.int32),
        entries=entries[np.argsort(entry_bin, kind="stable")].astype(np.int32),
        tree_start=tree_start.astype(np.int32),
        extent=np.empty((np.diff(tree_start).max(initial=0), _depth(trees.links), 0), np.uint8),
    )


def set_bytes(trees: Trees) -> int:
    """About the size of `Plan.sets`, the only part that can outgrow the trees."""
    feature = trees.feature.astype(np.int64)
    listed = _distinct(feature[trees.category_node], _keys(trees.categories()))[0]
    read = feature[np.isnan(trees.threshold)]
    return int((np.searchsorted(listed, read, "right") - np.searchsorted(listed, read)).sum()) // 8


def starts(sizes: np.ndarray | list[int]) -> np.ndarray:
    """Where each of some runs starts, and then where the last one ends."""
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def _keys(values: np.ndarray) -> np.ndarray:
    integer = np.dtype(f"i{values.itemsize}")
    bits = values.view(integer)
    return np.where(bits < 0, -(bits & np.iinfo(integer).max), bits)


def _distinct(group: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
