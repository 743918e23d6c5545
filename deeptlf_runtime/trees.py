"""The stored part of a forest, as NumPy arrays, and the checks that it must pass."""

from enum import IntEnum
from typing import Annotated, NamedTuple

import numpy as np

MAX_NODES = 2**28
MAX_FEATURES = 2**28

# LightGBM's band around zero. csrc/core/forest.h has the same constant and the same kinds.
ZERO_BAND = float(np.float32(1e-35))


class Kind(IntEnum):
    """How a node reads its feature: the low bits of `Trees.rule`."""

    NUMERIC = 0
    ZERO_MISSING = 1  # numeric, and a value within ZERO_BAND of zero is missing
    FLOOR = 2  # categorical, on floor(x)
    TRUNC = 3  # categorical, on trunc(x)
    EXACT = 4  # categorical, on x itself


KIND_MASK = 7
NEVER_RIGHT = 8  # the test is `x <= inf`, which no threshold expresses with `<`
LISTED_RIGHT = 16  # the listed categories go right and the others left, not the reverse


class Trees(NamedTuple):
    """N nodes, T trees and K listed categories.

    An array that a forest has no use for is empty, so that its features show in its shapes.
    Float64 values travel as their bits in int64, since some devices have no float64.
    """

    feature: Annotated[np.ndarray, "i4"]  # [N]
    threshold: Annotated[np.ndarray, "f4"]  # [N]: left when x < threshold
    default_left: Annotated[np.ndarray, "?"]  # [N]
    columns: Annotated[np.ndarray, "u1"]  # [n_features, 0]
    roots: Annotated[np.ndarray, "i4"]  # [T]: a node, or ~leaf; leaves are breadth first too
    links: Annotated[np.ndarray, "i4"]  # [N, 2]: the children, likewise; [0, 2] without trees
    missing: Annotated[np.ndarray, "f4"]  # [1]: a value that counts as NaN
    rule: Annotated[np.ndarray, "u1"]  # [N]: a Kind and flags
    bound64: Annotated[np.ndarray, "i8"]  # [N]: float64 is not rounded, and goes left if x <= this
    category_node: Annotated[np.ndarray, "i4"]  # [K]
    category32: Annotated[np.ndarray, "f4"]  # [K]: NaN where float32 cannot hold the value
    category64: Annotated[np.ndarray, "i8"]  # [K]: present with bound64

    def rules(self) -> np.ndarray:
        return self.rule if len(self.rule) else np.zeros(len(self.feature), np.uint8)

    def tree_start(self) -> np.ndarray:
        """[T + 1]: each tree's first node, and then the end of the last tree's."""
        ends = np.concatenate([self.roots, [len(self.links)]])
        return np.minimum.accumulate(np.where(ends < 0, ends[-1], ends)[::-1])[::-1]

    def categories(self) -> np.ndarray:
        wide = len(self.category64)
        return self.category64.view(np.float64) if wide else self.category32.astype(np.float64)


DTYPES = {name: np.dtype(*hint.__metadata__) for name, hint in Trees.__annotations__.items()}


