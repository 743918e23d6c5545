"""What the modules that stand for a fitted booster have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from deeptlf_runtime.ensemble import Ensemble, Margin
from deeptlf_runtime.imported import Imported
from deeptlf_runtime.matrix import to_matrix
from deeptlf_runtime.rules import InputRules

from ..forest import Forest
from ..ops.checks import NO_TREES
from ..torch_private import own_children
from .forest_buffers import ForestBuffers, require_forest
from .forest_module import ForestModule


class Source(NamedTuple):
    """What a booster says of its input and its output. Pickles name this class."""

    rules: InputRules
    margin: Margin  # without its leaf values, which are the module's
    signs: Sequence[int]  # the checksum of the forest that these belong to
    # As in `Ensemble`.
    inclusive: bool = False
    leaf_number: np.ndarray | None = None
    cover: np.ndarray | None = None
    classes: np.ndarray | None = None


class BoosterModule(Imported, ForestModule):
    """A module that reads tables as its booster's library does, without that library.

    Its constructor takes `forest, leaves, base`, and `tree_output` by name.
    """

    # The names of the `ForestBuffers` child, and of the buffer that keeps those `leaves`.
    _TREES: ClassVar[str]
    _LEAVES: ClassVar[str]

    _source: Source | None = None
    base: Tensor

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Rebuild a module from its `state_dict` alone, on the device that holds that.

        The result takes tensors. It lacks what a pickle would also have kept: the booster's column
        names, labels and objective.

        Parameters
        ----------
        state : mapping of str to Tensor
            What `state_dict()` gave, of this module or of one that holds it.
        prefix : str
            The start of this module's keys, such as `"encoder.0."`.

        Examples
        --------
        >>> import torch, deeptlf_kernels as dk
        >>> forest = dk.Forest.from_arrays([0], [0.5], default_left=[True])
        >>> saved = dk.SoftForest(forest, torch.tensor([[0.0], [4.0]]), torch.zeros(1)).state_dict()
        >>> dk.SoftForest.from_state_dict(saved)(torch.tensor([0.5])).tolist()
        [2.0]
        """
        own = _under(prefix, state)
        if absent := [prefix + name for name in (cls._LEAVES, "base") if name not in own]:
            raise ValueError(
                f"the state_dict lacks {' and '.join(absent)}: it is not a {cls.__name__}'s, "
                "or its keys have another prefix"
            )
        trees = _under(f"{cls._TREES}.", own)
        forest = Forest.from_state(trees).to(own["base"].device)
        module = cls(forest, own[cls._LEAVES], own["base"], tree_output=trees.get("tree_output"))
        # By assignment, so that each tensor keeps its dtype.
        module.load_state_dict({key: value.clone() for key, value in own.items()}, assign=True)
        return module

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        trees = _under(f"{prefix}{self._TREES}.", state_dict)
        if "tree_output" in trees and "roots" in trees:
            _check_tree_output(trees["tree_output"], trees["roots"].numel(), len(self.base))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _trees(self) -> ForestBuffers:
        return own_children(self)[self._TREES]

    def _standing_for(self, booster: Ensemble | Source | None) -> Self:
        if booster is not None:
            margin = booster.margin if isinstance(booster, Source) else booster.require_margin()
            bare = replace(margin, leaf_values=margin.leaf_values[:0].copy())
            rest = (getattr(booster, name) for name in Source._fields[3:])
            self._source = Source(booster.rules, bare, self._trees()._signs, *rest)
        return self

    def _known_source(self, required: bool = False) -> Any:
        if self._source is not None and tuple(self._source.signs) == self._trees()._signs:
            return self._source
        if required:
            raise ValueError(
                f"this {type(self).__name__} was built from tensors or loaded from another "
                "model's state_dict, so it does not know its booster's columns, labels and "
                "objective: call it on a tensor, or make it with from_model or from_file"
            )

    def to_tensor(self, X: Any) -> Tensor:
        """X as the module's input, on the module's device.

        Parameters
        ----------
        X : array, sparse matrix, data frame, record or list of records
            As `TreeModel.predict` takes it. Labels and absent entries are read by the rules of the
            booster's library.

        Examples
        --------
        >>> import pandas as pd, xgboost, deeptlf_kernels as dk
        >>> X = pd.DataFrame({"town": pd.Categorical(["Oslo", "Bern"]), "age": [30, None]})
        >>> booster = xgboost.XGBRegressor(n_estimators=1, enable_categorical=True).fit(X, [0, 1])
        >>> dk.HardForest.from_model(booster).to_tensor(X).tolist()
        [[1.0, 30.0], [0.0, nan]]
        """
        x = to_matrix(self._known_source(required=True).rules, X, type(self).__name__)
        return torch.from_numpy(x).to(self._trees().mark.device)

    def extra_repr(self) -> str:
        return f"out_features={len(self.base)}"


def _under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def check_leaf_table(
    forest: Forest, leaves: Tensor, base: Tensor, tree_output: Tensor | None = None
) -> None:
    """Check a constructor's arguments, contents included, which no operator does."""
    if require_forest(forest).n_trees == 0:
        raise ValueError(NO_TREES)
    width, name = (base.numel(), "outputs") if tree_output is None else (1, "1")
    if base.dim() != 1 or not len(base) or leaves.shape != (forest.n_leaves, width):
        raise ValueError(
            f"leaves and base must have shapes [{forest.n_leaves}, {name}] and [outputs], "
            f"got {list(leaves.shape)} and {list(base.shape)}"
        )
    if tree_output is not None:
        _check_tree_output(tree_output, forest.n_trees, len(base))


def _check_tree_output(tree_output: Tensor, n_trees: int, n_outputs: int) -> None:
    if (
        tree_output.shape != (n_trees,)
        or tree_output.is_floating_point()
        or not (tree_output.is_meta or ((tree_output >= 0) & (tree_output < n_outputs)).all())
    ):
        raise ValueError(
            f"tree_output must hold an integer in [0, {n_outputs}) for each of {n_trees} trees"
        )
