"""Random forests with every kind of node, and rows that probe them. No tree library is needed."""

import math

import numpy as np
import torch

from deeptlf_kernels.forest import from_trees
from deeptlf_runtime.flatten import SourceTrees, flatten

# Each is one library's way of reading a row.
KINDS = {
    "numeric": {},
    "missing": {"missing": -1.0},
    "inclusive": {"inclusive": True},
    "categorical": {"category_rule": "floor"},
    "float64": {"inclusive": True, "keeps_float64": True, "category_rule": "exact"},
    "zero_missing": {"inclusive": True, "keeps_float64": True, "category_rule": "trunc"},
}
EDGES = [0.0, -0.0, 1e-45, -1e-45, 1e-36, -1e-36, 1e-35, -1.0, 3e38, -3e38, math.inf, -math.inf]


def random_source(
    kind="numeric",
    n_trees=12,
    depth=4,
    n_features=7,
    seed=0,
    split=0.85,
    edges=True,
    n_categories=70,
):
    """Trees whose nodes split with probability `split`. Every third feature may be categorical."""
    rng = np.random.default_rng(seed)
    starts, left = [0], []
    for _ in range(n_trees):
        levels = [0]
        for level in levels:
            inner = level < depth and rng.random() < split
            left.append(len(levels) if inner else -1)
            levels += [level + 1] * 2 * inner
        starts.append(len(left))
    left, size, options = np.array(left), len(left), dict(KINDS[kind])
    feature = rng.integers(n_features, size=size)
    threshold = rng.normal(size=size)
    threshold = np.where(rng.random(size) < 0.3, threshold.round(1), threshold)
    if edges:
        threshold = np.where(rng.random(size) < 0.1, rng.choice(EDGES, size), threshold)
    if "inclusive" not in options:
        threshold = threshold.astype(np.float32)
    if kind == "zero_missing":
        options["zero_missing"] = rng.random(size) < 0.5
    if "category_rule" in options:
        categorical = (feature % 3 == 1) & (left >= 0)
        owner = np.repeat(np.flatnonzero(categorical), rng.integers(40, size=categorical.sum()))
        options |= {
            "categorical": categorical,
            "listed_right": rng.random(size) < 0.5,
            "category_node": owner,
            "category": rng.integers(n_categories, size=len(owner))
            / (10 if kind == "float64" else 1),
        }
    right = np.where(left < 0, -1, left + 1)
    default_left = rng.random(size) < 0.5
    return SourceTrees(
        np.array(starts), left, right, feature, threshold, default_left, n_features, **options
    )


def random_forest(*args, **kwargs):
    return from_trees(flatten(random_source(*args, **kwargs))[0])


def symmetric_forest(depths, n_features=5):
    """Full trees, each level of which has one test, as CatBoost grows them."""
    rng, sizes = np.random.default_rng(0), [2 ** (depth + 1) - 1 for depth in depths]
    node = np.concatenate([np.arange(size) for size in sizes])
    left = np.where(node < np.repeat(sizes, sizes) // 2, 2 * node + 1, -1)
    level = np.cumsum(node & (node + 1) == 0)
    tests = (rng.integers(n_features, size=len(node)), *rng.normal(size=(2, len(node))))
    feature, threshold, side = (values[level] for values in tests)
    starts, right = np.cumsum([0, *sizes]), np.where(left < 0, -1, left + 1)
    source = SourceTrees(starts, left, right, feature, threshold, side > 0, n_features)
    return from_trees(flatten(source)[0])


def chain(depth, n_features=3):
    """One tree whose every right child splits again."""
    node = np.arange(2 * depth + 1)
    left = np.where((node % 2 == 0) & (node < 2 * depth), node + 1, -1)
    right, threshold = np.where(left < 0, -1, left + 1), np.linspace(-9, 2, len(node))
    starts = np.array([0, len(node)])
    source = SourceTrees(
        starts, left, right, node % n_features, threshold, node % 3 == 0, n_features
    )
    return from_trees(flatten(source)[0])


def probing_rows(forest, n_rows, dtype=torch.float32, seed=0):
    """Ordinary values, gaps, extremes, and each threshold and category with its neighbours."""
    rng = np.random.default_rng(seed)
    forest = forest.to("cpu")
    wide = forest.bound64.numel() > 0
    limit = (forest.bound64.view(torch.float64) if wide else forest.threshold).double().numpy()
    listed = (forest.category64.view(torch.float64) if wide else forest.category32).double().numpy()
    x = rng.normal(size=(n_rows, forest.n_features))
    for j, column in enumerate(x.T):
        mine = forest.feature.numpy() == j
        codes = listed[mine[forest.category_node.numpy()]]
        points = np.concatenate([limit[mine], codes, codes + 0.5, EDGES, [np.nan, -0.5, 1e300]])
        with np.errstate(over="ignore"):
            single = points.astype(np.float32)
            near = [np.nextafter(p, p.dtype.type(s)) for p in (points, single) for s in EDGES[-2:]]
        pool = np.concatenate([points, single, *near])
        column[:] = np.where(rng.random(n_rows) < 0.7, rng.choice(pool, n_rows), column)
    return torch.from_numpy(x).to(dtype)


def source_goes_right(source, node, row):
    """The rule that `SourceTrees` describes, for one node and one row of Python floats."""
    with np.errstate(over="ignore"):
        single = float(np.float32(row[source.feature[node]]))
    value = row[source.feature[node]] if source.keeps_float64 else single
    if math.isnan(value) or single == source.missing:
        return not source.default_left[node]
    if source.categorical is not None and source.categorical[node]:
        code = {"floor": np.floor, "trunc": np.trunc, "exact": float}[source.category_rule](value)
        return (code in source.category[source.category_node == node]) == source.listed_right[node]
    zero_missing = source.zero_missing is not None and source.zero_missing[node]
    if zero_missing and abs(value) <= float(np.float32(1e-35)):
        return not source.default_left[node]
    threshold = float(source.threshold[node])
    return value > threshold if source.inclusive else value >= threshold


def inner_nodes(source):
    """The source's inner nodes in the forest's order: `random_source` is breadth first already."""
    return np.flatnonzero(source.left >= 0)
