"""The networks inside the estimators.

Each takes `(x, dense, codes)`: the table's tensor, and what a `Normalizer` makes of it. Each is
built from a `state`: the tensors that are settled before training, named as in its `state_dict`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ..forest import Forest
from ..nn.forest_buffers import ForestBuffers
from ..nn.neurotree import NeuroTree
from ..nn.tree_linear import TreeLinear
from ..ops import neurotree, tree_linear
from ..ops.soft_forest import soft_forest
from .columns import Normalizer
from .features import Features, LabelMeans

ACTIVATIONS = {"relu": F.relu, "swish": F.silu}
GATE_ACTIVATIONS = {"identity": torch.positive, "tanh": torch.tanh, "hardtanh": F.hardtanh}
# A gate's first L1 norm; and a factor on leaves, whose mean over trees would move too slowly.
_GATE_NORM, _LEAF_SCALE = 3.5, 12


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


def under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in state.items()}


class DeepTLFNetwork(torch.nn.Module):
    """An MLP whose first layer reads `(bits - bit_means) * bit_scales`, and the columns."""

    bit_means: Tensor
    bit_scales: Tensor

    def __init__(
        self,
        normalizer: Normalizer,
        n_outputs: int,
        state: Mapping[str, Tensor],
        *,
        hidden_sizes: Sequence[int],
        activation: str,
        dropout: float,
        embedding_size: int,
    ) -> None:
        super().__init__()
        sizes = [*hidden_sizes, n_outputs]
        self.activation, self.dropout = ACTIVATIONS[activation], dropout
        self.bits = TreeLinear(Forest.from_state(under("bits.forest.", state)), sizes[0], False)
        self.register_buffer("bit_means", state["bit_means"])
        self.register_buffer("bit_scales", state["bit_scales"])
        self.features = Features(normalizer, embedding_size, under("features.", state))
        bound = max(self.features.width, 1) ** -0.5
        weight = torch.empty(self.features.width, sizes[0]).uniform_(-bound, bound)
        self.column_weight = torch.nn.Parameter(weight)
        self.bias = torch.nn.Parameter(torch.empty(sizes[0]).uniform_(-0.1, 0.1))
        self.layers = torch.nn.ModuleList(torch.nn.Linear(*io) for io in itertools.pairwise(sizes))

    def forward(
        self, x: Tensor, dense: Tensor, codes: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        hidden: Tensor = self.bias
        if len(self.bit_means):
            # Scaling and centring move into the weights, so the bits are still never formed.
            weight, mean = _ScaledWeight.apply(self.bits.weight, self.bit_scales, self.bit_means)
            hidden = tree_linear(x, self.bits.forest.get(), weight, hidden - mean)
        hidden = hidden.addmm(self.features(x, dense, codes), self.column_weight)
        for depth, layer in enumerate(self.layers):
            hidden = self.activation(hidden)
            if self.training and self.dropout and depth < 2:
                hidden = _dropout(hidden, self.dropout, generator)
            hidden = layer(hidden)
        return hidden


class _ScaledWeight(torch.autograd.Function):
    """The scaled weight of the bits, and its product with their means.

    Autograd would make three more tensors of this size, which cost more than `tree_linear` itself.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, scales: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(scales, means)
        weight = weight * scales[:, None]
        return weight, means @ weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_mean: Tensor) -> tuple[Tensor, None, None]:
        scales, means = ctx.saved_tensors
        # `tree_linear` made `grad` for this call alone.
        return grad.addcmul_(means[:, None], grad_mean).mul_(scales[:, None]), None, None


def _dropout(x: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    """`F.dropout` draws from the caller's generator, and once a cell; this draws once for four."""
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device)
    noise = words.random_(-(2**63), None, generator=generator).view(torch.int16)
    keep = noise[: x.numel()].view_as(x).to(x.dtype).ge_(2**16 * (rate - 0.5))
    return x * keep.div_(1 - rate)


class SoftBooster(torch.nn.Module):
    """A booster with fixed sigmoid gates, on the columns of x and then their label means."""

    threshold: Tensor
    sharpness: Tensor
    leaves: Tensor
    bias: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.forest = ForestBuffers(Forest.from_state(under("forest.", state)))
        self.label_means = LabelMeans(state["label_means.means"])
        for name in SoftBooster.__annotations__:
            self.register_buffer(name, state[name])

    def forward(self, x: Tensor, dense: Tensor, codes: Tensor) -> Tensor:
        x = torch.cat([x, self.label_means(x, codes).to(x.dtype)], dim=1)
        forest = self.forest.get()
        return soft_forest(x, forest, self.threshold, self.sharpness, self.leaves) + self.bias


class ScaledNeuroTree(NeuroTree):
    """Soft trees whose gate weights pass through an activation, then get a learned L1 norm.

    Sharing a fixed norm makes a gate's weights compete, and squaring them (with their signs) widens
    the leader's advantage, so that a gate comes to read few columns.
    """

    def __init__(
        self, width: int, n_outputs: int, n_trees: int, depth: int, oblivious: bool, activation: str
    ) -> None:
        super().__init__(width, n_outputs, n_trees, depth, oblivious)
        self.activation = GATE_ACTIVATIONS[activation]
        self.scale = torch.nn.Parameter(torch.zeros_like(self.bias))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.activation(self.weight)
        scale = _GATE_NORM * self.scale.exp()
        weight = weight * weight.abs() * (scale / (weight.square().sum(2) + 1e-12))[:, :, None]
        return neurotree(x, weight, self.bias * scale, self.leaves * _LEAF_SCALE)


class NeuroTreeNetwork(torch.nn.Module):
    """One layer of soft trees; or a stack of them, with skip connections and a dense head."""

    def __init__(
        self,
        normalizer: Normalizer,
        n_outputs: int,
        state: Mapping[str, Tensor],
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
        self.features = Features(normalizer, embedding_size, under("features.", state))
        stacked = n_layers > 1
        sizes = [max(self.features.width, 1), *[hidden_size if stacked else n_outputs] * n_layers]
        self.layers = torch.nn.ModuleList(
            ScaledNeuroTree(*io, n_trees, depth, oblivious, gate_activation)
            for io in itertools.pairwise(sizes)
        )
        self.head = torch.nn.Linear(hidden_size, n_outputs) if stacked else torch.nn.Identity()

    def forward(
        self, x: Tensor, dense: Tensor, codes: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        hidden = self.features(x, dense, codes)
        if not self.features.width:  # every column was constant or empty
            hidden = F.pad(hidden, (0, 1))
        first, *others = self.layers
        hidden = first(hidden)
        for layer in others:
            hidden = hidden + layer(hidden)
        return self.head(hidden)
