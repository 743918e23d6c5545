"""From the node arrays of any tree library to `Trees`."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from . import _native
from .trees import (
    LISTED_RIGHT,
    MAX_FEATURES,
    NEVER_RIGHT,
    Kind,
    Trees,
    exactly_float32,
    least_above,
    to_float32,
    validate,
)


@dataclass
class SourceTrees:
    """The M nodes, inner and leaf, of all trees, concatenated. NaN always takes `default_left`."""

    tree_start: np.ndarray  # [T + 1]; a tree's root is its first node
    left: np.ndarray  # [M], an index within the tree; -1 marks a leaf
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    default_left: np.ndarray
    n_features: int
    inclusive: bool = False  # left when x <= threshold, instead of x < threshold
    keeps_float64: bool = False  # float64 input is compared unrounded; needs `inclusive`
    missing: float = np.nan  # a value, matched in float32, that also counts as missing
    zero_missing: np.ndarray | None = None  # [M]: values within ZERO_BAND of zero are missing too
    categorical: np.ndarray | None = None  # [M]
    listed_right: np.ndarray | None = None  # [M]: listed values go right and all others left
    category_node: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # [K], into M
    category: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [K]
    category_rule: Literal["floor", "trunc", "exact"] = "floor"  # how x meets the listed values


def flatten(source: SourceTrees) -> tuple[Trees, np.ndarray]:
    """The trees, and the index into M of each of their leaves. Unreachable nodes are dropped."""
    nodes, leaves, roots, children = _native.breadth_first(
        source.tree_start, source.left, source.right
    )

    def per_node(values: np.ndarray | None, dtype: type) -> np.ndarray:
        return np.zeros(len(nodes), dtype) if values is None else values[nodes].astype(dtype)

    if not 0 <= source.n_features <= MAX_FEATURES:
        raise ValueError(f"the model has {source.n_features} features; the limit is {MAX_FEATURES}")
    feature = per_node(source.feature, np.int64)
    if (outside := (feature < 0) | (feature >= source.n_features)).any():
        raise ValueError(
            f"inconsistent model: feature {feature[outside][0]} is out of range "
            f"for {source.n_features} features"
        )

    categorical = per_node(source.categorical, bool)
    bound = np.where(categorical, np.nan, per_node(source.threshold, np.float64))
    rule = np.where(
        categorical,
        Kind[source.category_rule.upper()] + LISTED_RIGHT * per_node(source.listed_right, bool),
        Kind.ZERO_MISSING * per_node(source.zero_missing, bool)
        + NEVER_RIGHT * (source.inclusive & (bound == np.inf)),
    ).astype(np.uint8)

    # Only the categories that a row can match are kept.
    position = np.full(len(source.left), -1, np.int32)
    position[nodes[categorical]] = np.flatnonzero(categorical)
    owner, category = position[source.category_node], source.category.astype(np.float64)
    keep = (owner >= 0) & (source.keeps_float64 | (to_float32(category) == category))
    owner, category = owner[keep], category[keep]

    wide = slice(None if source.keeps_float64 else 0)
    missing = to_float32(np.array([source.missing]))
    trees = Trees(
        feature=feature.astype(np.int32),
        threshold=least_above(bound) if source.inclusive else to_float32(bound),
        default_left=per_node(source.default_left, bool),
        columns=np.empty((source.n_features, 0), np.uint8),
        roots=roots,
        links=children.reshape(-1, 2),
        missing=missing[~np.isnan(missing)],
        rule=rule if rule.any() else rule[:0],
        bound64=bound[wide].view(np.int64),
        category_node=owner,
        category32=exactly_float32(category),
        category64=category[wide].view(np.int64),
    )
    validate(trees)
    return trees, leaves
