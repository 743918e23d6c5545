"""A user's `loss(prediction, y)`, which works in the units of y, as a loss of a scaled output."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

# The rows, and the constants, among which a fit's starting point is chosen.
_START_ROWS, _START_LEVELS = 20_000, np.linspace(0.01, 0.99, 33)
# The distance, in scaled units, over which a change of slope is measured.
_REACH = 0.1


@dataclass(frozen=True, eq=False)
class OwnLoss:
    """`function(margin * scale, y) / unit`, as `[rows, 1]` or `[rows, targets]`."""

    function: Callable[[Tensor, Tensor], Tensor]
    row_shape: tuple[int, ...] = ()
    scale: tuple[float, ...] = (1.0,)
    unit: float = 1.0

    def __call__(self, margin: Tensor, y: Tensor) -> Tensor:
        shape = (len(y), *self.row_shape)
        prediction = (margin * margin.new_tensor(self.scale)).view(shape)
        try:
            values = self.function(prediction, y.reshape(shape))
        except (TypeError, RuntimeError) as error:
            error.add_note("loss(prediction, y) gets two tensors, and must use torch operations.")
            raise
        if not isinstance(values, Tensor) or values.shape not in (shape, shape[:1]):
            got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"loss must return a tensor with a value for each row, [{len(y)}], but returned "
                f"{got}. Give PyTorch's losses reduction='none'."
            )
        return (values[:, None] if values.dim() == 1 else values) / self.unit

    def fitted(
        self, y: np.ndarray, share: np.ndarray, offset: np.ndarray, scale: np.ndarray
    ) -> tuple[OwnLoss, np.ndarray]:
        """This loss with slopes of about 1, and the constant prediction that it likes best."""
        stride = -(-len(y) // _START_ROWS)
        rest = y - offset
        centers = np.vstack([share @ rest, np.quantile(rest[::stride], _START_LEVELS, axis=0)])
        target, weight = torch.tensor(y[::stride]), torch.tensor(share[::stride])
        margins = [torch.tensor((center + offset[::stride]) / scale) for center in centers]
        own = replace(self, scale=tuple(scale.tolist()))
        totals = np.array(
            [float(weight @ own(m, target).detach().double().mean(1)) for m in margins]
        )
        best = int(np.where(np.isfinite(totals), totals, np.inf).argmin())
        slopes = own.slope(margins[best], target)
        if not (np.isfinite(totals[best]) and slopes.isfinite().all()):
            raise ValueError("loss, or its gradient, is not finite for any constant prediction")
        unit = float(weight @ slopes.abs().mean(1) / weight.sum())
        return replace(own, unit=unit or 1.0), centers[best]

    def slope(self, margin: Tensor, y: Tensor) -> Tensor:
        margin = margin.detach().requires_grad_()
        values = self(margin, y)
        if not values.requires_grad:
            raise ValueError("loss must have a gradient in its prediction: use torch operations")
        return torch.autograd.grad(values.sum(), margin)[0]

    def newton(self, margin: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """A slope and a positive curvature for a booster, also where the loss is straight."""
        slope, above, below = (self.slope(margin + step, y) for step in (0, _REACH, -_REACH))
        distance = (margin - y / margin.new_tensor(self.scale)).abs().clamp(min=_REACH)
        bend = ((above - below) / (2 * _REACH)).nan_to_num(0, 0, 0)
        slope = slope.nan_to_num(0, 0, 0)
        return slope, torch.maximum(bend, slope.abs() / distance).clamp(min=1e-3)