def to_float32(values: np.ndarray | float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(np.float32)


def exactly_float32(values: np.ndarray) -> np.ndarray:
    rounded = to_float32(values)
    return np.where(rounded == values, rounded, np.float32(np.nan))


def least_above(bound: np.ndarray) -> np.ndarray:
    """The least float32 above each bound, so that `x <= bound` is `x < least_above(bound)`."""
    rounded = to_float32(bound)
    with np.errstate(over="ignore", under="ignore"):
        return np.where(rounded > bound, rounded, np.nextafter(rounded, np.float32(np.inf)))


def last_below(threshold: np.ndarray) -> np.ndarray:
    """The greatest float64 that rounds to a float32 below each threshold."""
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        below = np.nextafter(threshold, np.float32(-np.inf)).astype(np.float64)
        middle = (np.maximum(below, -(2.0**128)) + threshold) / 2
        return np.where(to_float32(middle) < threshold, middle, np.nextafter(middle, -np.inf))


def _require(ok: np.ndarray | np.bool_ | bool, problem: str) -> None:
    if not np.all(ok):
        where = f" (entry {np.argmin(ok)})" if np.ndim(ok) else ""
        raise ValueError(f"invalid forest: {problem}{where}")


def _check_layout(trees: Trees) -> None:
    n, k = trees.feature.size, trees.category_node.size
    shapes: dict[str, list[tuple[int, ...]]] = {
        "columns": [(*trees.columns.shape[:1], 0)],
        "roots": [(trees.roots.size,)],
        "links": [(n if trees.roots.size else 0, 2)],
        "missing": [(0,), (1,)],
        "rule": [(0,), (n,)],
        "bound64": [(0,), (n,)],
        "category_node": [(k,)],
        "category32": [(k,)],
        "category64": [(k if trees.bound64.size else 0,)],
    }
    for name, array in trees._asdict().items():
        allowed = shapes.get(name, [(n,)])
        _require(array.dtype == DTYPES[name], f"{name} is {array.dtype}, not {DTYPES[name]}")
        _require(array.shape in allowed, f"{name} has shape {array.shape}, not {allowed[-1]}")
    _require(max(n, k) <= MAX_NODES, f"more than {MAX_NODES:,} nodes or listed categories")
    _require(len(trees.columns) <= MAX_FEATURES, f"more than {MAX_FEATURES:,} features")


def _check_structure(trees: Trees) -> None:
    n = len(trees.links)
    links = np.concatenate([trees.roots, trees.links.ravel()], dtype=np.int64)
    n_leaves = n + len(trees.roots)
    _require((links >= -n_leaves) & (links < n), "a child is out of range")
    _require(np.bincount(links + n_leaves) == 1, "a node does not have exactly one parent")
    later = (trees.links < 0) | (trees.links > np.arange(n)[:, None])
    _require(later.all(1), "a child precedes its parent, as in a cycle")
    start, trees_at = trees.tree_start(), np.arange(len(trees.roots))
    owner = np.concatenate([trees_at, np.repeat(trees_at, 2 * np.diff(start))])
    # A tree has one more leaf than it has nodes.
    place, spare = np.where(links < 0, ~links - owner, links), links < 0
    together = (start[owner] <= place) & (place < start[owner + 1] + spare)
    _require(together, "a tree's nodes or leaves are not stored together")


def validate(trees: Trees) -> None:
    """Raise ValueError, naming the fault, unless the arrays describe a forest."""
    _check_layout(trees)
    _check_structure(trees)
    width, rule = len(trees.columns), trees.rules()
    kind = rule & KIND_MASK
    numeric = kind < Kind.FLOOR
    _require(
        (trees.feature >= 0) & (trees.feature < width),
        f"a feature is out of range for {width} features",
    )
    _require((kind <= Kind.EXACT) & (rule < 2 * LISTED_RIGHT), "a node has an unknown rule")
    _require(~numeric | ~np.isnan(trees.threshold), "a numeric threshold is NaN")
    _require(numeric | np.isnan(trees.threshold), "a categorical node has a threshold")
    never_right = (rule & NEVER_RIGHT) != 0
    _require(~never_right | (trees.threshold == np.inf), "a rule contradicts its threshold")
    owner = trees.category_node
    _require((owner >= 0) & (owner < len(rule)), "a category's node is out of range")
    _require(~numeric[owner], "a numeric node lists a category")
    _require(~np.isnan(trees.categories()), "a category is NaN")
    if len(trees.bound64):
        bound = trees.bound64.view(np.float64)
        agree = (least_above(bound) == trees.threshold) & (never_right == (bound == np.inf))
        _require(agree | ~numeric, "a threshold differs between float32 and float64")
        _require(
            np.array_equal(exactly_float32(trees.categories()), trees.category32, equal_nan=True),
            "a category differs between float32 and float64",
        )


def number_tests(trees: Trees) -> np.ndarray:
    """For each node, the place of its test among the distinct ones, in order of first use."""
    n = len(trees.feature)
    order = np.lexsort((trees.categories(), trees.category_node))
    owners, starts = np.unique(trees.category_node[order], return_index=True)
    set_ids: dict[bytes, int] = {}
    listed = np.zeros(n, np.int64)
    for owner, values in zip(owners, np.split(trees.categories()[order], starts)[1:], strict=True):
        listed[owner] = set_ids.setdefault((values + 0.0).tobytes(), len(set_ids) + 1)

    bound = trees.bound64.view(np.float64) if len(trees.bound64) else trees.threshold
    bound = np.where(np.isnan(trees.threshold), 0.0, bound)
    keys = np.stack([trees.feature, bound, trees.default_left, trees.rules(), listed])
    order = np.lexsort(keys)
    first = np.ones(n, bool)
    first[1:] = (keys[:, order[1:]] != keys[:, order[:-1]]).any(0)
    first_use = np.empty(n, np.int64)
    first_use[order] = order[first][np.cumsum(first) - 1]
    return np.unique(first_use, return_inverse=True)[1]


def distinct(trees: Trees) -> Trees:
    """Each distinct test once, in order of first use, without tree structure."""
    keep = np.zeros(len(trees.feature), bool)
    keep[np.unique(number_tests(trees), return_index=True)[1]] = True
    return selected(trees, keep)


def selected(trees: Trees, keep: np.ndarray) -> Trees:
    """The tests of the nodes that the mask keeps, without tree structure."""

    def kept(array: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return array[mask] if len(array) else array

    keep_category = keep[trees.category_node]
    per_node = ("feature", "threshold", "default_left", "rule", "bound64")
    return trees._replace(
        **{name: kept(getattr(trees, name), keep) for name in per_node},
        roots=trees.roots[:0],
        links=trees.links[:0],
        category_node=(np.cumsum(keep) - 1)[trees.category_node[keep_category]].astype(np.int32),
        category32=kept(trees.category32, keep_category),
        category64=kept(trees.category64, keep_category),
    )
