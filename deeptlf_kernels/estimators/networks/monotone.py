"""A network whose output can only rise, or only fall, with some columns.

The network itself never reads them. They arrive as steps whose heights have one sign, which are
added to its outputs, and to some further outputs that then bend: half of them upwards and half
downwards. The bends count with positive weights, so every path from such a column has the same
sign, while the other columns still decide where its effect starts and ends.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...forest import Forest
from ...nn.forest_buffers import ForestBuffers
from ...ops import tree_linear
from .weights import Stored, Weights, normal, uniform

BENDS = 16
# How much faster than the other weights the logarithm of a height moves.
_GAIN = 5


class Steps(NamedTuple):
    """A test for each step. `heights` are their first heights, and have the constraints' signs."""

    forest: Forest
    heights: Tensor
    means: Tensor  # the share of the rows that lie above each step
    # 1 for each output that is constrained, and 0 for one that is not, such as a spread.
    ordered: Tensor

    @classmethod
    def read(cls, stored: Stored, n_outputs: int) -> Steps:
        forest = stored.forest("forest")
        heights, means = (stored.reals(name, forest.n_nodes) for name in ("heights", "means"))
        return cls(forest, heights, means, stored.reals("ordered", n_outputs))


class Monotone(torch.nn.Module):
    """`network` has `BENDS` more outputs than this, and must be blind to the steps' columns."""

    heights: Tensor
    means: Tensor
    ordered: Tensor

    def __init__(self, network: torch.nn.Module, steps: Steps, weights: Weights) -> None:
        super().__init__()
        self.network, self.forest = network, ForestBuffers(steps.forest)
        for name in Monotone.__annotations__:
            self.register_buffer(name, getattr(steps, name).clone())
        shape = (steps.forest.n_nodes, len(steps.ordered) + BENDS)
        self.step_scale = weights.parameter("step_scale", shape, normal(0.3 / _GAIN))
        self.bend_bias = weights.parameter("bend_bias", (BENDS,), uniform(-0.5, 0.5))
        self.bend_weight = weights.parameter(
            "bend_weight", (BENDS, len(steps.ordered)), normal(0.1)
        )

    def effective(self) -> tuple[Tensor, Tensor, Tensor]:
        """The steps' weight and bias, and the weight of each bend in each output."""
        reaches = torch.cat([self.ordered, self.ordered.new_ones(BENDS)])
        weight = (_GAIN * self.step_scale).clamp(max=20).exp() * self.heights[:, None] * reaches
        bends = torch.where(self.ordered > 0, self.bend_weight.abs(), self.bend_weight)
        bias = torch.cat([torch.zeros_like(self.ordered), self.bend_bias])
        return weight, bias - self.means @ weight, bends

    def forward(
        self,
        x: Tensor,
        dense: Tensor,
        codes: Tensor,
        generator: torch.Generator | None = None,
        fused: bool = False,
    ) -> Tensor:
        weight, bias, bends = self.effective()
        hidden = self.network(x, dense, codes, generator, fused)
        hidden = hidden + tree_linear(x, self.forest.get(), weight, bias)
        straight, up, down = hidden.split([len(self.ordered), BENDS // 2, BENDS // 2], dim=1)
        return straight + torch.cat([up.clamp(min=0), down.clamp(max=0)], dim=1) @ bends
