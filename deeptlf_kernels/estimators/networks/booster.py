"""A booster on the columns of x and then their label means."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...forest import Forest
from ...nn.forest_buffers import ForestBuffers
from ...ops import hard_forest, soft_forest
from .columns import Normalizer
from .features import LabelMeans, Means
from .weights import Stored


@dataclass
class BoosterArchitecture:
    family: str = "booster"

    def load(
        self, stored: Stored, normalizer: Normalizer, n_outputs: int
    ) -> HardBooster | SoftBooster:
        forest, means = stored.forest("forest"), Means.read(stored, normalizer)
        bias = stored.reals("bias", n_outputs)
        if "sharpness" in stored:
            threshold, sharpness = (
                stored.reals(name, forest.n_nodes) for name in ("threshold", "sharpness")
            )
            leaves = stored.reals("leaves", forest.n_leaves, n_outputs)
            return SoftBooster(BoosterSettings(forest, means, leaves, bias), threshold, sharpness)
        tree_output = stored.integers("tree_output", forest.n_trees)
        if ((tree_output < 0) | (tree_output >= n_outputs)).any():
            raise ValueError("a tree's output is out of range")
        leaves = stored.reals("leaves", forest.n_leaves, 1)
        return HardBooster(BoosterSettings(forest, means, leaves, bias), tree_output)


class BoosterSettings(NamedTuple):
    forest: Forest
    means: Means
    leaves: Tensor
    bias: Tensor


class _Booster(torch.nn.Module):
    leaves: Tensor
    bias: Tensor

    def __init__(self, settings: BoosterSettings) -> None:
        super().__init__()
        self.forest = ForestBuffers(settings.forest)
        self.label_means = LabelMeans(settings.means)
        self.register_buffer("leaves", settings.leaves)
        self.register_buffer("bias", settings.bias)

    def columns(self, x: Tensor, codes: Tensor) -> Tensor:
        return torch.cat([x, self.label_means(codes).to(x.dtype)], dim=1)


class HardBooster(_Booster):
    """A leaf has one value, which goes to its tree's output."""

    tree_output: Tensor

    def __init__(self, settings: BoosterSettings, tree_output: Tensor) -> None:
        super().__init__(settings)
        self.register_buffer("tree_output", tree_output)

    def forward(self, x: Tensor, dense: Tensor, codes: Tensor) -> Tensor:
        x, forest = self.columns(x, codes), self.forest.get()
        return hard_forest(x, forest, self.leaves, self.bias, self.tree_output.int())


class SoftBooster(_Booster):
    """With fixed sigmoid gates, as in a Hybrid from a file of format 1. No fit makes one."""

    threshold: Tensor
    sharpness: Tensor

    def __init__(self, settings: BoosterSettings, threshold: Tensor, sharpness: Tensor) -> None:
        super().__init__(settings)
        self.register_buffer("threshold", threshold)
        self.register_buffer("sharpness", sharpness)

    def forward(self, x: Tensor, dense: Tensor, codes: Tensor) -> Tensor:
        x, forest = self.columns(x, codes), self.forest.get()
        return soft_forest(x, forest, self.threshold, self.sharpness, self.leaves) + self.bias
