"""`feature_importances_`: how far the loss rises when a column's cells come from other rows.

Members are tried on rows that they never saw, so what they only memorised earns nothing. What is
derived from a column moves with it.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..tables.schema import CELLS_AT_ONCE
from ..training.batches import chunk_rows
from .folds import Fold
from .members import Member

# More columns than this are tried in sets, and the quarter that matter most are split for more.
_MOST_SETS, _PARTS = 128, 8
# A rise of so many standard errors counts by half. Chance alone would add up over many columns.
_DOUBT = 2


def importances(weights: Mapping[Member, float]) -> np.ndarray:
    """A share for each of the reader's columns. They are equal if no column shows an effect."""
    folds, rng = dict.fromkeys(member.fold for member in weights), np.random.default_rng(0)
    gains = np.zeros(len(next(iter(folds)).design.reader.names))
    sets = np.array_split(np.arange(len(gains)), min(len(gains), _MOST_SETS))
    while sets:
        rises = np.hstack([_rises(fold, weights, sets, rng) for fold in folds])
        total, chance = rises.sum(1).clip(0), np.square(rises).sum(1)
        found = total**3 / (total**2 + _DOUBT**2 * chance + 1e-300) / rises.shape[1]
        for columns, gain in zip(sets, found, strict=True):
            gains[columns] = gain / len(columns)
        moving = [sets[k] for k in np.argsort(-chance)[: _MOST_SETS // 4] if len(sets[k]) > 1]
        sets = [part for each in moving for part in np.array_split(each, min(len(each), _PARTS))]
    return gains / gains.sum() if gains.any() else np.full(len(gains), 1 / len(gains))


def _rises(
    fold: Fold,
    weights: Mapping[Member, float],
    sets: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    """`[sets, rows]`: the change in the weighted loss of a sample of the fold's rows."""
    data, reader, normalizer = fold.data, fold.design.reader, fold.design.normalizer
    known = fold.validation_rows if len(fold.validation_rows) else fold.rows
    chosen = rng.permutation(known)[: fold.n_shuffled // len(sets)]
    rows, x = data.take(chosen), data.take(np.roll(chosen, 1)).inputs[0]
    if data.splitting.refit:
        # A trend does not show within one block of time. Labels stay, or old ones would differ
        # from new ones merely by having been trained on.
        labelled = torch.tensor(reader.n_labels, device=x.device) > 0
        x = x.where(labelled, data.take(rng.choice(data.rows, len(x))).inputs[0])

    # The last line is for the rows as they are.
    owner, moved = np.full(len(reader.names), -1), np.zeros((len(sets) + 1, x.shape[1]), bool)
    for k, columns in enumerate(sets):
        owner[columns] = k
    for j, sources in enumerate(reader.sources):
        moved[owner[np.ravel(sources)], j] = True
    moved[-1] = False
    # Each of a network's inputs is made from one column, so no mix need be normalised again.
    mask, others = torch.from_numpy(moved).to(x.device), (x, *normalizer(x))
    dense = torch.cat([normalizer.numbers, normalizer.flag_columns])
    masks = mask, mask[:, dense], mask[:, normalizer.embedded]

    own = {member: weight for member, weight in weights.items() if member.fold is fold}
    blend, losses = torch.tensor([*own.values()], dtype=torch.float64, device="cpu"), []
    blend *= sum(weights.values()) / blend.sum()
    size = min(chunk_rows(fold.design.target.n_outputs), CELLS_AT_ONCE // x.shape[1])
    for places in torch.arange(len(mask) * len(x), device=x.device).split(size):
        row, line = places % len(x), places // len(x)
        batch = rows.take(row)
        for part, other, where in zip(batch.inputs, others, masks, strict=True):
            torch.where(where[line], other[row], part, out=part)
        if data.combined:  # anew, or a column of noise would earn what its partners do
            mixed = batch.inputs[0]
            made = np.hstack(data.combined.columns(mixed.numpy(force=True)))
            mixed[:, -made.shape[1] :] = torch.from_numpy(made)
            batch = batch._replace(inputs=(mixed, normalizer(mixed)[0], batch.inputs[2]))
        outputs = torch.stack([data.outputs(member.network, batch) for member in own], dim=2)
        batch = batch.outcome_on_cpu()
        losses.append(
            (data.objective(outputs.cpu().double() @ blend, batch) * batch.weight).mean(1)
        )
    found = torch.cat(losses).view(len(mask), -1).numpy(force=True)
    return np.nan_to_num(found[:-1] - found[-1], posinf=0, neginf=0)
