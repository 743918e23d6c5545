"""What a table holds, whatever its container: columns as arrays, and cells as numbers or labels."""

from __future__ import annotations

import datetime as dt
import math
import numbers
import re
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, NamedTuple

import narwhals as nw
import numpy as np
import scipy.sparse

from deeptlf_runtime.reading import containers
from deeptlf_runtime.reading.containers import is_gap

Kind = Literal["number", "date", "duration", "category", "empty"]

GAP_WORDS = {"", "?", "-", "--", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "none"}
GAP_WORDS |= {"missing", "unknown", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_FEW_ROWS, _CELLS_AT_ONCE = 64, 2**22
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class RawColumn(NamedTuple):
    name: str
    values: np.ndarray
    declared_category: bool = False


class RawTable:
    """X, column by column. Nothing is converted until it is asked for."""

    def __init__(self, X: Any) -> None:
        if not isinstance(X, np.ndarray) and scipy.sparse.issparse(X):
            raise TypeError("X is sparse, and sparse input is not supported: pass X.toarray()")
        self._fields = getattr(getattr(X, "dtype", None), "names", None)
        self._table = X if self._fields else containers.as_table(X, keep_types=True)
        self._is_frame = isinstance(self._table, nw.DataFrame)
        self.named = self._is_frame or bool(self._fields)
        shape: tuple[int, int] = (len(X), len(self._fields)) if self._fields else self._table.shape
        self.n_rows, self.width = shape
        if not self.width:
            raise ValueError(
                f"X has 0 feature(s) (shape={self._table.shape}) while a minimum of 1 is required."
            )

    @cached_property
    def names(self) -> list[str]:
        if self._is_frame:
            return [str(name) for name in self._table.columns]
        return list(self._fields or (f"x{j}" for j in range(self.width)))

    def column(self, j: int) -> RawColumn:
        name = self.names[j]
        if self._is_frame:
            series = nw.from_native(self._series[j], series_only=True)
            return RawColumn(name, _series_values(series), containers.is_category(series))
        values = self._table[name].reshape(self.n_rows) if self._fields else self._table[:, j]
        return RawColumn(name, as_array(values))

    def cells(self, j: int) -> list[Any] | None:
        """A column as Python's own values, where that is both exact and quick."""
        if self.n_rows > _FEW_ROWS or self._fields:
            return None
        if self._is_frame:
            return self._series[j].to_list()
        return None if self._table.dtype.kind in "mM" else self._table[:, j].tolist()

    def numbers(self) -> np.ndarray | None:
        """The whole table as one array, if it holds nothing but numbers and is not large."""
        if self.n_rows * self.width > _CELLS_AT_ONCE:
            return None
        if self._is_frame:
            return containers.plain_numbers(self._table)
        plain = type(self._table) is np.ndarray and self._table.dtype.kind in "biuf"
        return self._table if plain else None

    @cached_property
    def _series(self) -> list[Any]:
        return containers.native_columns(self._table)


def split_columns(X: Any) -> tuple[list[RawColumn], bool]:
    """The columns of X, and whether X names them."""
    table = RawTable(X)
    return [table.column(j) for j in range(table.width)], table.named


def as_array(values: Any) -> np.ndarray:
    """An array that keeps each cell's own type, with gaps as NaN, NaT or None."""
    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        return _series_values(series)
    array = containers.as_array(values, keep_types=True)
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    return array


def listed(names: Any) -> list[Any]:
    """No column, one column or several, as a list."""
    if isinstance(names, str | numbers.Integral):
        return [names]
    return [] if names is None else list(names)


def _series_values(series: nw.Series[Any]) -> np.ndarray:
    if series.dtype.is_nested():
        raise _nested(str(series.name), series.dtype)
    return containers.series_values(series)


def distinct(column: RawColumn) -> tuple[list[Any], np.ndarray]:
    """The column's distinct cells, and each row's position among them."""
    values = column.values
    if values.dtype.kind != "O":
        cells, rows = np.unique(values, return_inverse=True)
        return list(cells), rows
    seen: dict[Any, int] = {}
    try:
        positions = [seen.setdefault(cell, len(seen)) for cell in values]
    except TypeError as error:
        raise _nested(column.name, error) from None
    return list(seen), np.array(positions, dtype=np.intp)


def _nested(name: str, what: Any) -> TypeError:
    return TypeError(
        f"column {name!r} holds a nested value ({what}): each cell of the X argument must be a "
        "string, a date or a number"
    )


def measure_array(column: RawColumn) -> tuple[Kind, np.ndarray] | None:
    """A typed array as float64, with dates and durations in seconds; None for text and objects."""
    values = column.values
    match values.dtype.kind:
        case "b" | "i" | "u" | "f":
            return "number", values.astype(np.float64)
        case "M":
            since = values.astype("datetime64[us]") - np.datetime64(0, "us")
            return "date", since / np.timedelta64(1, "s")
        case "m":
            return "duration", values / np.timedelta64(1, "s")
        case "c":
            raise ValueError(f"Complex data not supported: column {column.name!r} is complex")
    return None


def measure(cell: Any, decimal: str = ".") -> tuple[Kind, float]:
    """One cell's kind and size. Text counts where it spells a number, an ISO date or a gap."""
    if is_gap(cell):
        return "empty", math.nan
    if isinstance(cell, str | bytes):
        return _measure_text(label(cell).strip(), decimal)
    if isinstance(cell, np.datetime64 | np.timedelta64):
        kind, values = measure_array(RawColumn("", np.array([cell]))) or ("empty", [math.nan])
        return kind, float(values[0])
    if isinstance(cell, numbers.Real | Decimal | np.bool_):
        try:
            return "number", float(cell)
        except OverflowError:
            return "number", -math.inf if cell < 0 else math.inf
    if isinstance(cell, dt.datetime):
        moment = cell if cell.tzinfo else cell.replace(tzinfo=dt.UTC)
        return "date", moment.timestamp()
    if isinstance(cell, dt.date):
        return "date", (cell - EPOCH.date()).total_seconds()
    if isinstance(cell, dt.timedelta):
        return "duration", cell.total_seconds()
    if isinstance(cell, dt.time):
        return "duration", measure(dt.datetime.combine(EPOCH.date(), cell))[1]
    if hasattr(cell, "to_timestamp"):  # pandas.Period
        return measure(cell.to_timestamp())
    return "category", math.nan


def _measure_text(text: str, decimal: str) -> tuple[Kind, float]:
    if text.lower() in GAP_WORDS:
        return "empty", math.nan
    if _ISO_DATE.match(text):
        try:
            return measure(dt.datetime.fromisoformat(text))
        except ValueError:
            return "category", math.nan
    text = text.replace("\N{MINUS SIGN}", "-")
    if decimal == ",":
        text = text.translate({ord(","): ".", ord("."): ","})
    return ("number", float(text)) if _NUMBER.fullmatch(text) else ("category", math.nan)


def label(cell: Any) -> str:
    """A cell as a category label. Equal values share one: 3, 3.0 and "3" are all "3"."""
    if isinstance(cell, str):
        return str(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    kind, size = measure(cell)
    if kind == "category":
        return str(cell)
    if kind == "number":
        return str(int(cell)) if size.is_integer() else repr(size)
    return show(kind, size)


def value_of(label: str) -> float | tuple[Kind, float] | None:
    """The number, boolean or date that a label spells, if any. Fractions are rounded to float32."""
    kind, size = measure({"true": 1, "false": 0}.get(label.strip().lower(), label))
    if kind == "date":
        return kind, size
    if kind != "number" or abs(size) >= 2**53:
        return None
    return size if size.is_integer() else float(np.float32(size))


def show(kind: Kind, size: float) -> str:
    """A number, date or duration as a person would write it."""
    try:
        if kind == "date":
            moment = (EPOCH + dt.timedelta(seconds=size)).replace(tzinfo=None)
            return moment.isoformat(" ").removesuffix(" 00:00:00")
        if kind == "duration":
            return str(dt.timedelta(seconds=size))
    except (OverflowError, ValueError):
        pass
    return f"{size:.15g}"
