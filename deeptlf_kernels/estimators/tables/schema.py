"""The one way to turn a raw table into a numeric matrix.

`Schema.fit(X)` decides what each column is from its values, unless it is declared as
categories. `schema.transform(X)` then gives float32 with categories as codes, and NaN for gaps and
unseen labels. The calendar parts of dates, if the schema has any, follow X's own columns.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, get_args

import numpy as np

from deeptlf_runtime.reading.table import require_names

from . import calendar, cells
from .cells import Kind, RawColumn, RawTable
from .column import LARGEST, Column, unmarked, without_caches
from .kinds import fit_column

_CELLS_AT_ONCE = 2**16


class _Units(NamedTuple):
    """Each column's way from its own units to those stored, as arrays over the columns."""

    origin: np.ndarray
    scale: np.ndarray
    is_number: np.ndarray
    all_numbers: bool
    unchanged: bool  # every origin is 0 and every scale 1


@dataclass(frozen=True)
class Schema:
    """The fitted columns of a table. `named` says whether the table gave them their names."""

    columns: tuple[Column, ...]
    named: bool
    missing: float | None = None  # a number that stands for a gap
    calendar: tuple[tuple[int, str], ...] = ()  # a date column's position, and one of its parts

    @classmethod
    def fit(
        cls,
        X: Any,
        categorical: Iterable[str | int] | None = None,
        min_count: int = 1,
        missing: float | None = None,
    ) -> Schema:
        """Learn the columns of X.

        `categorical` lists further categories, by name or position. A label in fewer than
        `min_count` rows counts as unseen.
        """
        table = RawTable(X)
        if table.n_rows == 0:
            raise ValueError(
                f"X has 0 sample(s) (shape=(0, {table.width})) while a minimum of 1 is required."
            )
        names = table.names
        if len(set(names)) < len(names):
            raise ValueError(f"X has two columns named {Counter(names).most_common(1)[0][0]!r}")
        forced = _positions(categorical, names)
        columns = tuple(
            fit_column(table.column(j), j in forced, min_count, missing) for j in range(table.width)
        )
        if dropped := [column.name for column in columns if column.kind == "empty"]:
            more = f" and {len(dropped) - 10:,} more" if len(dropped) > 10 else ""
            rare = ", or labels too rare to learn from, as an identifier does" * (min_count > 1)
            warnings.warn(
                f"the columns {dropped[:10]}{more} are ignored: they hold only gaps{rare}",
                stacklevel=2,
            )
        return cls(columns, table.named, missing)

    def with_calendar(self, X: Any, y: np.ndarray, but: Container[int] = ()) -> Schema:
        """With the parts of X's dates that may tell something of `y[rows, outputs]`.

        The columns at the positions in `but` get none.
        """
        dates = [j for j, c in enumerate(self.columns) if c.kind == "date" and j not in but]
        if not dates or (table := RawTable(X)).n_rows != len(y):
            return self
        parts = [
            (j, part)
            for j in dates
            for part in calendar.useful_parts(self.columns[j].read(table.column(j)), y)
        ]
        return replace(self, calendar=tuple(parts))

    @property
    def names(self) -> list[str]:
        """Those of X's columns."""
        return [column.name for column in self.columns]

    @property
    def sources(self) -> list[int]:
        """For each column of the matrix, the column of X that it comes from."""
        return [*range(len(self.columns)), *(j for j, _ in self.calendar)]

    @property
    def n_labels(self) -> list[int]:
        """For each column of the matrix, how many codes it has: 0 unless it is a category."""
        return [len(column.labels) for column in self.columns] + [0] * len(self.calendar)

    def transform(
        self, X: Any, owner: str = "the model", missing: float | None = None
    ) -> np.ndarray:
        """X as float32 `[rows, columns]`. `owner` is who the error messages speak for."""
        table = RawTable(X)
        places = self._places(table, owner)
        missing = self.missing if missing is None else missing
        in_order = isinstance(places, range)
        if in_order and self._units.all_numbers and (numbers := table.numbers()) is not None:
            return self._stored(numbers, slice(None), missing)

        width = len(self.columns)
        matrix = np.empty((table.n_rows, width + len(self.calendar)), np.float32)
        step = max(_CELLS_AT_ONCE // max(table.n_rows, 1), 1)
        for start in range(0, width, step):
            group = range(start, min(start + step, width))
            read = [_read(self.columns[j], table, places[j]) for j in group]
            values, taken = np.array(read, np.float64), slice(start, group.stop)
            matrix[:, taken] = self._stored(values.T, taken, missing)
        for k, part in enumerate(self.calendar_parts(matrix, np)):
            matrix[:, width + k] = part
        return matrix

    def calendar_parts(self, matrix: Any, xp: Any) -> Iterator[Any]:
        """Each part in float64, from the dates as `matrix` holds them. `xp` is numpy or torch."""
        for j, parts in groupby(self.calendar, itemgetter(0)):
            stored, date = matrix[:, j], self.columns[j]
            stored = stored.astype(np.float64) if xp is np else stored.double()
            seconds = calendar.restored(stored, date.origin, date.scale, xp)
            yield from (calendar.PARTS[part].of(seconds, xp) for _, part in parts)

    def align(self, X: Any, owner: str = "the model") -> list[RawColumn]:
        """The fitted columns of X in fitted order: by name where both have names."""
        table = RawTable(X)
        return [table.column(place) for place in self._places(table, owner)]

    def _places(self, table: RawTable, owner: str) -> Sequence[int]:
        """Where each fitted column stands in the table. A range, if it has just those, in order."""
        if table.named and self.named:
            names = self.names
            if table.names == names:
                return range(table.width)
            place = {name: j for j, name in enumerate(table.names)}
            if not place.keys() >= set(names):
                require_names(names, list(place), owner)
            return [place[name] for name in names]
        if table.width != len(self.columns):
            raise ValueError(
                f"X has {table.width} features, but {owner} is expecting {len(self.columns)} "
                "features as input" + (f": {self.names}" if self.named else ".")
            )
        if self.named and not all(column.name.isdigit() for column in self.columns):
            warnings.warn(
                f"X does not have valid feature names, but {owner} was fitted with feature "
                "names: its columns are taken in the fitted order",
                stacklevel=2,
            )
        elif table.named and not all(name.isdigit() for name in table.names):
            warnings.warn(
                f"X has feature names, but {owner} was fitted without feature names: its columns "
                "are taken in their order",
                stacklevel=2,
            )
        return range(table.width)

    def _stored(self, values: np.ndarray, which: slice, missing: float | None) -> np.ndarray:
        """`values[rows, which]`, in their columns' own units, as a new float32 array."""
        units = self._units
        if missing is not None or not units.unchanged or values.dtype != np.float32:
            values = values.astype(np.float64, copy=False)
        if missing is not None:
            values = np.where(units.is_number[which], unmarked(values, missing), values)
        if not units.unchanged:
            with np.errstate(over="ignore"):
                values = (values - units.origin[which]) / units.scale[which]
        return values.clip(-LARGEST, LARGEST).astype(np.float32, order="C", copy=False)

    @cached_property
    def _units(self) -> _Units:
        origin = np.array([column.origin for column in self.columns], np.float64)
        scale = np.array([column.scale for column in self.columns], np.float64)
        is_number = np.array([column.kind == "number" for column in self.columns])
        unchanged = not origin.any() and bool((scale == 1).all())
        return _Units(origin, scale, is_number, bool(is_number.all()), unchanged)

    def __getstate__(self) -> dict[str, Any]:
        return without_caches(self)

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_without_unused)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Schema:
        columns = tuple(Column(**{**c, "labels": tuple(c["labels"])}) for c in data["columns"])
        for column in columns:
            usable = math.isfinite(column.origin) and 0 < float(column.scale) < math.inf
            usable &= all(
                isinstance(text, str) for text in (column.name, column.gap_label, *column.labels)
            )
            if column.kind not in get_args(Kind) or not usable:
                raise ValueError(f"column {column.name!r} has an invalid description")
        parts = tuple((int(j), part) for j, part in data.get("calendar", ()))
        dates = {j for j, column in enumerate(columns) if column.kind == "date"}
        if not all(j in dates and part in calendar.PARTS for j, part in parts):
            raise ValueError("it lists a calendar part that none of its dates has")
        missing = float(data["missing"]) if "missing" in data else None
        return cls(columns, bool(data["named"]), missing, parts)


