"""Who plays in a model's Shapley game, and how what they gain belongs to X's own columns.

Each of X's columns is a player. As in CatBoost, a derived column plays for the categorical column
that it counts. Those that count one set of several are one more player, whose gain that set shares
equally.
"""

from typing import NamedTuple

import numpy as np

from .derived import Reads
from .rules import InputRules


class Players(NamedTuple):
    of_column: np.ndarray  # int32 [rules.width]
    sets: list[list[int]]  # the columns of each player after X's own
    combined: list[int]  # the columns of X that some derived column reads together, if any does

    def shared_out(self, gains: np.ndarray) -> np.ndarray:
        """From `[..., players + 1]` to `[..., features + 1]`, with the bias last in both."""
        n_features = gains.shape[-1] - 1 - len(self.sets)
        values = np.concatenate([gains[..., :n_features], gains[..., -1:]], axis=-1)
        for player, columns in enumerate(self.sets, n_features):
            values[..., columns] += gains[..., player, None] / len(columns)
        return values

    def pairs_shared_out(self, gains: np.ndarray) -> np.ndarray:
        """The same for two axes. What a set gains alone is no interaction among its columns."""
        alone = gains.diagonal(axis1=-2, axis2=-1)
        together = np.where(np.eye(gains.shape[-1], dtype=bool), 0, gains)
        values = self.shared_out(self.shared_out(together).swapaxes(-1, -2))
        own = np.arange(values.shape[-1])
        values[..., own, own] += self.shared_out(alone)
        return values


def find_players(rules: InputRules, read: np.ndarray) -> Players:
    """`read` has the columns of the matrix that some node tests."""
    of_column = np.arange(rules.width, dtype=np.int32) % rules.n_features
    sets: dict[tuple[int, ...], int] = {}
    combined: list[int] = []
    for j in np.unique(read[read >= rules.n_features]):
        assert rules.derived is not None
        numbers = rules.derived.table_parts[rules.derived.column_table[j - rules.n_features]]
        column, reads = rules.derived.parts[numbers[numbers > 0] - 1, :2].T.astype(np.int64)
        counted = np.unique(column[reads == Reads.LABEL] if Reads.LABEL in reads else column)
        if len(counted) == 1:
            of_column[j] = counted[0]
        else:
            of_column[j] = sets.setdefault(tuple(counted.tolist()), rules.n_features + len(sets))
        if len(set(column)) > 1:
            combined = combined or np.unique(column).tolist()
    return Players(of_column, [list(columns) for columns in sets], combined)
