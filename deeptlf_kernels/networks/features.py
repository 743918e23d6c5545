"""What a network's first dense layer reads: a `Normalizer`'s output, and what is learned of it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .columns import Normalizer

# How much faster than the other weights a column's log-scale moves.
_SCALE_PACE = 5
_WAVES, _WAVE_OUTPUTS = 8, 4


def row_groups(x: Tensor, count: int) -> Tensor:
    """A number below `count` that depends only on the row's values, whatever its batch."""
    bits = x.float().nan_to_num().view(torch.int32).long()
    odd = torch.arange(1, 2 * x.shape[1], 2, device=x.device)
    return (bits * odd).sum(1) % 1_000_003 % count


class LabelMeans(torch.nn.Module):
    """The target's mean at each code of a `Normalizer`, `[B, n_embedded * outputs]`.

    A mean that includes a row's own target would be trusted too much. So in training, a row reads
    `held_out[g]`, which was made without the rows of its group g.
    """

    means: Tensor
    held_out: Tensor

    def __init__(self, means: Tensor, held_out: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("means", means)
        held_out = means[None] if held_out is None else held_out
        self.register_buffer("held_out", held_out, persistent=False)

    def forward(self, x: Tensor, codes: Tensor) -> Tensor:
        if self.training:
            return self.held_out[row_groups(x, len(self.held_out))[:, None], codes].flatten(1)
        return torch.embedding(self.means, codes).flatten(1)


class Features(torch.nn.Module):
    """Dense columns, embeddings, label means, and learned curves of some numbers.

    `state` has `label_means.means`, and may have:

    - `importance[F]`, a first scale for each column of x, which training then adjusts;
    - `curved`, the dense columns that also pass through a mix of sines of learned frequencies.
    """

    importance: Tensor | None
    curved: Tensor | None
    sources: Tensor

    def __init__(self, normalizer: Normalizer, size: int, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        means = state["label_means.means"]
        self.label_means = LabelMeans(means, state.get("label_means.held_out"))
        # From zero, a label that is never trained stays neutral, and a rare one nearly so.
        self.weight = torch.nn.Parameter(torch.zeros(len(means), size))
        self.register_buffer("importance", state.get("importance"))
        curved = state.get("curved", ())
        self.register_buffer("curved", state["curved"] if len(curved) else None)

        sources = [normalizer.numbers, normalizer.flag_columns]
        sources.append(normalizer.embedded.repeat_interleave(size))
        if self.curved is not None:
            count = len(self.curved)
            self.wave_scale = torch.nn.Parameter(0.1 * torch.randn(count, _WAVES, 1))
            self.wave_bias = torch.nn.Parameter(2 * math.pi * torch.rand(count, _WAVES, 1))
            self.wave_weight = torch.nn.Parameter(0.75 * torch.randn(count, _WAVE_OUTPUTS, _WAVES))
            curved = self.curved.to(normalizer.numbers.device)
            sources.append(normalizer.numbers[curved].repeat_interleave(_WAVE_OUTPUTS))
        self.register_buffer("sources", torch.cat(sources), persistent=False)
        if self.importance is not None:
            self.scale = torch.nn.Parameter(torch.zeros(len(self.importance)))
        self.width = len(self.sources) + means.shape[1] * len(normalizer.embedded)

    def forward(self, x: Tensor, dense: Tensor, codes: Tensor) -> Tensor:
        parts = [dense]
        if codes.shape[1]:
            parts.append(torch.embedding(self.weight, codes).flatten(1))
        if self.curved is not None:
            numbers = dense.T[self.curved][:, None]
            waves = self.wave_bias.addcmul(2 * math.pi * self.wave_scale, numbers).sin()
            parts.append(self.wave_weight.bmm(waves).flatten(0, 1).T)
        out = torch.cat(parts, dim=1)
        if self.importance is not None:
            out = out * (self.importance * (_SCALE_PACE * self.scale).exp())[self.sources]
        return torch.cat([out, self.label_means(x, codes)], dim=1) if codes.shape[1] else out
