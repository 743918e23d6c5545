"""What a fitted model reads X with: a `Schema`, or the rules of a frozen ensemble's library."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deeptlf_runtime.matrix import to_matrix
from deeptlf_runtime.players import find_players
from deeptlf_runtime.reading.table import read_table
from deeptlf_runtime.rules import InputRules, restored
from deeptlf_runtime.trees import to_float32

from .. import limits
from ..arguments import is_paths
from .schema import CELLS_AT_ONCE, VALUES_MISSED, Schema
from .targets import Outcome


@dataclass(frozen=True)
class SourceReader:
    """Reads X by the rules of the library that fitted the ensemble."""

    rules: InputRules
    missing: float | None = None  # the forest's marker of a gap, which a network must see as one

    @property
    def named(self) -> bool:
        return self.rules.names is not None

    @property
    def names(self) -> list[str]:
        return list(self.rules.names or (f"x{j}" for j in range(self.rules.n_features)))

    @property
    def n_labels(self) -> list[int]:
        labels = self.rules.labels
        return [len(labels.get(j, ())) for j in range(self.rules.width)]

    @property
    def sources(self) -> list[tuple[int, ...]]:
        """For each column of the matrix, the columns of X that it comes from."""
        players = find_players(self.rules, np.arange(self.rules.width))
        sets = [*((j,) for j in range(self.rules.n_features)), *map(tuple, players.sets)]
        return [sets[player] for player in players.of_column]

    def transform(self, X: Any, owner: str) -> np.ndarray:
        x = to_matrix(self.rules, X, owner)
        if self.missing is not None:
            x[to_float32(x) == np.float32(self.missing)] = np.nan
        return x

    def to_json(self) -> dict[str, Any]:
        marker = {} if self.missing is None else {"missing": self.missing}
        return {"source": self.rules.stored(), **marker}


# Fitted rules that turn a raw table into the matrix that the networks take.
Reader = Schema | SourceReader


def from_json(columns: Any) -> Reader:
    if "source" not in columns:
        return Schema.from_json(columns)
    rules = restored(columns["source"])
    limits.check("it", rules.n_features, "columns", limits.MAX_COLUMNS)
    return SourceReader(rules, float(columns["missing"]) if "missing" in columns else None)


def is_dataset(X: Any) -> bool:
    return is_paths(X) or hasattr(X, "get_fragments")


def chunks(reader: Reader, X: Any, owner: str) -> Iterator[Tensor]:
    """X as the networks take it, a run of rows at a time."""
    tables: Iterable[Any]
    source: Any
    if is_dataset(X):
        from .parquet import ParquetSource

        source = ParquetSource(X, "X")
        tables = source.tables(reader.names if reader.named else source.columns)
    else:
        limits.check_table(X)
        source = read_table(X)
        tables = source.parts(max(CELLS_AT_ONCE // max(source.width, 1), 1))
    runs: Iterable[np.ndarray] = (reader.transform(table, owner) for table in tables)
    if source.n_rows >= VALUES_MISSED and isinstance(reader, Schema):
        runs = reader.watched(runs)
    return map(torch.from_numpy, runs)


def matrix(reader: Reader, X: Any, owner: str, outcome: Outcome, name: str = "X") -> Tensor:
    x = reader.transform(X, owner)
    if len(x) != len(outcome.y):
        raise ValueError(f"{name} has {len(x)} rows, but its y has {len(outcome.y)}")
    return torch.from_numpy(x)
