"""Which crosses of labels, and which arithmetic on two numbers, are worth a column.

Two quick boosters each learn half of the rows. A candidate must foretell their errors on the other
half, and those that do are kept only if the boosters then do better there.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..tables.combined import OPERATIONS, Cross, Pair, arithmetic, keys_of
from ..training.batches import Batch
from ..training.loss import Objective
from .booster import MAX_SET_LABELS, boost
from .cross_fitting import MAX_OUTPUTS, Evidence, residuals, statistics

_LEAST_ROWS, _MOST_ROWS, _MOST_CELLS = 1000, 50_000, 4_000_000
_QUICK: dict[str, Any] = {"max_bin": 64, "eta": 0.25, "max_depth": 6}
_QUICK_TREES = 150
# Every pair of so many columns is tried: those on which the boosters gained most.
_LEADING = 10
# So are the pairs of labels that stand out in a sketch of all, of at most so many columns.
_SKETCHED_PAIRS, _SKETCHED_COLUMNS, _SKETCHES = 20, 500, 8
_MOST_PAIRS, _MOST_STATISTICS, _BINS = 8, 48, 32
# In standard errors: what a candidate must foretell, and what all together must gain.
_LEAST_SCORE, _LEAST_CERTAINTY = 4.0, 2.0
_LEAST_GAIN = 0.005
# A score counts this much for each column that it shares with one already chosen.
_OVERLAP = 0.85


class Trial(NamedTuple):
    """The quick boosters' result, on the rows that each did not learn."""

    losses: np.ndarray
    errors: Evidence
    gains: np.ndarray  # of each column

    def beats(self, other: Trial) -> bool:
        saved = other.losses - self.losses
        noise = _LEAST_CERTAINTY * saved.std() / len(saved) ** 0.5
        return bool(saved.mean() > max(noise, _LEAST_GAIN * abs(other.losses.mean())))


