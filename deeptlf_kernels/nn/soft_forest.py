from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from deeptlf_runtime.ensemble import Ensemble
from deeptlf_runtime.matrix import to_matrix

from ..forest import Forest, from_trees, leaf_tensors, trees_of
from ..ops.blocks import summed_in
from ..ops.hard_forest import hard_forest
from ..ops.soft_forest import soft_forest
from ..reference.soft_forest import leaf_matrix
from ..released import widen_soft_forest
from .booster_module import BoosterModule, check_leaf_table
from .forest_buffers import ForestBuffers
from .forest_module import initial_device
from .hard_forest import HardForest
from .hardening import moved_trees, rule_table
from .rows import shaped_like
from .softening import gate_geometry

# Adam moves a parameter by about its learning rate. A step of 1 moves a threshold by this many
# widths of its gate, and the log of a sharpness by this much; and, if all trees agree, the output
# by this many of its standard deviations.
THRESHOLD_GAIN, SHARPNESS_GAIN, LEAF_GAIN = 10.0, 5.0, 5.0
# The share of the output's variance by which the first soft output may stray from the hard one.
TOLERANCE = 0.003
# A gate that has moved by less than this many of its widths is where it was.
_STILL = 1e-3
_SAMPLE_ROWS, _CHECK_ROWS = 32_768, 1024


