"""What each network's `forward` does to a row, as steps. A change to one needs a change here.

Whatever depends on the weights alone is worked out now, in float64. Linear maps on either side of a
layer, such as a column's scale or a member's share, move into its weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..networks.activations import HIDDEN, kernel_of
from ..networks.booster import HardBooster
from ..networks.columns import Normalizer
from ..networks.committee import Committee
from ..networks.deeptlf import DeepTLFNetwork
from ..networks.features import Features
from ..networks.monotone import BENDS, Monotone
from ..networks.neurotree import NeuroTreeNetwork
from .builder import Builder, NoProgram, Span, require

# Rows in a block. A network's is a whole number of each step's tiles, and stays in the L2 cache.
# `hard_forest` lays its trees out anew for each block, which takes as long as some hundred rows.
_NETWORK_ROWS, _FOREST_ROWS = 384, 4096


class ScaledSpan(NamedTuple):
    """Stands for `span[:, places] * scale + shift`."""

    span: Span
    places: Tensor
    scale: Tensor
    shift: Tensor

    @classmethod
    def plain(cls, span: Span) -> ScaledSpan:
        zeros = torch.zeros(span.width, dtype=torch.float64)
        return cls(span, torch.arange(span.width), zeros + 1, zeros)

    def layer(self, weight: Tensor, bias: Tensor) -> tuple[Span, Tensor, Tensor]:
        """`self @ weight + bias`, as a layer on the span."""
        require(len(weight) == self.span.width)
        moved = (weight * self.scale[:, None])[self.places.argsort()]
        return self.span, moved, bias + self.shift @ weight


class Normalized(NamedTuple):
    """What a `Normalizer` gives the members."""

    normalizer: Normalizer
    dense: ScaledSpan


def lower(b: Builder, committee: Committee) -> None:
    normalizer = committee.normalizer
    members = list(zip(committee.members, committee.weights.tolist(), strict=True))
    if networks := [pair for pair in members if type(pair[0]) is not HardBooster]:
        with b.one_pass(_NETWORK_ROWS) as out:
            inputs = _normalize(b, normalizer)
            for member, share in networks:
                _add_member(b, member, inputs, share, out)
    for member, share in members:
        if type(member) is HardBooster:
            with b.one_pass(_FOREST_ROWS) as out:
                source, forest = _with_means(b, member, normalizer), member.forest.get()
                b.add_hard_forest(source, forest, share * member.leaves, member.tree_output, out)
                b.add_constant(share * member.bias, out)


def _add_member(b: Builder, member: Any, inputs: Normalized, share: float, out: Span) -> None:
    require(type(member) in _MEMBERS)
    with b.scope():
        _MEMBERS[type(member)](b, member, inputs, share, out)


def _normalize(b: Builder, n: Normalizer) -> Normalized:
    dense = ScaledSpan.plain(b.buffer(len(n.numbers) + len(n.flag_columns)))
    numbers, flags = dense.span.split(len(n.numbers), len(n.flag_columns))
    b.scores(n.numbers, n.knots, n.scores, numbers)
    # Until they are centred, most flags are zero, and cost nothing.
    b.flags(n.flag_columns, n.flag_codes, n.flag_means.where(n.flag_codes >= 0, 1), flags)
    dense.shift[numbers.width :] = -n.flag_means
    return Normalized(n, dense)


def _features(b: Builder, features: Features, inputs: Normalized) -> ScaledSpan:
    normalizer, dense = inputs
    curved = features.curved
    n_embedded, means = len(normalizer.embedded), features.label_means.means
    n_waves = 0 if curved is None else features.wave_weight.shape[:2].numel()
    widths = (dense.span.width, n_embedded * features.weight.shape[1], n_waves)
    out = ScaledSpan.plain(b.buffer(features.width))
    own, embeddings, waves, label_means = out.span.split(*widths, n_embedded * means.shape[1])

    b.copy(dense.span, own)
    out.shift[: own.width] = dense.shift
    b.look_up(normalizer.embedded, normalizer.embedded_sizes, features.weight, embeddings)
    b.look_up(normalizer.embedded, normalizer.embedded_sizes, means, label_means)
    if curved is not None:
        require(not dense.shift[curved].any())
        phase, rate = features.wave_bias[..., 0], 2 * math.pi * features.wave_scale[..., 0]
        b.waves(dense.span, curved, phase, rate, features.wave_weight, waves)
        places = out.places[waves.first : label_means.first]
        places.copy_(places.view(-1, len(curved)).T.flatten().clone())
    if features.importance is not None:
        out.scale[: label_means.first] = features.scales()
        out.shift.mul_(out.scale)
    return out


def _deeptlf(
    b: Builder, network: DeepTLFNetwork, inputs: Normalized, share: float, out: Span
) -> None:
    if (activation := kernel_of(network.activation, HIDDEN)) is None:
        raise NoProgram
    hidden = _features(b, network.features, inputs)
    bits = network.bits.weight * network.bit_scales[:, None]
    weight: Tensor = network.column_weight
    bias = network.bias - network.bit_means @ bits
    span = b.tree_linear(network.bits.forest.get(), bits)
    layer: Any
    for depth, layer in enumerate(network.layers):
        span = b.buffer(len(bias)) if depth else span
        b.dense(*hidden.layer(weight, bias), span, add=not depth, activation=activation)
        hidden, weight, bias = ScaledSpan.plain(span), layer.weight.T, layer.bias
    if not network.layers:
        b.add(span, share, out)
    b.dense(*hidden.layer(share * weight, share * bias), out, add=True)


def _neurotree(
    b: Builder, network: NeuroTreeNetwork, inputs: Normalized, share: float, out: Span
) -> None:
    hidden = _features(b, network.features, inputs)
    if not hidden.span.width:
        hidden = ScaledSpan.plain(b.zeros(1))
    if type(network.head) is torch.nn.Identity and len(network.layers) == 1:
        return _add_trees(b, network.layers[0], hidden, share, out)
    head: Any = network.head
    for depth, layer in enumerate(network.layers):
        total = b.zeros(head.weight.shape[1])
        if depth:
            b.copy(hidden.span, total)
        _add_trees(b, layer, hidden, 1.0, total)
        hidden = ScaledSpan.plain(total)
    b.dense(*hidden.layer(share * head.weight.T, share * head.bias), out, add=True)


def _add_trees(b: Builder, layer: Any, source: ScaledSpan, share: float, out: Span) -> None:
    weight, bias, leaves = layer.effective()
    span, moved, shifted = source.layer(weight.flatten(0, 1).T, bias.flatten())
    gates = moved.T.reshape(weight.shape), shifted.view(bias.shape)
    b.add_soft_trees(span, *gates, leaves * (share / len(leaves)), out)


def _with_means(b: Builder, booster: HardBooster, n: Normalizer) -> Span:
    means = booster.label_means.means
    if not len(n.embedded):
        return b.x
    source = b.buffer(b.x.width + len(n.embedded) * means.shape[1])
    own, label_means = source.split(b.x.width, source.width - b.x.width)
    b.copy(b.x, own)
    b.look_up(n.embedded, n.embedded_sizes, means.float(), label_means)
    return source


def _monotone(b: Builder, member: Monotone, inputs: Normalized, share: float, out: Span) -> None:
    weight, bias, bends = member.effective()
    hidden = b.tree_linear(member.forest.get(), weight)
    b.add_constant(bias, hidden)
    _add_member(b, member.network, inputs, 1.0, hidden)
    _, up, down = hidden.split(out.width, BENDS // 2, BENDS // 2)
    b.clamp(0, math.inf, up)
    b.clamp(-math.inf, 0, down)
    weight = share * torch.cat([torch.eye(out.width, dtype=bends.dtype), bends])
    b.dense(hidden, weight, bends.new_zeros(out.width), out, add=True)


_MEMBERS: dict[type, Callable[[Builder, Any, Normalized, float, Span], None]] = {
    DeepTLFNetwork: _deeptlf,
    NeuroTreeNetwork: _neurotree,
    Monotone: _monotone,
}
