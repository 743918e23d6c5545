"""A fitted ensemble as plain data: its trees, and what trees leave out."""

from dataclasses import dataclass

import numpy as np

from .links import Link
from .rules import InputRules
from .trees import Trees

_NOT_RECORDED = Link("unknown", objective="not recorded")


@dataclass(frozen=True)
class Margin:
    """The raw prediction: `base`, plus each tree's leaf value added at that tree's output."""

    base: np.ndarray  # float64 [outputs]
    # float64 [leaves, 1] or [leaves, outputs], with learning rate and tree weights applied.
    leaf_values: np.ndarray
    tree_output: np.ndarray  # int [trees]; all zero where a leaf holds every output
    keeps_axis: bool = False  # a single output is returned as [rows, 1], not [rows]
    groups: tuple[int, ...] = ()  # classes per target, where the library returns a list
    link: Link = _NOT_RECORDED  # from the raw prediction to the library's own
    in_float32: bool = False  # the library adds in float32; doing so gives its result to the bit
    offset_replaces_base: bool = False  # an offset stands for `base`, and is not added to it

    def __post_init__(self) -> None:
        n_outputs, width = len(self.base), self.leaf_values.shape[1]
        if self.tree_output.min() < 0 or self.tree_output.max() + width > n_outputs:
            raise ValueError(f"a tree's output is out of range: the model has {n_outputs}")

    def arrays(self, dtype: type) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The `leaves`, `bias` and `tree_output` of the kernels. They may share its memory."""
        leaves, base = (np.require(a, dtype, ["C", "W"]) for a in (self.leaf_values, self.base))
        whole = leaves.shape[1] == len(base)
        return leaves, base, None if whole else self.tree_output.astype(np.int32)

    def shaped(self, total: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """The result of `predict`, in the shape that the source library returns."""
        if self.groups:
            return np.split(total, np.cumsum(self.groups)[:-1], axis=1)
        return total[:, 0] if total.shape[1] == 1 and not self.keeps_axis else total


@dataclass(frozen=True)
class Ensemble:
    """An imported model. Leaves are indexed as in `trees.links`."""

    trees: Trees
    rules: InputRules
    leaf_number: np.ndarray  # int [leaves]: the source library's own number for each
    margin: Margin | str  # or why the leaves do not add up to the raw prediction
    inclusive: bool  # the source library tests x <= t, not x < t
    cover: np.ndarray | None = None  # float64 [leaves]: the training weight that reached each
    # A classifier's, where the model records them. One of several targets has a list.
    classes: np.ndarray | list[np.ndarray] | None = None

    def __post_init__(self) -> None:
        if self.cover is not None and not (np.isfinite(self.cover) & (self.cover >= 0)).all():
            # None is stored, or weights were negative. The model predicts all the same.
            object.__setattr__(self, "cover", None)

    def require_margin(self) -> Margin:
        if isinstance(self.margin, str):
            raise ValueError(f"the raw prediction is not a sum of leaves: {self.margin}")
        return self.margin