class SoftForest(BoosterModule):
    """A tree ensemble with sigmoid gates, from `x[..., F]` to its raw prediction, `[..., P]`.

    `from_model` and `from_file` make one of a booster. The parameters start at zero and have no
    units: they are changes to the thresholds, sharpness and leaf values, scaled so that
    `Adam(lr=1e-3)` suits any table and weight decay pulls back to the booster.

    Parameters
    ----------
    forest, leaves, base, tree_output, device
        As for `HardForest`.
    x : Tensor of shape [B, F], optional
        A sample of rows, which sets the scales. Without it they are 1, as befits a module whose
        `state_dict` is about to be loaded.
    dtype : torch.dtype, optional
        That of the parameters and of the result.

    Examples
    --------
    >>> import torch, xgboost, deeptlf_kernels as dk
    >>> x = torch.randn(500, 4)
    >>> y = x[:, :1] * x[:, 1:2]
    >>> model = dk.SoftForest.from_model(xgboost.XGBRegressor(n_estimators=10).fit(x, y), x)
    >>> optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    >>> for _ in range(20):
    ...     optimizer.zero_grad()
    ...     torch.nn.functional.mse_loss(model(x), y).backward()
    ...     optimizer.step()
    >>> model.harden()(x).shape
    torch.Size([500, 1])
    """

    log_width: Tensor
    offset: Tensor
    initial_leaves: Tensor
    leaf_unit: Tensor
    _TREES, _LEAVES = "forest", "initial_leaves"

    def __init__(
        self,
        forest: Forest,
        leaves: Tensor,
        base: Tensor,
        x: Tensor | None = None,
        *,
        tree_output: Tensor | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_leaf_table(forest, leaves, base, tree_output)
        self.forest = ForestBuffers(forest, tree_output=tree_output)
        # The scales are worked out where the forest is, and in float32 or wider.
        device, dtype = initial_device(device, forest.feature), dtype or torch.get_default_dtype()
        home = leaves.device if leaves.is_meta else forest.feature.device
        leaves = leaves.detach().to(home, summed_in(dtype), copy=True)
        self.register_buffer("log_width", leaves.new_zeros(forest.n_nodes))
        self.register_buffer("offset", leaves.new_zeros(forest.n_nodes))
        self.register_buffer("initial_leaves", leaves)
        units = base.shape if tree_output is None else leaves.shape
        self.register_buffer("leaf_unit", leaves.new_ones(units))
        self.register_buffer("base", base.detach().to(leaves, copy=True))
        self.threshold_shift = torch.nn.Parameter(torch.zeros_like(self.offset))
        self.sharpness_shift = torch.nn.Parameter(torch.zeros_like(self.offset))
        self.leaf_shift = torch.nn.Parameter(torch.zeros_like(leaves))
        if x is not None and not leaves.is_meta:
            with leaves.device:
                self._set_scales(x.detach().to(leaves.device))
        self.to(device, dtype)

    def reset_parameters(self) -> None:
        """Go back to the booster."""
        for parameter in (self.threshold_shift, self.sharpness_shift, self.leaf_shift):
            torch.nn.init.zeros_(parameter)

    @classmethod
    def from_model(cls, model: Any, X: Any, **options: Any) -> Self:  # type: ignore[override]
        """Soften a fitted ensemble with constant leaves.

        Parameters
        ----------
        model, **options
            As for `TreeModel.from_model`: `n_rounds`, `missing`, `categories` and `unseen`, and
            the constructor's `device` and `dtype`.
        X : array, sparse matrix, data frame or Tensor
            A sample of rows, which sets each gate's width: the widest that leaves the output near
            the booster's. It is what the model itself takes, or what `to_tensor` makes of that.

        Examples
        --------
        >>> import torch, xgboost, deeptlf_kernels as dk
        >>> x = torch.randn(100, 4)
        >>> booster = xgboost.XGBClassifier(n_estimators=5).fit(x, x[:, :3].argmax(1))
        >>> dk.SoftForest.from_model(booster, x)(x).shape
        torch.Size([100, 3])
        """
        return super().from_model(model, X=X, **options)

    @classmethod
    def _of(cls, ensemble: Ensemble, X: Any = None, **options: Any) -> Self:
        leaves, base, output = leaf_tensors(ensemble.require_margin(), float)
        if not isinstance(X, Tensor):
            X = torch.from_numpy(to_matrix(ensemble.rules, X, cls.__name__))
        module = cls(from_trees(ensemble.trees), leaves, base, X, tree_output=output, **options)
        return module._standing_for(ensemble)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        widen_soft_forest(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @torch.no_grad()
    def _set_scales(self, x: Tensor) -> None:
        """Take the widest gates that leave the output near the booster's."""
        forest = self.forest.get()
        if x.dim() != 2 or len(x) < 2 or x.shape[1] < forest.n_features:
            raise ValueError(
                f"the sample must have at least 2 rows of {forest.n_features} features, "
                f"got shape {list(x.shape)}"
            )
        x = x if x.is_floating_point() else x.double()
        x, check = (x[:: -(-len(x) // rows)] for rows in (_SAMPLE_ROWS, _CHECK_ROWS))
        hard = self(check, hard=True).double()
        spread = hard.std(0)
        unit = spread.where(spread > 0, 1)
        if (output := self.forest.outputs()) is None:
            self.leaf_unit.copy_(unit / forest.n_trees)
        else:
            by_tree = unit[output] / output.bincount()[output]
            self.leaf_unit.copy_(by_tree.repeat_interleave(forest.tree_start.diff() + 1)[:, None])
        for width, offset in gate_geometry(x, forest):
            self.log_width.copy_(width.log())
            self.offset.copy_(offset / width)
            if (self(check) - hard).square().mean() <= TOLERANCE * spread.square().mean():
                break

    def _movement(self) -> Tensor:
        return _widened(self.log_width).exp() * (THRESHOLD_GAIN * self.threshold_shift)

    @property
    def threshold(self) -> Tensor:
        """Where each soft gate is half open, in its feature's units. NaN for a categorical node."""
        return self._threshold(self.forest.get())

    def _threshold(self, forest: Forest) -> Tensor:
        start = forest.threshold + _widened(self.log_width).exp() * self.offset
        return start + self._movement()

    def _moved(self, forest: Forest) -> Tensor:
        """Float32 `[n_nodes]`: the centre of each gate that has left its place, and else NaN.

        A gate starts between the sample's values on either side of the booster's threshold. Until
        it has moved as far as it started from that threshold, the two split the sample alike.
        """
        shift, centre = self.threshold_shift.detach(), self._threshold(forest).detach().float()
        moved = (THRESHOLD_GAIN * shift).abs() > self.offset.abs().clamp(min=_STILL)
        return centre.where(moved & (centre.abs() < torch.inf), torch.nan)

    @property
    def sharpness(self) -> Tensor:
        """Each gate's logits for one unit of its feature."""
        return (SHARPNESS_GAIN * self.sharpness_shift - _widened(self.log_width)).exp()

    @property
    def leaves(self) -> Tensor:
        """`[n_leaves, P]`: what each leaf adds to each output."""
        return leaf_matrix(self.forest.get(), self._leaves(), self.forest.outputs(), len(self.base))

    def _leaves(self) -> Tensor:
        return _widened(self.initial_leaves) + LEAF_GAIN * self.leaf_unit * self.leaf_shift

    def forward(self, x: Tensor, hard: bool = False) -> Tensor:
        """With `hard`, a row reaches one leaf of each tree, and only leaves have gradients."""
        if isinstance(x, Proxy):
            return self._as_leaf(x, hard=hard)
        rows, forest = self.forest.rows_and_forest(x)
        values = self._leaves(), _widened(self.base), self.forest.outputs(rows.device)
        if hard:
            out = hard_forest(rows, forest, *values, self._moved(forest))
        else:
            out = soft_forest(rows, forest, self._threshold(forest), self.sharpness, *values)
        return shaped_like(out.to(self.base.dtype), x)

    @torch.no_grad()
    def harden(self) -> HardForest:
        """The trained model as a `HardForest`, whose output is that of `self(x, hard=True)`.

        It keeps the booster's trees, with the trained thresholds and leaves. Some last steps on
        `self(x, hard=True)` fit those leaves to hard gates, and win back part of what they cost.

        Examples
        --------
        >>> import torch, xgboost, deeptlf_kernels as dk
        >>> x = torch.randn(100, 4)
        >>> booster = xgboost.XGBRegressor(n_estimators=5).fit(x, x[:, 0])
        >>> dk.SoftForest.from_model(booster, x).harden().predict(x.numpy()).shape
        (100,)
        """
        forest = self.forest.get()
        trees = moved_trees(trees_of(forest), self._moved(forest).numpy(force=True))
        forest = from_trees(trees).to(self.base.device)
        values = self._leaves(), self.base, self.forest.outputs()
        module = HardForest(forest, *values, device=self.base.device, dtype=self.base.dtype)
        source = self._known_source()
        # With moved thresholds, other rows reach each leaf.
        return module._standing_for(source and source._replace(cover=None)).eval()

    @torch.no_grad()
    def rules(self) -> dict[str, np.ndarray]:
        """Each node's test as it has been trained, beside the booster's.

        Returns
        -------
        dict of arrays of shape [n_nodes], as `pandas.DataFrame` takes it
            `tree` and `feature` place the node. `booster` and `trained` say in words which rows go
            right, in the booster and in `harden()`. The soft gate is half open at `threshold`,
            which has moved by `shift` in training, and 73% open one `width` above. Those three are
            in the feature's units, and NaN for a categorical node.

        Examples
        --------
        >>> import torch, deeptlf_kernels as dk
        >>> forest = dk.Forest.from_arrays([0], [0.5], default_left=[True])
        >>> model = dk.SoftForest(forest, torch.tensor([[0.0], [4.0]]), torch.zeros(1))
        >>> _ = torch.nn.init.constant_(model.threshold_shift, 0.25)
        >>> model.rules()["booster"][0], model.rules()["trained"][0]
        ('x0 >= 0.5', 'x0 >= 3')
        """
        forest = self.forest.get()
        table = rule_table(forest, self._moved(forest).numpy(force=True), self._known_source())
        numbers = {
            "threshold": self.threshold,
            "shift": self._movement(),
            "width": 1 / self.sharpness,
        }
        return table | {
            name: values.masked_fill(forest.threshold.isnan(), torch.nan).numpy(force=True)
            for name, values in numbers.items()
        }


def _widened(tensor: Tensor) -> Tensor:
    """A module cast to half precision still places its gates in float32."""
    return tensor.to(summed_in(tensor.dtype))
