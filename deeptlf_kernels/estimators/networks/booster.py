"""A booster on the columns of x and then their label means."""

from dataclasses import dataclass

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

    def load(self, stored: Stored, normalizer: Normalizer, n_outputs: int) -> torch.nn.Module:
        forest, means = stored.forest("forest"), Means.read(stored, normalizer)
        bias = stored.reals("bias", n_outputs)
        if "sharpness" in stored:
            gates = {key: stored.reals(key, forest.n_nodes) for key in ("threshold", "sharpness")}
            leaves = stored.reals("leaves", forest.n_leaves, n_outputs)
            return SoftBooster(forest, means, leaves=leaves, bias=bias, **gates)
        tree_output = stored.integers("tree_output", forest.n_trees)
        if ((tree_output < 0) | (tree_output >= n_outputs)).any():
            raise ValueError("a tree's output is out of range")
        leaves = stored.reals("leaves", forest.n_leaves, 1)
        return HardBooster(forest, means, leaves=leaves, bias=bias, tree_output=tree_output)


class _Booster(torch.nn.Module):
    leaves: Tensor
    bias: Tensor

    def __init__(self, forest: Forest, means: Means, **buffers: Tensor) -> None:
        super().__init__()
        self.forest, self.label_means = ForestBuffers(forest), LabelMeans(means)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def columns(self, x: Tensor, codes: Tensor) -> Tensor:
        return torch.cat([x, self.label_means(codes).to(x.dtype)], dim=1)


class HardBooster(_Booster):
    """A leaf has one value, which goes to its tree's output."""

    tree_output: Tensor

    def forward(self, x: Tensor, dense: Tensor, codes: Tensor) -> Tensor:
        x, forest = self.columns(x, codes), self.forest.get()
        return hard_forest(x, forest, self.leaves, self.bias, self.tree_output.int())


class SoftBooster(_Booster):
    """With fixed sigmoid gates, as in a Hybrid from a file of format 1. No fit makes one."""

    threshold: Tensor
    sharpness: Tensor

    def forward(self, x: Tensor, dense: Tensor, codes: Tensor) -> Tensor:
        x, forest = self.columns(x, codes), self.forest.get()
        return soft_forest(x, forest, self.threshold, self.sharpness, self.leaves) + self.bias
