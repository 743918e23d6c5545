"""What a table holds, whatever its container: columns as arrays, and cells as numbers or labels."""

from __future__ import annotations

import datetime as dt
import math
import numbers
import re
from collections.abc import Container
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import narwhals as nw
import numpy as np
import scipy.sparse

from ..forest import containers
from ..forest.containers import is_gap

Kind = Literal["number", "date", "duration", "category", "empty"]

GAP_WORDS = {"", "?", "-", "--", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "none"}
GAP_WORDS |= {"missing", "unknown", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class RawColumn(NamedTuple):
    name: str
    values: np.ndarray
    declared_category: bool = False


def split_columns(X: Any, wanted: Container[str] | None = None) -> tuple[list[RawColumn], bool]:
    """The columns of X, and whether X names them. Of a frame, only the `wanted` are read."""
    if scipy.sparse.issparse(X):
        raise TypeError("X is sparse, and sparse input is not supported: pass X.toarray()")
    if fields := getattr(getattr(X, "dtype", None), "names", None):
        return [RawColumn(name, as_array(X[name].reshape(len(X)))) for name in fields], True
    table = containers.as_table(X, keep_types=True)
    if not table.shape[1]:
        raise ValueError(
            f"X has 0 feature(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    if isinstance(table, np.ndarray):
        return [RawColumn(f"x{j}", as_array(values)) for j, values in enumerate(table.T)], False
    return [
        RawColumn(str(s.name), _series_values(s), containers.is_category(s))
        if wanted is None or str(s.name) in wanted
        else RawColumn(str(s.name), np.empty(0))
        for s in table.iter_columns()
    ], True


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
    dtype = series.dtype
    if dtype.is_nested():
        raise _nested(str(series.name), dtype)
    values = (series.cast(nw.Float64) if dtype in (nw.Int128, nw.UInt128) else series).to_numpy()
    # Beside a gap, integers come as floats, which would merge long identifiers.
    if values.dtype.kind == "f" and not dtype.is_float() and (np.abs(values) > 2**53).any():
        return np.array(series.to_list(), dtype=object)
    if values.dtype.kind in "fmM":
        return values
    # Arrow's dictionary columns fill their nulls with a real label on the way to NumPy.
    gaps = series.is_null().to_numpy()
    return np.where(gaps, np.array(None), values) if gaps.any() else values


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
