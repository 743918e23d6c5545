"""A forest whose numeric tests have moved, and its rules in words.

`moved` is the `threshold` of `hard_forest`: float32 `[n_nodes]`, and NaN where a node keeps its own
test. The others send a row right when `x.float() >= moved`.
"""

import numpy as np

from deeptlf_runtime.trees import NEVER_RIGHT, Trees, last_below

from ..forest import Forest, trees_of
from .booster_module import Source
from .rule_names import rule_texts, show_labels, show_number


def moved_trees(trees: Trees, moved: np.ndarray) -> Trees:
    kept = np.isnan(moved)
    trees = trees._replace(threshold=np.where(kept, trees.threshold, moved))
    if len(trees.rule):
        trees = trees._replace(rule=np.where(kept, trees.rule, trees.rule & (255 - NEVER_RIGHT)))
    if len(trees.bound64):
        bound = np.where(kept, trees.bound64, last_below(moved).view(np.int64))
        trees = trees._replace(bound64=bound)
    return trees


def rule_table(forest: Forest, moved: np.ndarray, source: Source | None) -> dict[str, np.ndarray]:
    """Each node's tree and feature, and its test before and after the move."""
    names = [f"x{j}" for j in range(forest.n_features)]
    names = source.rules.tensor_names(source.rules.shown_names()) if source else names
    show = show_labels(source.rules) if source else lambda _, value: show_number(value)
    trees = trees_of(forest)
    before = np.array(rule_texts(trees, bool(source and source.inclusive), names, show), object)
    in_float32 = moved_trees(trees._replace(bound64=trees.bound64[:0]), moved)
    after = np.array(rule_texts(in_float32, False, names, show), object)
    return {
        "tree": np.repeat(np.arange(forest.n_trees), np.diff(trees.tree_start())),
        "feature": np.array(names, object)[trees.feature],
        "booster": before,
        "trained": np.where(np.isnan(moved), before, after),
    }
