"""A booster with fixed sigmoid gates, on the columns of x and then their label means."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..forest import Forest
from ..nn.forest_buffers import ForestBuffers
from ..ops import soft_forest
from .columns import Normalizer
from .features import LabelMeans, Means
from .weights import Stored


@dataclass
class BoosterArchitecture:
    family: str = "booster"

    def load(self, stored: Stored, normalizer: Normalizer, n_outputs: int) -> SoftBooster:
        forest = stored.forest("forest")
        settings = BoosterSettings(
            forest,
            Means.read(stored, normalizer),
            threshold=stored.reals("threshold", forest.n_nodes),
            sharpness=stored.reals("sharpness", forest.n_nodes),
            leaves=stored.reals("leaves", forest.n_leaves, n_outputs),
            bias=stored.reals("bias", n_outputs),
        )
        return SoftBooster(settings)


class BoosterSettings(NamedTuple):
    forest: Forest
    means: Means
    threshold: Tensor
    sharpness: Tensor
    leaves: Tensor
    bias: Tensor


class SoftBooster(torch.nn.Module):
    threshold: Tensor
    sharpness: Tensor
    leaves: Tensor
    bias: Tensor

    def __init__(self, settings: BoosterSettings) -> None:
        super().__init__()
        self.forest = ForestBuffers(settings.forest)
        self.label_means = LabelMeans(settings.means)
        for name in SoftBooster.__annotations__:
            self.register_buffer(name, getattr(settings, name))

    def forward(self, x: Tensor, dense: Tensor, codes: Tensor) -> Tensor:
        x = torch.cat([x, self.label_means(codes).to(x.dtype)], dim=1)
        forest = self.forest.get()
        return soft_forest(x, forest, self.threshold, self.sharpness, self.leaves) + self.bias
