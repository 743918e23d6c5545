from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from deeptlf_runtime import _native
from deeptlf_runtime.ensemble import Ensemble
from deeptlf_runtime.explanations import Explanations, Game
from deeptlf_runtime.players import Players
from deeptlf_runtime.predictions import Served

from ..forest import Forest, from_trees, leaf_tensors
from ..ops.hard_forest import hard_forest
from ..ops.tree_shap import tree_shap
from ..torch_private import own_buffers
from .booster_module import BoosterModule, check_leaf_table
from .forest_buffers import ForestBuffers
from .forest_module import initial_device
from .rows import shaped_like

_CPU = torch.device("cpu")
_VISITS_AT_ONCE = 1 << 32  # of rows to leaves on a GPU, where Ctrl-C waits for a launch to end


class HardForest(Explanations, BoosterModule):
    """A fitted tree ensemble as a module, from `x[..., F]` to its raw prediction, `[..., P]`.

    `from_model` and `from_file` make one of a booster. The leaves are summed in their own
    precision, which is that of the booster's library. A cast changes only the dtype of the result.
    It also has the methods of `TreeModel` that take raw rows, on PyTorch's number of threads.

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
    def _of(cls, ensemble: Ensemble, **options: Any) -> Self:
        margin = ensemble.require_margin()
        tensors = leaf_tensors(margin, np.float32 if margin.in_float32 else np.float64)
        return cls(from_trees(ensemble.trees), *tensors, **options)._standing_for(ensemble)

    @property
    def forest(self) -> Forest:
        """The trees, on the module's device."""
        return self.trees.get()

    @property
    def tree_output(self) -> Tensor | None:
        """The output to which each tree adds, if each has only one. Do not write to it."""
        return self.trees.outputs()

    def _values(self) -> tuple[Tensor, Tensor]:
        held = own_buffers(self)
        try:
            return held["leaves"], held["base"]
        except KeyError:  # one was made a parameter, pruned or parametrized
            return self.leaves, self.base

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return self._as_leaf(x)
        trees = self._trees()
        rows, forest = trees.rows_and_forest(x)
        margin = hard_forest(rows, forest, *self._values(), trees.outputs(rows.device))
        return shaped_like(margin if margin.dtype == self.dtype else margin.to(self.dtype), x)

    def _served(self) -> Served:
        source, trees = self._known_source(required=True), self._trees()
        (leaves, base), output = self._values(), trees.outputs(_CPU)
        return Served(
            trees.engine(),
            source.rules,
            source.margin,
            _array(leaves),
            _array(base),
            None if output is None else output.numpy(),
            torch.get_num_threads(),
            *source[4:],
        )

    def _sum(
        self, model: Served, forest: _native.Forest, x: np.ndarray, bias: np.ndarray
    ) -> np.ndarray:
        leaves, base = self._values()
        if leaves.is_cpu or forest is not model.engine.forest or bias is not model.base:
            return super()._sum(model, forest, x, bias)
        rows = torch.tensor(np.ascontiguousarray(x), device=leaves.device)
        return hard_forest(rows, self.forest, leaves, base, self.tree_output).numpy(force=True)

    def _by_cover(self, model: Served, players: Players, pairs: bool) -> Game:
        """Only CUDA has a kernel, and none for pairs. The CPU's is faster than any twin."""
        if pairs or not self.leaves.is_cuda:
            return super()._by_cover(model, players, pairs)
        return self._on_device(model, players)

    def _on_device(self, model: Served, players: Players) -> Game:
        leaves, base = self._values()
        cover = torch.tensor(model.cover, dtype=leaves.dtype, device=leaves.device)
        player = torch.tensor(players.of_column, device=leaves.device)
        step = max(_VISITS_AT_ONCE // leaves.numel(), 1)

        def game(x: np.ndarray, out: np.ndarray, report: Callable[[float], None]) -> None:
            for start in range(0, len(x), step):
                rows = torch.tensor(np.array(x[start : start + step]), device=leaves.device)
                options = cover, None, base, self.tree_output, player
                gains = tree_shap(rows, self.forest, leaves, *options).numpy(force=True)
                own = out[start : start + step]
                own[:] = gains[..., np.r_[: out.shape[-1] - 1, -1]].reshape(own.shape)
                report((start + len(rows)) / len(x))

        return game

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(self.base.new_empty(0, dtype=self.dtype))

        def uncast(tensor: Tensor) -> Tensor:
            if tensor.dtype == torch.float64 and like.device.type == "mps":  # which has none
                tensor = tensor.float()
            new = fn(tensor)
            return new if new.dtype == tensor.dtype else tensor.to(new.device)

        self.dtype = like.dtype
        return super()._apply(uncast, recurse)


def _array(tensor: Tensor) -> np.ndarray:
    """`force` costs a microsecond even where there is nothing to do."""
    return tensor.contiguous().numpy(force=tensor.requires_grad or not tensor.is_cpu)
