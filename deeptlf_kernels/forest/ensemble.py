"""A fitted ensemble as plain data: its forest, and what a forest leaves out."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import numpy as np

from .forest import Forest
from .links import Link

Library = Literal["xgboost", "lightgbm", "lightgbm-sklearn", "catboost", "sklearn", "histogram"]
Label = str | int | float | bool | None
_NOT_RECORDED = Link("unknown", objective="not recorded")


@dataclass(frozen=True)
class InputRules:
    """What a model knows of its columns. Columns are given by position."""

    library: Library
    n_features: int
    names: tuple[str, ...] | None = None
    categorical: tuple[int, ...] = ()
    # The labels of each labelled column, in code order; None if the model stores none.
    labels: tuple[tuple[Label, ...], ...] | None = None
    # Whose labels those are. LightGBM does not say, so for it this is a guess, or empty.
    labelled: tuple[int, ...] = ()
    # Columns whose labels XGBoost may have stored damaged.
    doubtful: tuple[int, ...] = ()
    # CatBoost's text and categorical columns: no imported split reads them.
    ignored: tuple[int, ...] = ()
    zero_missing: tuple[int, ...] = ()
    allows_nan: bool = True

    def __post_init__(self) -> None:
        if self.library not in get_args(Library):
            raise ValueError(f"unknown tree library {self.library!r}")
        if self.names is not None and (
            len(self.names) != self.n_features or not all(isinstance(n, str) for n in self.names)
        ):
            raise ValueError(f"the feature names do not name {self.n_features} features")
        columns = self.categorical + self.labelled + self.ignored + self.zero_missing
        if not all(isinstance(j, int) and 0 <= j < self.n_features for j in columns):
            raise ValueError(f"a feature is out of range: the model has {self.n_features}")
        labels = self.labels or ()
        if self.labelled and len(self.labelled) != len(labels):
            raise ValueError("the category labels do not match the categorical features")
        if not all(isinstance(label, Label) for column in labels for label in column):
            raise ValueError("a category label is neither text nor a number")

    def labels_by_column(self) -> dict[int, tuple[Label, ...]]:
        return dict(zip(self.labelled, self.labels or (), strict=False))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> InputRules:
        return cls(**{key: _as_tuples(value) for key, value in data.items()})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Margin:
    """The raw prediction: `base`, plus each tree's leaf value added at that tree's output."""

    base: np.ndarray  # float64 [outputs]
    # float64 [leaves, 1] or [leaves, outputs], with learning rate and tree weights applied.
    leaf_values: np.ndarray
    tree_output: np.ndarray  # int [trees]; all zero where a leaf holds every output
    keeps_axis: bool = False  # a single output is returned as [rows, 1], not [rows]
    groups: tuple[int, ...] = ()  # classes per target, where the library returns a list
    # From the raw prediction to the library's own. The default is what an older pickle gets.
    link: Link = _NOT_RECORDED

    def __post_init__(self) -> None:
        n_outputs, width = len(self.base), self.leaf_values.shape[1]
        if self.tree_output.min() < 0 or self.tree_output.max() + width > n_outputs:
            raise ValueError(f"a tree's output is out of range: the model has {n_outputs}")

    def predict(self, leaves: np.ndarray) -> np.ndarray:
        """`[rows, outputs]`, from each row's leaf in each tree."""
        width = self.leaf_values.shape[1]
        total = np.tile(self.base, (len(leaves), 1))
        for output in np.unique(self.tree_output):
            reached = leaves[:, self.tree_output == output]
            total[:, output : output + width] += self.leaf_values[reached].sum(axis=1)
        return total

    def shaped(self, total: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """The result of `predict`, in the shape that the source library returns."""
        if self.groups:
            return np.split(total, np.cumsum(self.groups)[:-1], axis=1)
        return total[:, 0] if total.shape[1] == 1 and not self.keeps_axis else total


@dataclass(frozen=True)
class Ensemble:
    """An imported model. Leaves are indexed as in `forest.links`."""

    forest: Forest
    rules: InputRules
    leaf_number: np.ndarray  # int [leaves]: the source library's own number for each
    margin: Margin | str  # or why the leaves do not add up to the raw prediction
    inclusive: bool  # the source library tests x <= t, not x < t

    def require_margin(self) -> Margin:
        if isinstance(self.margin, str):
            raise ValueError(f"the raw prediction cannot be rebuilt from the bits: {self.margin}")
        return self.margin

    def leaves(self, words: np.ndarray) -> np.ndarray:
        """The leaf that each row reaches in each tree, following the words of `encode`."""
        roots, children = self.forest.roots.numpy(), self.forest.links.numpy()
        at = np.tile(roots, len(words))
        walking = np.flatnonzero(at >= 0)
        while len(walking):
            node = at[walking]
            bit = words[walking // len(roots), node >> 5] >> (node & 31) & 1
            at[walking] = child = children[node, bit]
            walking = walking[child >= 0]
        return ~at.reshape(len(words), len(roots))