class Search:
    """On a sample of the rows. It finds nothing once it is `late`."""

    def __init__(
        self,
        rows: Batch,
        evidence: Evidence,
        n_labels: Sequence[int],
        objective: Objective,
        late: Callable[[], bool],
        rng: np.random.Generator,
    ) -> None:
        most = min(_MOST_ROWS, max(_MOST_CELLS // len(n_labels), _LEAST_ROWS))
        sample = rng.permutation(np.flatnonzero(evidence.weight))[:most]
        self.rows = rows.take(torch.from_numpy(sample))
        self.x, self.evidence = (
            self.rows.inputs[0].numpy(),
            Evidence(*(a[sample] for a in evidence)),
        )
        self.n_labels, self.late, self.rng = list(n_labels), late, rng
        self.objective = objective._replace(loss=objective.loss.boosted)
        self.many = [(j,) for j, n in enumerate(n_labels) if n > MAX_SET_LABELS]

    def run(self, numbers: list[int], labels: list[int]) -> tuple[list[Pair], list[Cross]]:
        """Among the columns at those positions."""
        odd, width = self.evidence.groups % 2, len(self.objective.start)
        if (
            len(odd) < _LEAST_ROWS
            or not 0.1 < odd.mean() < 0.9
            or width > MAX_OUTPUTS
            or max(len(numbers), len(labels)) < 2
        ):
            return [], []
        best = self._trial([], [])
        numbers, labels = (sorted(c, key=lambda j: -best.gains[j]) for c in (numbers, labels))
        pairs, crosses = self._pairs(numbers, best.errors), self._crosses(labels, best.errors)
        if pairs and (trial := self._trial(pairs, [])).beats(best):
            best = trial
        else:
            pairs = []
        if crosses and not self._trial(pairs, crosses).beats(best):
            crosses = []
        return ([], []) if self.late() else (pairs, crosses)

    def _pairs(self, numbers: list[int], errors: Evidence) -> list[Pair]:
        def bins(pair: Pair) -> np.ndarray:
            values = arithmetic(self.x, pair)
            sample = np.sort(values[:2048])
            return np.searchsorted(sample[:: len(sample) // _BINS][1:], values)

        leading = itertools.combinations(numbers[:_LEADING], 2)
        candidates = [(i, sign, j) for i, j in leading for sign in OPERATIONS]
        return self._best(candidates, bins, errors, _MOST_PAIRS)

    def _crosses(self, labels: list[int], errors: Evidence) -> list[Cross]:
        most = _MOST_STATISTICS // (self.evidence.residual.shape[1] + 1)
        candidates: set[Cross] = {*itertools.combinations(sorted(labels[:_LEADING]), 2)}
        if len(labels) > _LEADING:
            candidates |= self._sketched(sorted(labels[:_SKETCHED_COLUMNS]), errors)
        found = self._best(sorted(candidates), self._codes, errors, most)
        longer = {
            tuple(sorted({*cross, j})) for cross in found[:_LEADING] for j in labels[:_LEADING]
        }
        return self._best(sorted({*found, *longer}), self._codes, errors, most)

    def _sketched(self, labels: list[int], errors: Evidence) -> set[Cross]:
        """With a random sign for each label, one matrix product measures every pair of columns."""
        codes = np.nan_to_num(self.x[:, labels] + 1).astype(np.intp)
        error = (errors.weight * errors.residual[:, 0]).astype(np.float32)
        energy = np.zeros((len(labels), len(labels)))
        for _ in range(_SKETCHES):
            signs = self.rng.choice(np.array([-1, 1], np.float32), (codes.max() + 1, len(labels)))
            signs = np.take_along_axis(signs, codes, 0)
            signs -= signs.mean(0)
            energy += np.square((signs.T * error) @ signs)
        first, second = np.triu_indices(len(labels), 1)
        best = np.argsort(-energy[first, second], kind="stable")[:_SKETCHED_PAIRS]
        return {(labels[first[k]], labels[second[k]]) for k in best}

    def _codes(self, cross: Cross) -> np.ndarray:
        return np.unique(keys_of(self.x, [cross])[:, 0], return_inverse=True)[1]

    def _best(
        self,
        candidates: Iterable[Any],
        codes_of: Callable[[Any], np.ndarray],
        errors: Evidence,
        most: int,
    ) -> list[Any]:
        """Those that foretell most, if one is beyond doubt. Many help only together."""
        scores = {c: _foretold(codes_of(c), errors) for c in candidates if not self.late()}
        if max(scores.values(), default=0) < _LEAST_SCORE:
            return []
        # Of two columns that part the rows alike, one will do.
        left = {c: s for s, c in {round(s, 6): c for c, s in scores.items() if s > 1}.items()}
        found: list[Any] = []
        while left and len(found) < most:
            del left[best := max(left, key=left.__getitem__)]
            found.append(best)
            left = {c: s * _OVERLAP ** len({*c} & {*best} - {*OPERATIONS}) for c, s in left.items()}
        return found

    def _trial(self, pairs: Sequence[Pair], crosses: Sequence[Cross]) -> Trial:
        looked_up = [self._codes(cross) for cross in (*self.many, *crosses)]
        own = [self.x, *(arithmetic(self.x, pair)[:, None] for pair in pairs)]
        width, odd = len(self.objective.start), self.evidence.groups % 2 == 1
        outputs, gains = torch.zeros(len(odd), width), np.zeros(len(self.n_labels))
        for held in (odd, ~odd):
            seen = self.evidence.of(np.flatnonzero(~held))
            x = np.hstack([*own, *(_means(codes, seen) for codes in looked_up)])
            rows = self.rows._replace(inputs=(torch.from_numpy(x),))
            train, valid = (rows.take(torch.from_numpy(np.flatnonzero(m))) for m in (~held, held))
            n_labels = self.n_labels + [0] * (x.shape[1] - len(self.n_labels))
            rounds = 2 * _QUICK_TREES // (width + 1)
            booster = boost(train, valid, n_labels, self.objective, rounds, self.late, **_QUICK)
            zero = np.zeros((held.sum(), width))
            margin = booster.inplace_predict(x[held], predict_type="margin", base_margin=zero)
            outputs[held] = torch.from_numpy(margin).view(-1, width)
            for name, gain in booster.get_score(importance_type="total_gain").items():
                if (j := int(name[1:])) < len(gains):
                    gains[j] += gain
        gains[[j for (j,) in self.many]] += gains.mean()
        losses = (self.objective(outputs, self.rows) * self.rows.weight).mean(1).numpy()
        errors = residuals(self.rows, self.objective, outputs).numpy()
        return Trial(losses, self.evidence._replace(residual=errors), gains)


def _means(codes: np.ndarray, seen: Evidence) -> np.ndarray:
    return statistics(codes[:, None], codes.max() + 2, seen)[1]


def _foretold(codes: np.ndarray, errors: Evidence) -> float:
    """In standard errors, how surely other groups' errors at a row's code foretell its own."""
    agreement = errors.weight * (_means(codes, errors)[:, :-1] * errors.residual).sum(1)
    return float(agreement.sum() / (np.linalg.norm(agreement) + 1e-30))
