from typing import Any, Self

import torch
from torch import Tensor

from ..forest import Forest
from ..ops.hard_forest import hard_forest
from ..ops.soft_forest import soft_forest
from .forest_buffers import ForestBuffers
from .forest_module import ForestModule, home
from .rows import shaped_like
from .softening import SHARES, gate_geometry

# Adam moves a parameter by about its learning rate. A step of 1 moves a threshold by this many
# widths of its gate, and the log of a sharpness by this much; and, if all trees agree, the output
# by this many of its standard deviations.
THRESHOLD_GAIN, SHARPNESS_GAIN, LEAF_GAIN = 10.0, 5.0, 5.0
# The share of the output's variance by which the first soft output may stray from the hard one.
TOLERANCE = 0.003
# A gate that has moved by less than this many of its widths is where it was.
_STILL = 1e-3
_SAMPLE_ROWS, _CHECK_ROWS = 32_768, 1024


class SoftForest(ForestModule):
    """A tree ensemble with sigmoid gates, from the `x[B, F]` of `encode` to its margin, `[B, P]`.

    The parameters start at zero and have no units: they are changes to the thresholds, sharpness
    and leaf values, scaled so that one learning rate suits all and weight decay pulls back to the
    booster. `leaves` is `[n_leaves, P]` and `base` is `[P]`. `x`, a sample of rows, sets the
    scales; without it they are 1, as befits a module whose `state_dict` is about to be loaded.
    """

    log_width: Tensor
    offset: Tensor
    initial_leaves: Tensor
    leaf_unit: Tensor
    base: Tensor

    def __init__(
        self,
        forest: Forest,
        leaves: Tensor,
        base: Tensor,
        x: Tensor | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.forest = ForestBuffers(forest)
        if forest.n_trees == 0:
            raise ValueError("forest has no trees: it is empty, or comes from Forest.unique()")
        if base.dim() != 1 or leaves.shape != (forest.n_leaves, len(base)):
            raise ValueError(
                f"leaves and base must have shapes [{forest.n_leaves}, outputs] and [outputs], "
                f"got {list(leaves.shape)} and {list(base.shape)}"
            )
        # The scales are worked out where the forest is, and in float32 or wider.
        device, dtype = home(device, forest.feature), dtype or torch.get_default_dtype()
        wide = torch.promote_types(dtype, torch.float32)
        leaves = leaves.detach().to(
            leaves.device if leaves.is_meta else forest.feature.device, wide, copy=True
        )
        self.register_buffer("log_width", leaves.new_zeros(forest.n_nodes))
        self.register_buffer("offset", leaves.new_zeros(forest.n_nodes))
        self.register_buffer("initial_leaves", leaves)
        self.register_buffer("leaf_unit", leaves.new_ones(len(base)))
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
    def from_model(
        cls, model: Any, X: Any, *, n_rounds: int | None = None, missing: float | None = None
    ) -> Self:
        """Soften a fitted ensemble with constant leaves, as `Forest.from_model` reads it.

        X, a sample of rows, sets each gate's width. It is what the model itself takes, or a tensor
        that `encode` does.
        """
        from ..forest.importers import import_model
        from ..forest.source_input import to_tensor

        ensemble = import_model(model, n_rounds=n_rounds, missing=missing)
        forest, margin = ensemble.forest, ensemble.require_margin()
        values = torch.from_numpy(margin.leaf_values.copy())
        output = torch.tensor(margin.tree_output, device="cpu")
        output = output.repeat_interleave(forest.tree_start.diff() + 1)
        columns = output[:, None] + torch.arange(values.shape[1], device="cpu")
        leaves = values.new_zeros(forest.n_leaves, len(margin.base)).scatter(1, columns, values)
        x = X if isinstance(X, Tensor) else to_tensor(ensemble.rules, X)
        return cls(forest, leaves, torch.tensor(margin.base, device="cpu"), x)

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
        self.leaf_unit.copy_(spread.where(spread > 0, 1) / forest.n_trees)
        for width, offset in gate_geometry(x, forest, SHARES):
            self.log_width.copy_(width.log())
            self.offset.copy_(offset / width)
            if (self(check) - hard).square().mean() <= TOLERANCE * spread.square().mean():
                break

    def _widened(self, tensor: Tensor) -> Tensor:
        """A module cast to half precision still places its gates in float32."""
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

    def _movement(self) -> Tensor:
        return self._widened(self.log_width).exp() * (THRESHOLD_GAIN * self.threshold_shift)

    @property
    def threshold(self) -> Tensor:
        """Where each soft gate is half open, in its feature's units. NaN for a categorical node."""
        return self._threshold(self.forest.get())

    def _threshold(self, forest: Forest) -> Tensor:
        start = forest.threshold + self._widened(self.log_width).exp() * self.offset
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
        return (SHARPNESS_GAIN * self.sharpness_shift - self._widened(self.log_width)).exp()

    @property
    def leaves(self) -> Tensor:
        return self._widened(self.initial_leaves) + LEAF_GAIN * self.leaf_unit * self.leaf_shift

    def forward(self, x: Tensor, hard: bool = False) -> Tensor:
        """With `hard`, a row reaches one leaf of each tree, and only leaves have gradients."""
        rows, forest = self.forest.meet(x)
        if hard:
            out = hard_forest(rows, forest, self.leaves, threshold=self._moved(forest))
        else:
            out = soft_forest(rows, forest, self._threshold(forest), self.sharpness, self.leaves)
        return shaped_like((out + self.base).to(self.base.dtype), x)

    def extra_repr(self) -> str:
        return f"out_features={len(self.base)}"
