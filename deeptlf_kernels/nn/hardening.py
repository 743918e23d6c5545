"""A forest whose numeric tests have moved, and its rules in words.

`moved` is the `threshold` of `hard_forest`: float32 `[n_nodes]`, and NaN where a node keeps its own
test. The others send a row right when `x.float() >= moved`.
"""

import numpy as np

from deeptlf_runtime.trees import NEVER_RIGHT, Trees, to_float32

from ..forest import Forest, from_trees, trees_of
from .booster_module import Source
from .rule_names import rule_texts, show_labels, show_number


def _last_left(threshold: np.ndarray) -> np.ndarray:
    """The greatest float64 that rounds to a float32 below each threshold."""
    with np.errstate(over="ignore", under="ignore"):
        below = np.nextafter(threshold, np.float32(-np.inf)).astype(np.float64)
    middle = (np.maximum(below, -(2.0**128)) + threshold) / 2
    return np.where(to_float32(middle) < threshold, middle, np.nextafter(middle, -np.inf))


def _moved_trees(trees: Trees, moved: np.ndarray) -> Trees:
    kept = np.isnan(moved)
    trees = trees._replace(threshold=np.where(kept, trees.threshold, moved))
    if len(trees.rule):
        trees = trees._replace(rule=np.where(kept, trees.rule, trees.rule & (255 - NEVER_RIGHT)))
    if len(trees.bound64):
        bound = np.where(kept, trees.bound64, _last_left(moved).view(np.int64))
        trees = trees._replace(bound64=bound)
    return trees


def moved_forest(forest: Forest, moved: np.ndarray) -> Forest:
    return from_trees(_moved_trees(trees_of(forest), moved)).to(forest.feature.device)


def rule_table(forest: Forest, moved: np.ndarray, source: Source | None) -> dict[str, np.ndarray]:
    """Each node's tree and feature, and its test before and after the move."""
    names = [f"x{j}" for j in range(source.rules.n_features if source else forest.n_features)]
    if source is not None:
        given = zip(source.rules.names or names, names, strict=True)
        names = source.rules.tensor_names([name or plain for name, plain in given])
    show = show_labels(source.rules) if source else lambda _, value: show_number(value)
    trees = trees_of(forest)
    before = np.array(rule_texts(trees, bool(source and source.inclusive), names, show), object)
    in_float32 = _moved_trees(trees._replace(bound64=trees.bound64[:0]), moved)
    after = np.array(rule_texts(in_float32, False, names, show), object)
    return {
        "tree": np.repeat(np.arange(forest.n_trees), np.diff(trees.tree_start())),
        "feature": np.array(names, object)[trees.feature],
        "booster": before,
        "trained": np.where(np.isnan(moved), before, after),
    }
