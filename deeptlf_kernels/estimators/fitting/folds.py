"""Which rows train each network, which stop it, and what the networks of one split share."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np

from ..training.batches import Batch
from .design import TrainingSet
from .splitting import Split

T = TypeVar("T")

# Fewer validation rows than this would stop training by chance.
_LEAST_VALIDATION = 5
# Fewer groups than this in a validation set cannot be shared out by class.
_LEAST_STRATIFIED = 10
# Work that holds a value for each row and output takes a sample, beyond this many values a row and
# beyond these in all: to boost on, and to judge a finished member by.
_OUTPUTS_A_ROW, _BOOSTED_OUTPUTS, _VALIDATED_OUTPUTS = 16, 2**22, 2**19


class Fold:
    """One split of a table's rows."""

    def __init__(
        self,
        table: TrainingSet,
        rows: np.ndarray,
        validation_rows: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.table, self.design = table, table.design
        self.rows, self.validation_rows, self.rng = rows, validation_rows, rng
        self._made: dict[Hashable, Any] = {}
        self._making = threading.Lock()

    def shared(self, make: Callable[[Fold], T]) -> T:
        """`make(self)`, worked out once for all the members that ask."""
        with self._making:
            if make not in self._made:
                self._made[make] = make(self)
            return self._made[make]

    def training_sample(self) -> Batch:
        """The training rows, or with very many classes an even sample of them."""
        return self._sample(self.rows, _BOOSTED_OUTPUTS)

    def validation_sample(self) -> Batch | None:
        """Likewise the validation rows, if there are any."""
        rows = self.validation_rows
        return self._sample(rows, _VALIDATED_OUTPUTS) if len(rows) else None

    def _sample(self, rows: np.ndarray, outputs: int) -> Batch:
        count = max(outputs, _OUTPUTS_A_ROW * len(rows)) // self.design.task.width
        if count < len(rows):
            ordered = rows[self.table.batch.target[rows, 0].argsort(stable=True).numpy(force=True)]
            rows = ordered[np.linspace(0, len(rows) - 1, max(count, 1), dtype=np.int64)]
        return self.table.take(rows)


def make_folds(table: TrainingSet, fraction: float, rng: np.random.Generator) -> Iterator[Fold]:
    """Endless folds, each validating on the `eval_set`, a split of `cv`, or the next `fraction`."""
    splits: Iterator[Split]
    groups, given, _ = table.splitting
    if len(table.eval_rows):
        splits = itertools.repeat((table.rows, table.eval_rows))
    elif given:
        splits = itertools.cycle(given)
    elif groups is not None and fraction:
        splits = grouped_splits(table.strata, groups, table.rows, fraction, rng)
    else:
        splits = rotating_splits(table.strata, table.rows, fraction, rng)
    return (Fold(table, *split, branch(rng)) for split in splits)


def branch(rng: np.random.Generator) -> np.random.Generator:
    """A generator for one task, so that the order in which tasks run changes nothing."""
    return np.random.default_rng(rng.integers(2**63))


def grouped_splits(
    strata: np.ndarray,
    groups: np.ndarray,
    rows: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
) -> Iterator[Split]:
    """`rotating_splits` of whole groups, each in the stratum of its rarest row."""
    _, stratum, counts = np.unique(strata[rows], return_inverse=True, return_counts=True)
    rarest_first = counts[stratum].argsort(kind="stable")
    _, first, group = np.unique(groups[rows[rarest_first]], return_index=True, return_inverse=True)
    count = len(first)
    rows, kinds = rows[rarest_first], stratum[rarest_first][first]
    kinds = kinds * (fraction * count >= _LEAST_STRATIFIED)
    fraction = max(fraction, 1 / count)
    for _, chosen in rotating_splits(kinds, np.arange(count), fraction, rng, least=1):
        held = np.isin(group, chosen)
        held &= held.sum() >= _LEAST_VALIDATION
        yield rows[~held], rows[held]


def rotating_splits(
    strata: np.ndarray,
    rows: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
    least: int = _LEAST_VALIDATION,
) -> Iterator[Split]:
    """Endless (training, validation) splits of `rows`, each validating on the next `fraction`.

    Every stratum is split in proportion and keeps a training row. The validation rows are empty
    where there would be fewer than `least`.
    """
    order = rng.permutation(rows)
    order = order[np.argsort(strata[order], kind="stable")]
    _, first, stratum, counts = np.unique(
        strata[order], return_index=True, return_inverse=True, return_counts=True
    )
    rank, jitter = np.arange(len(order)) - first[stratum], rng.random(len(counts))[stratum]
    place = (rank + jitter) / counts[stratum]
    while True:
        held = place < fraction
        held[first[np.bincount(stratum, held) == counts]] = False
        if held.sum() < least:
            held[:] = False
        yield order[~held], order[held]
        place = (place - fraction) % 1
