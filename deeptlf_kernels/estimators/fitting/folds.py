"""Which rows train each network, which stop it, and what the networks of one split share."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..networks.deeptlf import Bits
from ..networks.features import Means
from ..training.batches import Batch
from . import priors
from .booster import grow_forest
from .design import TrainingSet
from .label_means import label_means
from .metric import Score
from .splitting import Split

# Fewer validation rows than this would stop training by chance.
_LEAST_VALIDATION = 5
# Fewer groups than this in a validation set cannot be shared out by class.
_LEAST_STRATIFIED = 10
# Work that holds a value for each row and output takes a sample, beyond this many values a row and
# beyond these in all: to boost on, and to validate a finished member by.
_OUTPUTS_A_ROW, _BOOSTED_OUTPUTS, _VALIDATED_OUTPUTS = 16, 2**22, 2**19
# For the importances, a member predicts as many shuffled rows as it trained on, within these.
_SHUFFLED_ROWS = 2**13, 2**18
# Of the time that is left, that for growing trees. What is then done with them takes longer.
TREES_SHARE = 1 / 3


class Growth(NamedTuple):
    """A forest for each fold. One that had seen the validation rows would stop training late."""

    n_trees: int = 200
    depth: int = 5
    unique: bool = True
    normalize: bool = True


class Fold:
    """One split of the rows. What its members share is worked out once, for the first that asks."""

    def __init__(
        self,
        data: TrainingSet,
        rows: np.ndarray,
        validation: np.ndarray,
        rng: np.random.Generator,
        number: int = 0,
    ) -> None:
        self.data, self.design, self.number = data.learned_from(rows), data.design, number
        self.rows, self.validation_rows, self.rng = rows, validation, rng
        # Of the user's own ensemble, if any.
        self.bits = data.design.cloned(rows) if data.design.cloned else data.design.bits
        # Those of `validation_sample`, and the `eval_metric` of outputs for them.
        self.sampled_rows = self._sample(validation, _VALIDATED_OUTPUTS)
        self.score: Score | None = None
        self.n_shuffled = int(np.clip(len(rows), *_SHUFFLED_ROWS))
        self.hurried = False  # whether the clock has cut any work on it short
        self._means: Means | None = None
        self._grown: dict[Growth, tuple[Bits, Tensor]] = {}
        self._making = threading.Lock()

    def alarm(self, share: float = 1.0) -> Callable[[], bool]:
        """A test of whether that `share` of the time that is now left has been used."""
        clock = self.data.clock
        spare = max(clock.left, 0) * (1 - share) if clock.limit < math.inf else 0

        def rings() -> bool:
            if clock.cancelled:
                raise KeyboardInterrupt
            if late := clock.left <= spare:
                self.hurried = True
            return late

        return rings

    def label_means(self) -> Means:
        with self._making:
            self._means = self._means or label_means(self.data, self.rows)
            return self._means

    def grow(self, growth: Growth) -> tuple[Bits, Tensor]:
        """A forest's bits, and each column's importance."""
        n_trees, depth, unique, normalize = growth
        with self._making:
            if growth not in self._grown:
                rows, n_labels = self.training_sample(), self.design.reader.n_labels
                settings = n_trees, depth, seed(self.rng, 31), self.alarm(TREES_SHARE)
                grown = grow_forest(rows, n_labels, self.data.objective, *settings)
                bits = priors.bits(grown, rows.inputs[0], unique, normalize)
                self._grown[growth] = bits, priors.importance(grown, n_labels)
            return self._grown[growth]

    def training_sample(self) -> Batch:
        """The training rows, or with very many classes an even sample of them."""
        return self.data.take(self._sample(self.rows, _BOOSTED_OUTPUTS))

    def validation_sample(self) -> Batch | None:
        """Likewise the validation rows, if there are any."""
        return self.data.take(self.sampled_rows) if len(self.sampled_rows) else None

    def _sample(self, rows: np.ndarray, outputs: int) -> np.ndarray:
        count = max(outputs, _OUTPUTS_A_ROW * len(rows)) // self.design.task.width
        if count < len(rows):
            ordered = rows[self.data.batch.target[rows, 0].argsort(stable=True).numpy(force=True)]
            rows = ordered[np.linspace(0, len(rows) - 1, max(count, 1), dtype=np.int64)]
        return rows


def make_folds(data: TrainingSet, fraction: float, rng: np.random.Generator) -> Iterator[Fold]:
    """Endless folds, each validating on the `eval_set`, a split of `cv`, or the next `fraction`."""
    splits: Iterator[Split]
    groups, given = data.splitting.groups, data.splitting.splits
    if len(data.eval_rows):
        splits = itertools.repeat((data.rows, data.eval_rows))
    elif given:
        splits = itertools.cycle(given)
    elif groups is not None and fraction:
        splits = grouped_splits(data.strata, groups, data.rows, fraction, rng)
    else:
        splits = rotating_splits(data.strata, data.rows, fraction, rng)
    return (Fold(data, *split, branch(rng), k) for k, split in enumerate(splits))


def seed(rng: np.random.Generator, bits: int = 63) -> int:
    return int(rng.integers(2**bits))


def branch(rng: np.random.Generator) -> np.random.Generator:
    """A generator for one task, so that the order in which tasks run changes nothing."""
    return np.random.default_rng(seed(rng))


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
