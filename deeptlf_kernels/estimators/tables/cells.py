"""What a cell holds: a number, a date, a duration or a label."""

import datetime as dt
import math
import numbers
from decimal import Decimal
from typing import Any, Literal

import numpy as np

from deeptlf_runtime.reading.columns import Column, is_gap

from . import notation

Kind = Literal["number", "date", "duration", "category", "text", "empty"]

EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def measure_array(values: np.ndarray) -> tuple[Kind, np.ndarray]:
    """An array of numbers, dates or durations as float64, the last two in seconds."""
    if values.dtype.kind == "M":
        since = values.astype("datetime64[us]") - np.datetime64(0, "us")
        return "date", since / np.timedelta64(1, "s")
    if values.dtype.kind == "m":
        return "duration", values / np.timedelta64(1, "s")
    return "number", values.astype(np.float64)


def measure_column(column: Column) -> tuple[Kind, np.ndarray]:
    """As `measure_array`, for a column without `cells`."""
    kind, sizes = measure_array(column.values)
    return kind, sizes if column.gaps is None else np.where(column.gaps, np.nan, sizes)


def measure(cell: Any) -> tuple[Kind, float]:
    """One cell's kind and size. Text is a label, whatever it spells."""
    if is_gap(cell):
        return "empty", math.nan
    if isinstance(cell, dt.datetime):
        moment = cell if cell.tzinfo else cell.replace(tzinfo=dt.UTC)
        return "date", moment.timestamp()
    if isinstance(cell, np.datetime64 | np.timedelta64):
        kind, values = measure_array(np.array([cell]))
        return kind, float(values[0])
    if isinstance(cell, float | numbers.Real | Decimal | np.bool_):
        try:
            return "number", float(cell)
        except OverflowError:
            return "number", -math.inf if cell < 0 else math.inf
    if isinstance(cell, dt.date):
        return "date", (cell - EPOCH.date()).total_seconds()
    if isinstance(cell, dt.timedelta):
        return "duration", cell.total_seconds()
    if isinstance(cell, dt.time):
        return "duration", measure(dt.datetime.combine(EPOCH.date(), cell))[1]
    if hasattr(cell, "to_timestamp"):  # pandas.Period
        return measure(cell.to_timestamp())
    return "category", math.nan


def is_text(cell: Any) -> bool:
    return isinstance(cell, (str, bytes))


def has_zone(date: Any) -> bool:
    return getattr(date, "tzinfo", None) is not None


def label(cell: Any) -> str:
    """A cell as a category label. Equal values share one: 3, 3.0 and "3" are all "3"."""
    if isinstance(cell, str) or type(cell) is int:
        return str(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    kind, size = measure(cell)
    if kind == "category":
        return str(cell)
    if kind == "number":
        return str(int(cell)) if size.is_integer() else repr(size)
    return show(kind, size)


def value_of(label: str) -> tuple[Kind, float] | None:
    """The number, boolean or date that a label spells, if any. Fractions are rounded to float32."""
    kind, size = measure({"true": 1, "false": 0}.get(label.strip().lower(), notation.read(label)))
    if kind == "empty" or abs(size) >= 2**53:
        return None
    return kind, size if kind == "date" or size.is_integer() else float(np.float32(size))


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


def shown(column: Column) -> np.ndarray:
    """Numbers, and text for all else, since shap's plots sort a column and print its cells."""
    found, rows = column.distinct()
    sizes = [measure(cell) for cell in found]
    if not column.is_category and all(kind == "number" for kind, _ in sizes):
        return np.array([*(size for _, size in sizes), np.nan])[rows]
    return np.array([*map(label, found), "NaN"], object)[rows]
