"""One layer of soft trees; or a stack of them, with skip connections and a dense head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...ops import neurotree
from ...ops.checks import MAX_DEPTH
from .. import arguments
from .activations import GATE, kernel_of
from .columns import Normalizer
from .features import Features, FeatureSettings
from .fused import serves, soft_trees
from .weights import Dense, Stored, Weights, normal, uniform, zeros

# A gate's first L1 norm; and a factor on leaves, whose mean over trees would move too slowly.
_GATE_NORM, _LEAF_SCALE = 3.5, 12


@dataclass
class NeuroTreeArchitecture:
    n_trees: int
    depth: int
    oblivious: bool
    n_layers: int
    hidden_size: int
    gate_activation: str
    embedding_size: int
    family: str = "neurotree"

    def __post_init__(self) -> None:
        for name in ("n_trees", "n_layers", "hidden_size", "embedding_size"):
            setattr(self, name, arguments.whole(name, getattr(self, name), 1))
        self.depth = arguments.whole("depth", self.depth, 1, MAX_DEPTH)
        self.oblivious = arguments.flag("oblivious", self.oblivious)
        arguments.choice("gate_activation", self.gate_activation, GATE)

    def load(self, stored: Stored, normalizer: Normalizer, n_outputs: int) -> NeuroTreeNetwork:
        features = FeatureSettings.read(stored, normalizer)
        return NeuroTreeNetwork(NeuroTreeSettings(self, n_outputs, features), stored)


class NeuroTreeSettings(NamedTuple):
    architecture: NeuroTreeArchitecture
    n_outputs: int
    features: FeatureSettings


class ScaledNeuroTree(torch.nn.Module):
    """Soft trees whose gate weights pass through an activation, then get a learned L1 norm.

    Sharing a fixed norm makes a gate's weights compete, and squaring them (with their signs) widens
    the leader's advantage, so that a gate comes to read few columns.
    """

    def __init__(
        self, architecture: NeuroTreeArchitecture, inputs: int, outputs: int, weights: Weights
    ) -> None:
        super().__init__()
        n_trees, n_leaves = architecture.n_trees, 2**architecture.depth
        gates = (n_trees, architecture.depth if architecture.oblivious else n_leaves - 1)
        self.activation = GATE[architecture.gate_activation].function
        self.weight = weights.parameter("weight", (*gates, inputs), normal(inputs**-0.5))
        self.bias = weights.parameter("bias", gates, uniform(-0.5, 0.5))
        self.leaves = weights.parameter("leaves", (n_trees, n_leaves, outputs), normal(0.1))
        self.scale = weights.parameter("scale", gates, zeros)

    def effective(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weight, bias and leaves of `neurotree`."""
        weight = self.activation(self.weight)
        scale = _GATE_NORM * self.scale.exp()
        weight = weight * weight.abs() * (scale / (weight.square().sum(2) + 1e-12))[:, :, None]
        return weight, self.bias * scale, self.leaves * _LEAF_SCALE

    def forward(self, x: Tensor, fused: bool = False) -> Tensor:
        if fused and (kernel := kernel_of(self.activation, GATE)) is not None:
            norm, leaves = _GATE_NORM * self.scale.exp(), self.leaves * _LEAF_SCALE
            return soft_trees(x, self.weight, self.bias, norm, leaves, kernel)
        return neurotree(x, *self.effective())


class NeuroTreeNetwork(torch.nn.Module):
    def __init__(self, settings: NeuroTreeSettings, weights: Weights) -> None:
        super().__init__()
        architecture, n_outputs, features = settings
        self.features = Features(features, architecture.embedding_size, weights.under("features"))
        stacked = architecture.n_layers > 1
        width = architecture.hidden_size if stacked else n_outputs
        inputs = [max(self.features.width, 1), *[width] * (architecture.n_layers - 1)]
        self.layers = torch.nn.ModuleList(
            ScaledNeuroTree(architecture, size, width, weights.under(f"layers.{k}"))
            for k, size in enumerate(inputs)
        )
        self.head = (
            Dense(width, n_outputs, weights.under("head")) if stacked else torch.nn.Identity()
        )

    def forward(
        self,
        x: Tensor,
        dense: Tensor,
        codes: Tensor,
        generator: torch.Generator | None = None,
        fused: bool = False,
    ) -> Tensor:
        fused = fused and serves(dense)
        hidden = self.features(dense, codes, fused)
        if not self.features.width:  # every column was constant or empty
            hidden = F.pad(hidden, (0, 1))
        first, *others = self.layers
        hidden = first(hidden, fused)
        for layer in others:
            hidden = hidden + layer(hidden, fused)
        return self.head(hidden)
