"""An MLP whose first layer reads a forest's bits and the table's columns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...forest import Forest
from ...nn.forest_buffers import ForestBuffers
from ...ops import tree_linear
from .. import arguments
from .activations import HIDDEN, kernel_of
from .columns import Normalizer
from .features import Features, FeatureSettings
from .fused import BitLayer, dense_layers, serves
from .weights import Dense, Stored, Weights, by_fan_in, uniform


@dataclass
class DeepTLFArchitecture:
    hidden_sizes: Sequence[int]
    activation: str
    dropout: float
    embedding_size: int
    family: str = "deeptlf"  # or "mlp", for the Hybrid's network without trees

    def __post_init__(self) -> None:
        if not isinstance(self.hidden_sizes, list | tuple):
            raise ValueError(f"hidden_sizes must be a tuple of integers, got {self.hidden_sizes!r}")
        self.hidden_sizes = [arguments.whole("hidden_sizes", n, 1) for n in self.hidden_sizes]
        self.activation = arguments.choice("activation", self.activation, HIDDEN)
        self.dropout = arguments.real("dropout", self.dropout, 0, 1)
        self.embedding_size = arguments.whole("embedding_size", self.embedding_size, 1)

    def load(self, stored: Stored, normalizer: Normalizer, n_outputs: int) -> DeepTLFNetwork:
        forest = stored.forest("bits.forest")
        means, scales = (stored.reals(name, forest.n_nodes) for name in ("bit_means", "bit_scales"))
        features, bits = FeatureSettings.read(stored, normalizer), Bits(forest, means, scales)
        return DeepTLFNetwork(DeepTLFSettings(self, n_outputs, features, bits), stored)


class Bits(NamedTuple):
    """The network reads `(bit - means) * scales` for each node of `forest`."""

    forest: Forest
    means: Tensor
    scales: Tensor

    @classmethod
    def plain(cls, forest: Forest) -> Bits:
        return cls(forest, torch.zeros(forest.n_nodes), torch.ones(forest.n_nodes))

    @classmethod
    def none(cls) -> Bits:
        return cls.plain(Forest.from_arrays([], [], []))


class DeepTLFSettings(NamedTuple):
    architecture: DeepTLFArchitecture
    n_outputs: int
    features: FeatureSettings
    bits: Bits


class BitWeights(torch.nn.Module):
    """A forest, and a row of weights for each of its nodes."""

    def __init__(self, forest: Forest, width: int, weights: Weights) -> None:
        super().__init__()
        self.forest = ForestBuffers(forest)
        shape = (forest.n_nodes, width)
        self.weight = weights.parameter("weight", shape, by_fan_in(forest.n_nodes))


class DeepTLFNetwork(torch.nn.Module):
    bit_means: Tensor
    bit_scales: Tensor

    def __init__(self, settings: DeepTLFSettings, weights: Weights) -> None:
        super().__init__()
        architecture, n_outputs, features, bits = settings
        sizes = [*architecture.hidden_sizes, n_outputs]
        self.activation = HIDDEN[architecture.activation].function
        self.dropout = architecture.dropout
        self.bits = BitWeights(bits.forest, sizes[0], weights.under("bits"))
        self.register_buffer("bit_means", bits.means)
        self.register_buffer("bit_scales", bits.scales)
        self.features = Features(features, architecture.embedding_size, weights.under("features"))
        width = self.features.width
        self.column_weight = weights.parameter("column_weight", (width, sizes[0]), by_fan_in(width))
        self.bias = weights.parameter("bias", (sizes[0],), uniform(-0.1, 0.1))
        self.layers = torch.nn.ModuleList(
            Dense(inputs, outputs, weights.under(f"layers.{k}"))
            for k, (inputs, outputs) in enumerate(itertools.pairwise(sizes))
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
        hidden: Tensor = self.bias
        if len(self.bit_means):
            bits = (self.bits.forest.get(), self.bit_means, self.bit_scales)
            first = BitLayer.apply if fused else _bit_layer
            hidden = first(x, *bits, self.bits.weight, hidden)
        features = self.features(dense, codes, fused)
        dropouts = [self.dropout * (self.training and k < 2) for k in range(len(self.layers))]
        if fused and (kernel := kernel_of(self.activation, HIDDEN)) is not None:
            layers: list[Any] = [(self.column_weight, hidden)]
            layers += [(layer.weight, layer.bias) for layer in self.layers]
            return dense_layers(features, layers, kernel, dropouts, generator)
        hidden = hidden.addmm(features, self.column_weight)
        for layer, dropout in zip(self.layers, dropouts, strict=True):
            hidden = self.activation(hidden)
            hidden = layer(_dropout(hidden, dropout, generator) if dropout else hidden)
        return hidden


def _bit_layer(
    x: Tensor, forest: Forest, means: Tensor, scales: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Scaling and centring move into the weights, so the bits are still never formed."""
    weight = weight * scales[:, None]
    return tree_linear(x, forest, weight, bias - means @ weight)


def _dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """`F.dropout` can draw from no generator but the global one."""
    noise = torch.rand(x.shape, generator=generator, device=x.device)
    return x * (noise >= rate) / (1 - rate)
