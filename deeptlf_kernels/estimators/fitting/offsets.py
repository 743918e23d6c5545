"""`offset_column`: the columns of X that hold the offset, and which no network reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from deeptlf_runtime.reading.table import Records, Table, read_table

from ..arguments import listed
from ..tables.readers import is_dataset
from ..tables.schema import column_position
from ..tables.targets import read_numbers
from .constraints import read_signs


@dataclass(frozen=True)
class OffsetColumns:
    """One column, or one for each output. `names` are those of all of X's columns at the fit."""

    positions: tuple[int, ...]
    names: tuple[str, ...]
    named: bool

    @classmethod
    def among(cls, given: Any, names: Sequence[str], named: bool = True) -> OffsetColumns:
        positions = tuple(column_position("offset_column", c, list(names)) for c in listed(given))
        if not 0 < len(set(positions)) < len(names):
            raise ValueError(
                f"offset_column must be some of X's columns but not all, got {given!r}"
            )
        return cls(positions, tuple(names), named)

    @classmethod
    def of_table(cls, given: Any, X: Any) -> OffsetColumns:
        table = read_table(X)
        return cls.among(given, [*map(table.name, range(table.width))], table.names is not None)

    @property
    def own_names(self) -> list[str]:
        return [self.names[j] for j in self.positions]

    def read(self, X: Any) -> np.ndarray:
        """`[rows]`, or `[rows, columns]` if there are several."""
        if is_dataset(X):
            from ..tables.parquet import ParquetSource

            tables = ParquetSource(X, "X").tables(list(dict.fromkeys(self.own_names)))
            return np.concatenate([self.read(table) for table in tables])
        table = read_table(X)
        if len(places := self._places(table)) < len(self.positions):
            raise ValueError(
                f"X lacks the offset_column {self.own_names}, of the {len(self.names)} columns "
                "that the model was fitted with. To predict without it, pass offset=0."
            )
        name = f"the offset_column {self.own_names}"
        values = [table.column(j).to_array() for j in places]
        offset = np.stack([read_numbers(name, v) if len(v) else np.empty(0) for v in values], 1)
        return offset if len(places) > 1 else offset[:, 0]

    def drop(self, X: Any) -> Any:
        """X without them. Files are read by name, and so can stay as they are."""
        if is_dataset(X) or not (places := self._places(table := read_table(X))):
            return X
        kept, source = [j for j in range(table.width) if j not in places], table.source
        if table.names is None:
            return source[:, kept]
        if isinstance(table, Records):
            dropped = {table.names[j] for j in places}
            return [{key: row[key] for key in row if key not in dropped} for row in source]
        names = [table.names[j] for j in kept]
        return source.select(names) if hasattr(type(source), "select") else source[names]

    def signs(self, given: Any) -> Any:
        """`monotonic_cst`, for the other columns."""
        signs = read_signs(given, list(self.names))
        return {self.renumbered("monotonic_cst", self.names[j]): sign for j, sign in signs.items()}

    def renumbered(self, parameter: str, column: Any) -> Any:
        """How to refer to a column of X once these are dropped."""
        j = column_position(parameter, column, list(self.names))
        if j in self.positions:
            raise ValueError(f"{parameter} lists {column!r}, which is the offset_column")
        return self.names[j] if self.named else j - len({p for p in self.positions if p < j})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> OffsetColumns:
        names, named = [str(name) for name in data["names"]], bool(data["named"])
        return cls.among([names[j] for j in data["positions"]], names, named)

    def _places(self, table: Table) -> Sequence[int]:
        """Where those that it has stand in a table."""
        if self.named and table.names is not None:
            found = [str(name) for name in table.names]
            return [found.index(name) for name in self.own_names if name in found]
        return self.positions if table.width == len(self.names) else ()


def offset_to_predict(columns: OffsetColumns | None, X: Any, offset: Any, needed: bool) -> Any:
    """The argument, or else the columns. It is `needed` if the fit had one."""
    if offset is None and columns:
        return columns.read(X)
    if offset is None and needed:
        raise ValueError(
            "the model was fitted with an offset, and is given none. Pass offset=, or offset=0 for "
            "rates. Scorers, searches and pipelines carry it if it is a column of X: fit with "
            "offset_column=."
        )
    return offset


def split_offset(
    columns: OffsetColumns | None, X: Any, offset: Any, name: str = "offset"
) -> tuple[Any, Any]:
    """The columns to learn from, and the offset. `name` is that of the argument."""
    if columns is None:
        return X, offset
    if offset is not None:
        raise ValueError(f"offset_column and {name} both give the offset: pass only one")
    return columns.drop(X), columns.read(X)
