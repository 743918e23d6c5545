"""The one way to turn a raw table into a numeric matrix.

`Schema.fit(X)` decides what each column is from its values, unless it is declared as
categories. `schema.transform(X)` then gives float32 with categories as codes, and NaN for gaps and
unseen labels. X's own columns are followed by any that are derived from them: the calendar parts of
dates, the words of free text, and combinations.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, get_args

import numpy as np

from deeptlf_runtime.reading.columns import Column
from deeptlf_runtime.reading.table import Records, Sparse, Table, read_table, require_names

from ..arguments import listed
from . import calendar, notation
from .cells import Kind
from .column import LARGEST, FittedColumn, unmarked, without_caches
from .combined import MEASURED, Combined
from .kinds import fit_column
from .words import Words

_FEW_ROWS, _CELLS_OF_A_BLOCK, CELLS_AT_ONCE = 64, 2**16, 2**22
# A column that has no value where the fit would have had this many is reported.
VALUES_MISSED = 100


class _Units(NamedTuple):
    """Each column's way from its own units to those stored, as arrays over the columns."""

    origin: np.ndarray
    scale: np.ndarray
    is_number: np.ndarray
    all_numbers: bool  # and none with a unit such as "%", which must come with it
    unchanged: bool  # every origin is 0 and every scale 1


