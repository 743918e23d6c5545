"""The networks inside the estimators.

Each takes `(x, dense, codes)`: the table's tensor, and what a `Normalizer` makes of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..forest import Forest
from ..ops import neurotree
from .columns import Embeddings, Normalizer
from .neurotree import NeuroTree
from .tree_linear import TreeLinear

GATE_ACTIVATIONS = {"identity": torch.positive, "tanh": torch.tanh, "hardtanh": F.hardtanh}


class Committee(torch.nn.Module):
    """The weighted sum of several networks' outputs, by default their mean, from `x` alone."""

    weights: Tensor

    def __init__(
        self,
        normalizer: Normalizer,
        members: Iterable[torch.nn.Module],
        weights: Sequence[float] | Tensor | None = None,
    ) -> None:
        super().__init__()
        self.normalizer = normalizer
        self.members = torch.nn.ModuleList(members)
        count = len(self.members)
        shares = [1 / count] * count if weights is None else weights
        self.register_buffer("weights", torch.as_tensor(shares, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        dense, codes = self.normalizer(x)
        outputs = torch.stack([member(x, dense, codes) for member in self.members], dim=2)
        return (outputs * self.weights).sum(2)


class DeepTLFNetwork(torch.nn.Module):
    """An MLP whose first layer reads the forest's bits, and the columns beside them."""

    bit_means: Tensor

    def __init__(
        self,
        normalizer: Normalizer,
        n_outputs: int,
        *,
        forest: Forest,
        bit_means: Tensor,
        hidden_sizes: Sequence[int],
        dropout: float,
        embedding_size: int,
    ) -> None:
        super().__init__()
        sizes = [*hidden_sizes, n_outputs]
        self.dropout = dropout
        self.bits = TreeLinear(forest, sizes[0])
        self.register_buffer("bit_means", bit_means.clone())
        self.embeddings = Embeddings(normalizer, embedding_size)
        bound = max(self.embeddings.width, 1) ** -0.5
        weight = torch.empty(self.embeddings.width, sizes[0]).uniform_(-bound, bound)
        self.column_weight = torch.nn.Parameter(weight)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*io) for io in itertools.pairwise(sizes))

    def forward(
        self, x: Tensor, dense: Tensor, codes: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        # Centring the bits only shifts the bias, so the bits are still never formed.
        hidden = self.bits(x) - self.bit_means @ self.bits.weight
        hidden = hidden.addmm(self.embeddings(dense, codes), self.column_weight)
        for depth, layer in enumerate(self.layers):
            hidden = F.silu(hidden)
            if self.training and self.dropout and depth < 2:
                # F.dropout would draw from the caller's global generator.
                keep = 1 - self.dropout
                mask = torch.empty_like(hidden).bernoulli_(keep, generator=generator)
                hidden = hidden * mask.div_(keep)
            hidden = layer(hidden)
        return hidden


class ScaledNeuroTree(NeuroTree):
    """Soft trees whose gate weights pass through an activation, then get a learned L1 norm.

    Sharing a fixed norm makes a gate's weights compete, so that it comes to read few columns.
    """

    def __init__(
        self, width: int, n_outputs: int, n_trees: int, depth: int, oblivious: bool, activation: str
    ) -> None:
        super().__init__(width, n_outputs, n_trees, depth, oblivious)
        self.activation = GATE_ACTIVATIONS[activation]
        self.scale = torch.nn.Parameter(torch.zeros_like(self.bias))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.activation(self.weight)
        scale = 4 * self.scale.exp()
        weight = weight * (scale / (weight.abs().sum(2) + 1e-8))[:, :, None]
        return neurotree(x, weight, self.bias * scale, self.leaves * 4)


class NeuroTreeNetwork(torch.nn.Module):
    """One layer of soft trees; or a stack of them, with skip connections and a dense head."""

    def __init__(
        self,
        normalizer: Normalizer,
        n_outputs: int,
        *,
        n_trees: int,
        depth: int,
        oblivious: bool,
        n_layers: int,
        hidden_size: int,
        gate_activation: str,
        embedding_size: int,
    ) -> None:
        super().__init__()
        self.embeddings = Embeddings(normalizer, embedding_size)
        stacked = n_layers > 1
        sizes = [max(self.embeddings.width, 1), *[hidden_size if stacked else n_outputs] * n_layers]
        self.layers = torch.nn.ModuleList(
            ScaledNeuroTree(*io, n_trees, depth, oblivious, gate_activation)
            for io in itertools.pairwise(sizes)
        )
        self.head = torch.nn.Linear(hidden_size, n_outputs) if stacked else torch.nn.Identity()

    def forward(
        self, x: Tensor, dense: Tensor, codes: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        hidden = self.embeddings(dense, codes)
        if not self.embeddings.width:  # every column was constant or empty
            hidden = F.pad(hidden, (0, 1))
        first, *others = self.layers
        hidden = first(hidden)
        for layer in others:
            hidden = hidden + layer(hidden)
        return self.head(hidden)
