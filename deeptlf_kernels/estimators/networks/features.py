"""What a network's first dense layer reads: a `Normalizer`'s output, and what is learned of it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .columns import Normalizer
from .fused import FeatureLayer, Scaling
from .weights import Stored, Weights, normal, uniform, zeros

# How much faster than the other weights a column's log-scale moves.
_SCALE_GAIN = 5
_WAVES, _WAVE_OUTPUTS = 8, 4
MEAN_GROUPS = 8


def grouped_codes(codes: Tensor, n_codes: int, x: Tensor, blocks: Tensor | None) -> Tensor:
    """A fit's rows carry their group of `Means` in their codes, as `group * n_codes + code`.

    Without `blocks`, it depends only on the row's values, whatever its batch.
    """
    if not codes.shape[1]:
        return codes
    if blocks is None:
        bits = x.float().nan_to_num().view(torch.int32).long()
        odd = torch.arange(1, 2 * x.shape[1], 2, device=x.device)
        blocks = (bits * odd).sum(1) % 1_000_003
    return codes + blocks[:, None] % MEAN_GROUPS * n_codes


class Means(NamedTuple):
    """The target's mean at each code of a `Normalizer`.

    A mean that includes a row's own target would be trusted too much. So in training, a row reads
    `held_out[g]`, which was made without the rows of its group g.
    """

    overall: Tensor  # [codes, outputs]
    held_out: Tensor | None = None  # [groups, codes, outputs]

    @classmethod
    def read(cls, stored: Stored, normalizer: Normalizer) -> Means:
        """A checkpoint has `held_out`, and a finished model has not."""
        own = stored.under("label_means")
        means = own.reals("means", normalizer.n_codes, None)
        return cls(means, own.reals("held_out", None, *means.shape) if "held_out" in own else None)


class LabelMeans(torch.nn.Module):
    """Looks up `Means`, as `[B, n_embedded * outputs]`."""

    means: Tensor
    held_out: Tensor | None

    def __init__(self, means: Means) -> None:
        super().__init__()
        self.register_buffer("means", means.overall)
        self.register_buffer("held_out", means.held_out, persistent=False)

    def table(self) -> Tensor:
        if self.training and self.held_out is not None:
            return self.held_out.flatten(0, 1)
        return self.means

    def forward(self, codes: Tensor) -> Tensor:
        return _rows(self.table(), codes)


def _rows(table: Tensor, codes: Tensor) -> Tensor:
    """Side by side, whether or not the codes are `grouped_codes`."""
    return torch.embedding(table, codes % table.shape[0] if codes.shape[1] else codes).flatten(1)


class FeatureSettings(NamedTuple):
    normalizer: Normalizer
    means: Means
    # A first scale for each column of x, which training then adjusts.
    importance: Tensor | None = None
    # The dense columns that also pass through a mix of sines of learned frequencies.
    curved: Tensor | None = None

    @classmethod
    def read(cls, stored: Stored, normalizer: Normalizer) -> FeatureSettings:
        own = stored.under("features")
        importance = own.reals("importance", None) if "importance" in own else None
        curved = own.integers("curved") if "curved" in own else None
        return cls(normalizer, Means.read(own, normalizer), importance, curved)


class Features(torch.nn.Module):
    """Dense columns, embeddings `size` wide, label means, and learned curves of some numbers."""

    importance: Tensor | None
    curved: Tensor | None
    sources: Tensor

    def __init__(self, settings: FeatureSettings, size: int, weights: Weights) -> None:
        super().__init__()
        normalizer, means, importance, curved = settings
        self.label_means = LabelMeans(means)
        # From zero, a label that is never trained stays neutral, and a rare one nearly so.
        self.weight = weights.parameter("weight", (len(means.overall), size), zeros)
        self.register_buffer("importance", importance)
        self.register_buffer("curved", curved if curved is not None and len(curved) else None)

        sources = [normalizer.numbers, normalizer.flag_columns]
        sources.append(normalizer.embedded.repeat_interleave(size))
        if self.curved is not None:
            waves, mix = (len(self.curved), _WAVES, 1), (len(self.curved), _WAVE_OUTPUTS, _WAVES)
            self.wave_scale = weights.parameter("wave_scale", waves, normal(0.1))
            self.wave_bias = weights.parameter("wave_bias", waves, uniform(0, 2 * math.pi))
            self.wave_weight = weights.parameter("wave_weight", mix, normal(0.75))
            curved = self.curved.to(normalizer.numbers.device)
            sources.append(normalizer.numbers[curved].repeat_interleave(_WAVE_OUTPUTS))
        self.register_buffer("sources", torch.cat(sources), persistent=False)
        if importance is not None:
            self.scale = weights.parameter("scale", importance.shape, zeros)
        self.width = len(self.sources) + means.overall.shape[1] * len(normalizer.embedded)

    def scales(self) -> Tensor:
        """Of all outputs but the label means."""
        assert self.importance is not None
        return ((_SCALE_GAIN * self.scale).exp() * self.importance)[self.sources]

    def forward(self, dense: Tensor, codes: Tensor, fused: bool = False) -> Tensor:
        if fused:
            return self._fused(dense, codes)
        parts = [dense]
        if codes.shape[1]:
            parts.append(_rows(self.weight, codes))
        if self.curved is not None:
            numbers = dense.T[self.curved][:, None]
            waves = self.wave_bias.addcmul(2 * math.pi * self.wave_scale, numbers).sin()
            parts.append(self.wave_weight.bmm(waves).flatten(0, 1).T)
        out = torch.cat(parts, dim=1)
        if self.importance is not None:
            out = out * self.scales()
        return torch.cat([out, self.label_means(codes)], dim=1) if codes.shape[1] else out

    def _fused(self, dense: Tensor, codes: Tensor) -> Tensor:
        means, curved = self.label_means.table(), self.curved
        scaling = scale = None
        if self.importance is not None:
            with torch.no_grad():
                scaling, scale = Scaling(self.scales(), self.sources, _SCALE_GAIN), self.scale
        waves = (
            [] if curved is None else [curved, self.wave_scale, self.wave_bias, self.wave_weight]
        )
        return FeatureLayer.apply(dense, codes, means, scaling, scale, self.weight, *waves)