def _read(column: Column, table: RawTable, place: int) -> Any:
    """A column's codes, or its values in their own units."""
    if column.kind == "empty":
        return np.full(table.n_rows, np.nan)
    found = table.cells(place) if column.kind in ("number", "category") else None
    return (found and column.read_plain(found)) or column.read(table.column(place))


def _without_unused(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Fields that model format 1 lacks are left out where they say nothing."""
    unused = (("missing", None), ("gap_label", ""), ("calendar", ()))
    return {key: value for key, value in fields if (key, value) not in unused}


def _positions(wanted: Iterable[str | int] | None, names: list[str]) -> set[int]:
    return {column_position("categorical_features", item, names) for item in cells.listed(wanted)}


def column_position(parameter: str, item: Any, names: list[str]) -> int:
    """The column that `parameter` gives by its name or position."""
    if isinstance(item, str) and item in names:
        return names.index(item)
    if not (np.issubdtype(type(item), np.integer) and 0 <= int(item) < len(names)):
        raise ValueError(
            f"{parameter} lists {item!r}, which is neither the name nor the position of a column "
            "of X"
        )
    if str(item) in names and names[int(item)] != str(item):
        raise ValueError(
            f"{parameter} lists {item}, which is the name of one column and the position of "
            f"another: give the name as text, '{item}' or {names[int(item)]!r}"
        )
    return int(item)
