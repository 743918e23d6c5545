"""From a table's columns, as numbers and codes with gaps, to what a dense layer can take."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from .weights import Stored

_KNOTS = 64
_SAMPLE_ROWS = 100_000
# The share of rows below each knot. Even steps of the score keep detail in the tails.
KNOT_RANKS = ndtr(np.linspace(-3, 3, _KNOTS))


class Normalizer(torch.nn.Module):
    """Maps `x[B, F]` to `dense[B, width]` and `codes[B, n_embedded]`. It has nothing to train.

    `dense` has each number's normal score (0 for a gap), a flag for each numeric column that had
    gaps, and the categories with few labels, one-hot. `codes` are rows of one embedding table, for
    the other categories; each has a row for its gaps.
    """

    numbers: Tensor
    knots: Tensor
    scores: Tensor
    flag_columns: Tensor
    flag_codes: Tensor
    flag_means: Tensor
    embedded: Tensor
    embedded_sizes: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name in Normalizer.__annotations__:
            self.register_buffer(name, buffers[name])

    @classmethod
    def fit(
        cls, x: Tensor, n_labels: Sequence[int], max_one_hot: int, unread: Collection[int] = ()
    ) -> Normalizer:
        """`n_labels` is each column's number of codes, or 0 for a number.

        Of the numbers in the columns `unread`, it shows only whether they are gaps.
        """
        numbers, knots, scores, embedded = [], [], [], []
        flags: list[tuple[int, int]] = []
        for j, n in enumerate(n_labels):
            present = x[:, j][~x[:, j].isnan()]
            if n > max_one_hot:
                embedded.append(j)
                continue
            if 0 < len(present) < len(x):
                flags.append((j, -1))
            if n:
                # Of one or two labels, the first says nothing more.
                flags += [(j, code) for code in range(0 if n > 2 else 1, n)]
            elif j not in unread and len(present) and present.min() < present.max():
                numbers.append(j)
                knot, score = _normal_scores(present)
                knots.append(knot)
                scores.append(score)
        means = [
            float((x[:, j] == k if k >= 0 else x[:, j].isnan()).float().mean()) for j, k in flags
        ]
        return cls(
            numbers=torch.tensor(numbers, dtype=torch.int64),
            knots=torch.stack(knots) if knots else torch.empty(0, _KNOTS),
            scores=torch.stack(scores) if scores else torch.empty(0, _KNOTS),
            flag_columns=torch.tensor([j for j, _ in flags], dtype=torch.int64),
            flag_codes=torch.tensor([code for _, code in flags], dtype=torch.int64),
            flag_means=torch.tensor(means, dtype=torch.float32),
            embedded=torch.tensor(embedded, dtype=torch.int64),
            embedded_sizes=torch.tensor([n_labels[j] for j in embedded], dtype=torch.int64),
        )

    @classmethod
    def load(cls, stored: Stored) -> Normalizer:
        numbers, flags, embedded = map(stored.integers, ("numbers", "flag_columns", "embedded"))
        sizes = stored.integers("embedded_sizes", len(embedded))
        if ((sizes < 0) | (sizes >= 2**31)).any():
            raise ValueError("a column's number of labels is out of range")
        return cls(
            numbers=numbers,
            knots=stored.reals("knots", len(numbers), _KNOTS),
            scores=stored.reals("scores", len(numbers), _KNOTS),
            flag_columns=flags,
            flag_codes=stored.integers("flag_codes", len(flags)),
            flag_means=stored.reals("flag_means", len(flags)),
            embedded=embedded,
            embedded_sizes=sizes,
        )

    @property
    def n_codes(self) -> int:
        return int((self.embedded_sizes + 1).sum())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        value = _bounded(x[:, self.numbers]).to(self.knots.dtype).T.contiguous()
        right = torch.searchsorted(self.knots, value).clamp(1, self.knots.shape[1] - 1)
        low, high = self.knots.gather(1, right - 1), self.knots.gather(1, right)
        # Tied knots have one score, so any share will do that keeps the gradient finite.
        share = ((value - low) / (high - low).where(high > low, 1)).nan_to_num(0).clamp(0, 1)
        score = self.scores.gather(1, right - 1).lerp(self.scores.gather(1, right), share)
        score = score.masked_fill(value.isnan(), 0).T

        cell = x[:, self.flag_columns]
        gap = cell.isnan()
        flags = (cell == self.flag_codes).to(score.dtype) - self.flag_means
        # An unknown label counts as the average label.
        flags = torch.where(
            self.flag_codes < 0, gap.to(score.dtype) - self.flag_means, flags * ~gap
        )

        code, sizes = x[:, self.embedded], self.embedded_sizes
        known = (code >= 0) & (code < sizes)
        first = (sizes + 1).cumsum(0) - sizes
        return torch.cat([score, flags], dim=1), first + code.where(known, -1).long()


def _bounded(x: Tensor) -> Tensor:
    return x.clamp(-1e37, 1e37)


def _normal_scores(values: Tensor) -> tuple[Tensor, Tensor]:
    """Quantiles of `values`, and their scores. Between quantiles the score is linear."""
    ordered = _bounded(values).float().sort().values
    n = len(ordered)
    knots = ordered[(KNOT_RANKS * n).astype(int)]
    knots[0], knots[-1] = ordered[0], ordered[-1]

    def score(points: Tensor) -> Tensor:
        middle = torch.searchsorted(ordered, points) + torch.searchsorted(
            ordered, points, right=True
        )
        return torch.special.ndtri(middle.double() / (2 * n))

    # Ties pull the scores together; rescaling is capped so that a rare value stays in range.
    sample = score(ordered[:: n // _SAMPLE_ROWS + 1].contiguous())
    return knots, ((score(knots) - sample.mean()) / sample.std().clamp(min=0.7)).float()
