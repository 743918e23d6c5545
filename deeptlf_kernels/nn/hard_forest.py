import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from deeptlf_runtime.ensemble import Ensemble

from ..forest import Forest, from_trees, leaf_tensors
from ..ops.hard_forest import hard_forest
from ..torch_private import own_buffers, own_children
from .booster_module import BoosterModule, check_leaf_table
from .forest_buffers import ForestBuffers
from .forest_module import initial_device
from .rows import shaped_like


class HardForest(BoosterModule):
    """A fitted tree ensemble as a module, from `x[..., F]` to its raw prediction, `[..., P]`.

    `from_model` and `from_file` make one of a booster. The leaves are summed in their own
    precision, which is that of the booster's library. A cast changes only the dtype of the result.

    Parameters
    ----------
    forest : Forest
        It moves with the module and is part of its `state_dict`.
    leaves : Tensor of shape [n_leaves, P], or [n_leaves, 1] with `tree_output`
        Each tree's leaves, breadth first.
    base : Tensor of shape [P]
        Where each sum starts.
    tree_output : integer Tensor of shape [n_trees], optional
        The output to which each tree adds, if each has only one.
    device, dtype : optional
        Those of the result. By default, the forest's device and PyTorch's default dtype.

    Examples
    --------
    >>> import numpy as np, xgboost, deeptlf_kernels as dk
    >>> X = np.random.default_rng(0).normal(size=(100, 4))
    >>> booster = xgboost.XGBClassifier(n_estimators=10).fit(X, X[:, 0] > 0)
    >>> model = dk.HardForest.from_model(booster)
    >>> model(model.to_tensor(X)).shape
    torch.Size([100, 1])
    >>> np.allclose(model.predict(X), booster.predict_proba(X)[:, 1])
    True
    """

    leaves: Tensor
    base: Tensor
    _TREES, _LEAVES = "trees", "leaves"

    def __init__(
        self,
        forest: Forest,
        leaves: Tensor,
        base: Tensor,
        tree_output: Tensor | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_leaf_table(forest, leaves, base, tree_output)
        self.trees = ForestBuffers(forest, tree_output=tree_output)
        wide = torch.promote_types(leaves.dtype, torch.float32)
        self.register_buffer("leaves", leaves.detach().to(wide, copy=True))
        self.register_buffer("base", base.detach().to(wide, copy=True))
        self.dtype = dtype or torch.get_default_dtype()
        self.to(initial_device(device, forest.feature))

    @classmethod
    def from_model(
        cls, model: Any, *, n_rounds: int | None = None, missing: float | None = None
    ) -> Self:
        """A fitted XGBoost, LightGBM, CatBoost or scikit-learn ensemble with constant leaves.

        Parameters
        ----------
        model, n_rounds, missing
            As for `Forest.from_model`.

        Examples
        --------
        >>> import torch, xgboost, deeptlf_kernels as dk
        >>> x = torch.randn(100, 4)
        >>> booster = xgboost.XGBRegressor(n_estimators=5).fit(x, x[:, 0])
        >>> dk.HardForest.from_model(booster, n_rounds=3).forest.n_trees
        3
        """
        from deeptlf_runtime.importers import import_model

        return cls._of(import_model(model, n_rounds=n_rounds, missing=missing))

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        n_rounds: int | None = None,
        missing: float | None = None,
    ) -> Self:
        """A file that XGBoost, LightGBM or CatBoost saved. None of them need be installed.

        Parameters
        ----------
        path, n_rounds, missing
            As for `Forest.from_file`.

        Examples
        --------
        >>> import torch, xgboost, deeptlf_kernels as dk
        >>> x = torch.randn(100, 4)
        >>> xgboost.XGBRegressor(n_estimators=5).fit(x, x[:, 0]).save_model("model.ubj")
        >>> dk.HardForest.from_file("model.ubj")(x).shape
        torch.Size([100, 1])
        """
        from deeptlf_runtime.importers import import_file

        return cls._of(import_file(path, n_rounds=n_rounds, missing=missing))

    @classmethod
    def _of(cls, ensemble: Ensemble) -> Self:
        margin = ensemble.require_margin()
        tensors = leaf_tensors(margin, np.float32 if margin.in_float32 else np.float64)
        return cls(from_trees(ensemble.trees), *tensors)._standing_for(ensemble)

    @property
    def forest(self) -> Forest:
        """The trees, on the module's device."""
        return self.trees.get()

    @property
    def tree_output(self) -> Tensor | None:
        """The output to which each tree adds, if each has only one. Do not write to it."""
        return self.trees.outputs()

    def _margin(self, x: Tensor) -> Tensor:
        held, trees = own_buffers(self), own_children(self)["trees"]
        rows, forest = trees.rows_and_forest(x)
        try:
            leaves, base = held["leaves"], held["base"]
        except KeyError:  # one was made a parameter, pruned or parametrized
            leaves, base = self.leaves, self.base
        return hard_forest(rows, forest, leaves, base, trees.outputs(rows.device))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return self._as_leaf(x)
        margin = self._margin(x)
        return shaped_like(margin if margin.dtype == self.dtype else margin.to(self.dtype), x)

    def predict(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """The prediction with the objective's link applied, as a booster's own `predict` gives it.

        Parameters
        ----------
        X : array, sparse matrix or data frame
            As for `to_tensor`.

        Returns
        -------
        Array of shape [B] for one output, and [B, P] for more
            Classes get probabilities, in the booster's order; of two classes, a booster gives only
            the second's. A scikit-learn classifier of several targets gets a list.

        Examples
        --------
        >>> import torch, xgboost, deeptlf_kernels as dk
        >>> x = torch.randn(100, 4)
        >>> booster = xgboost.XGBClassifier(n_estimators=5).fit(x, x[:, :3].argmax(1))
        >>> dk.HardForest.from_model(booster).predict(x.numpy()).shape
        (100, 3)
        """
        margin = self._require_source().margin
        return margin.shaped(margin.link.inverse(self._margin(self.to_tensor(X)).numpy(force=True)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(self.base.new_empty(0, dtype=self.dtype))

        def uncast(tensor: Tensor) -> Tensor:
            if tensor.dtype == torch.float64 and like.device.type == "mps":  # which has none
                tensor = tensor.float()
            new = fn(tensor)
            return new if new.dtype == tensor.dtype else tensor.to(new.device)

        self.dtype = like.dtype
        return super()._apply(uncast, recurse)

    def extra_repr(self) -> str:
        return f"out_features={len(self.base)}"
