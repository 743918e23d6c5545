"""A forest in the form that the native kernels read."""

from functools import cached_property
from typing import Any

import numpy as np

from . import _native
from .plan import make_plan
from .trees import Trees


class Engine:
    """It keeps copies of the arrays, which nothing changes, so threads may share it."""

    def __init__(self, trees: Trees) -> None:
        self.trees = Trees(*(np.array(array, order="C") for array in trees))
        self.plan = make_plan(self.trees)
        self.forest = _native.Forest(self.trees, self.plan)
        self.memo: dict[Any, Any] = {}  # what explanations.py prepares for these trees

    @cached_property
    def first_leaf(self) -> np.ndarray:
        """[trees]: where each tree's leaves start among the forest's."""
        return self.plan.tree_start[:-1] + np.arange(len(self.trees.roots))

    @cached_property
    def narrow(self) -> tuple[np.ndarray, _native.Forest]:
        """The features that some node reads, and the forest for a matrix of only those."""
        groups = self.plan.groups.copy()
        features = np.union1d(groups[:, 0], [0])
        groups[:, 0] = np.searchsorted(features, groups[:, 0])
        trees = self.trees._replace(columns=np.empty((len(features), 0), np.uint8))
        return features, _native.Forest(trees, self.plan._replace(groups=groups))

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.trees,)