@dataclass(frozen=True)
class Schema:
    """The fitted columns of a table. `named` says whether the table gave them their names."""

    columns: tuple[FittedColumn, ...]
    named: bool
    missing: float | None = None  # a number that stands for a gap
    calendar: tuple[tuple[int, str], ...] = ()  # a date column's position, and one of its parts
    words: tuple[Words, ...] = ()
    combined: Combined | None = None

    @classmethod
    def fit(
        cls,
        X: Any,
        categorical: Iterable[str | int] | None = None,
        min_count: int = 1,
        missing: float | None = None,
        text: Iterable[str | int] | None = (),
    ) -> Schema:
        """Learn the columns of X.

        `categorical` lists further categories, by name or position. A label in fewer than
        `min_count` rows counts as unseen. `text` lists the free text, or is None to find it.
        """
        table = _dense_table(X)
        if table.n_rows == 0:
            raise ValueError(
                f"X has 0 sample(s) (shape=(0, {table.width})) while a minimum of 1 is required."
            )
        names = [table.name(j) for j in range(table.width)]
        _require_distinct(names)
        if isinstance(table, Records) and any(len(row) > table.width for row in table.source):
            raise ValueError("X's first record lacks a key that another has: give None for a gap")
        forced = {column_position("categorical_features", c, names) for c in listed(categorical)}
        texts = {column_position("text_features", c, names) for c in listed(text)}
        is_text = [None if text is None else j in texts for j in range(table.width)]
        columns = tuple(
            fit_column(table.column(j), j in forced, min_count, missing, is_text[j])
            for j in range(table.width)
        )
        if dropped := [column.name for column in columns if column.kind == "empty"]:
            more = f" and {len(dropped) - 10:,} more" if len(dropped) > 10 else ""
            rare = ", or labels too rare to learn from, as an identifier does" * (min_count > 1)
            warnings.warn(
                f"the columns {dropped[:10]}{more} are ignored: they hold only gaps{rare}",
                stacklevel=2,
            )
        return cls(columns, table.names is not None, missing)

    def with_calendar(self, X: Any, y: np.ndarray, but: Container[int] = ()) -> Schema:
        """With the parts of X's dates that may tell something of `y[rows, outputs]`.

        The columns at the positions in `but` get none.
        """
        dates = [j for j, c in enumerate(self.columns) if c.kind == "date" and j not in but]
        if not dates or (table := read_table(X)).n_rows != len(y):
            return self
        parts = [
            (j, part)
            for j in dates
            for part in calendar.useful_parts(self.columns[j].read(table.column(j)), y)
        ]
        return replace(self, calendar=tuple(parts))

    @cached_property
    def names(self) -> list[str]:
        """Those of X's columns."""
        return [column.name for column in self.columns]

    @cached_property
    def sources(self) -> list[tuple[int, ...]]:
        """For each column of the matrix, the columns of X that it comes from."""
        single = [*range(len(self.columns)), *(j for j, _ in self.calendar)]
        single += [words.column for words in self.words for _ in words.directions.T]
        return [(j,) for j in single] + (self.combined.sources if self.combined else [])

    @property
    def n_labels(self) -> list[int]:
        """For each column of the matrix, how many codes it has: 0 unless it is a category."""
        own = [len(column.labels) for column in self.columns]
        return own + [0] * (len(self.sources) - len(own))

    def transform(
        self, X: Any, owner: str = "the model", missing: float | None = None
    ) -> np.ndarray:
        """X as float32 `[rows, columns]`. `owner` is who the error messages speak for."""
        table = _dense_table(X)
        places, width = self._places(table, owner), len(self.columns)
        missing = self.missing if missing is None else missing
        at_once = isinstance(places, range) and table.n_rows * width <= CELLS_AT_ONCE
        if at_once and self._units.all_numbers and (numbers := table.numbers(True)) is not None:
            return self.with_combined(self._stored(numbers, slice(None), missing))

        matrix = np.empty((table.n_rows, width + len(self.calendar)), np.float32)
        step = max(_CELLS_OF_A_BLOCK // max(table.n_rows, 1), 1)
        for start in range(0, width, step):
            group = range(start, min(start + step, width))
            read = [_read(self.columns[j], table, places[j]) for j in group]
            values, taken = np.array(read, np.float64), slice(start, group.stop)
            matrix[:, taken] = self._stored(values.T, taken, missing)
        for k, part in enumerate(self.calendar_parts(matrix, np)):
            matrix[:, width + k] = part
        texts = [w.weighed(table.column(places[w.column])) @ w.directions for w in self.words]
        return self.with_combined(np.hstack([matrix, *texts]) if texts else matrix)

    def with_combined(self, matrix: np.ndarray) -> np.ndarray:
        """The whole matrix, from its columns that each have one source."""
        return np.hstack([matrix, *self.combined.columns(matrix)]) if self.combined else matrix

    def watched(self, runs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The runs of one batch's matrix, and then a warning of each column that it has lost."""
        blank, n_rows = np.arange(len(self.columns)), 0
        for x in runs:
            n_rows += len(x)
            blank = blank[np.isnan(x[:1, blank]).all(axis=0)]  # which leaves few to look through
            blank = blank[np.isnan(x[:, blank]).all(axis=0)] if len(blank) else blank
            yield x
        for j in blank:
            column = self.columns[j]
            if n_rows * (column.known or 0) >= VALUES_MISSED:
                what = "gaps or unseen labels" if column.labels else "gaps"
                warnings.warn(
                    f"column {column.name!r} holds only {what} in these {n_rows:,} rows, but at "
                    f"fit {column.known:.0%} of its rows had a value. Check how it was made.",
                    stacklevel=2,
                )

    def calendar_parts(self, matrix: Any, xp: Any) -> Iterator[Any]:
        """Each part in float64, from the dates as `matrix` holds them. `xp` is numpy or torch."""
        for j, parts in groupby(self.calendar, itemgetter(0)):
            stored, date = matrix[:, j], self.columns[j]
            stored = stored.astype(np.float64) if xp is np else stored.double()
            seconds = calendar.restored(stored, date.origin, date.scale, xp)
            yield from (calendar.PARTS[part].of(seconds, xp) for _, part in parts)

    def align(self, X: Any, owner: str = "the model") -> list[Column]:
        """The fitted columns of X in fitted order: by name where both have names."""
        table = _dense_table(X)
        return [table.column(place) for place in self._places(table, owner)]

    def _places(self, table: Table, owner: str) -> Sequence[int]:
        """Where each fitted column stands in the table. A range, if it has just those, in order."""
        if table.names == self.names:
            return range(table.width)
        found = None if table.names is None else [str(name) for name in table.names]
        if found and self.named:
            place = {name: j for j, name in enumerate(found)}
            if not place.keys() >= set(self.names):
                require_names(self.names, found, owner)
            if len(place) < len(found):
                _require_distinct([name for name in found if name in self.names])
            return range(table.width) if found == self.names else [place[n] for n in self.names]
        if isinstance(table, Records):
            raise ValueError(
                f"{owner} was fitted without feature names, so it takes no records: pass rows"
            )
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
        elif found and not all(name.isdigit() for name in found):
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
        bare = bool(is_number.all()) and not any(c.unit in notation.SCALES for c in self.columns)
        return _Units(origin, scale, is_number, bare, unchanged)

    def __getstate__(self) -> dict[str, Any]:
        return without_caches(self)

    def to_json(self) -> dict[str, Any]:
        """With arrays, which `storage` takes out."""
        data = _without_defaults(self) | {"columns": [*map(_without_defaults, self.columns)]}
        data |= {"words": [words.to_json() for words in self.words]} if self.words else {}
        return data | ({"combined": without_caches(self.combined)} if self.combined else {})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Schema:
        columns = tuple(map(_column_from_json, data["columns"]))
        parts = tuple((int(j), part) for j, part in data.get("calendar", ()))
        dates = {j for j, column in enumerate(columns) if column.kind == "date"}
        if not all(j in dates and part in calendar.PARTS for j, part in parts):
            raise ValueError("it lists a calendar part that none of its dates has")
        missing = float(data["missing"]) if "missing" in data else None
        words = tuple(map(Words.from_json, data.get("words", ())))
        combined = Combined.from_json(data["combined"]) if "combined" in data else None
        needs: list[tuple[int, Container[str]]] = [(each.column, ["text"]) for each in words]
        if combined:
            needs += [(k, MEASURED) for i, _, j in combined.pairs for k in (i, j)]
            needs += [(j, ["category"]) for cross in combined.crosses for j in cross]
        if not all(0 <= j < len(columns) and columns[j].kind in kinds for j, kinds in needs):
            raise ValueError("it derives a column from one that it lacks, or of the wrong kind")
        return cls(columns, bool(data["named"]), missing, parts, words, combined)


def _dense_table(X: Any) -> Table:
    table = read_table(X)
    if isinstance(table, Sparse):
        raise TypeError("X is sparse, and sparse input is not supported: pass X.toarray()")
    if not table.width:
        raise ValueError(
            f"X has 0 feature(s) (shape=({table.n_rows}, 0)) while a minimum of 1 is required."
        )
    return table


def _require_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"X has two columns named {Counter(names).most_common(1)[0][0]!r}")


def _read(column: FittedColumn, table: Table, place: int) -> Any:
    """A column's codes, or its values in their own units."""
    if column.kind == "empty":
        return np.full(table.n_rows, np.nan)
    if table.n_rows <= _FEW_ROWS and column.kind in ("number", "category"):
        values = [*map(column.read_plain, table.cells(place))]
        if None not in values:
            return values
    return column.read(table.column(place))


def _without_defaults(instance: Any) -> dict[str, Any]:
    values = ((field, getattr(instance, field.name)) for field in fields(instance))
    return {field.name: value for field, value in values if value != field.default}


def _column_from_json(data: dict[str, Any]) -> FittedColumn:
    values: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in data.items()}
    column = FittedColumn(**values)
    texts = (column.name, column.unit, column.gap_label, *column.labels, *column.strays)
    if not (
        column.kind in get_args(Kind)
        and math.isfinite(column.origin)
        and 0 < float(column.scale) < math.inf
        and 0 <= (column.known or 0) <= 1
        and all(isinstance(text, str) for text in texts)
        and {*column.notations} <= {*notation.MARKS, *notation.ORDERS, notation.DOTTED}
    ):
        raise ValueError(f"column {column.name!r} has an invalid description")
    return column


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
