"""One typed form for a column of NumPy, pandas, Polars or Arrow. None of the last three is imported
until one of its columns arrives."""

import reprlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .. import _native

_FEW_ROWS = 64  # below which a library's own way to find distinct cells costs more than it saves
_FEW_STRINGS = 4096  # the same for Polars's strings


class Column(NamedTuple):
    """Numbers, dates or durations as an array of their type, and all else by its distinct cells."""

    name: str
    # With `cells`, each row's place among them, or -1 at a gap. Dates with a zone are in UTC.
    values: np.ndarray
    cells: list[Any] | None = None  # Python's own values, none a gap. Some may be in no row.
    gaps: np.ndarray | None = None  # of integers and booleans, which have no NaN
    is_category: bool = False  # by its type
    categories: Any = ()  # those that its type declares, in their order
    zone: str | None = None

    def distinct(self) -> tuple[list[Any], np.ndarray]:
        """The cells that some row holds, and each row's place among them, or -1 at a gap."""
        if self.cells is not None:
            first, rows = _native.renumbered(self.values)
            return [self.cells[k] for k in self.values[first].tolist()], rows
        known = ~self.is_gap()
        found, places = np.unique(self.values[known], return_inverse=True)
        rows = np.full(len(known), -1)
        rows[known] = places
        return list(found) if found.dtype.kind in "mM" else found.tolist(), rows

    def is_gap(self) -> np.ndarray:
        if self.cells is not None:
            return self.values < 0
        return self.values != self.values if self.gaps is None else self.gaps

    def to_array(self) -> np.ndarray:
        """Each row's own value, with gaps as NaN, NaT or None."""
        if self.cells is not None:
            return np.fromiter([*self.cells, None], object)[self.values]
        return (
            self.values if self.gaps is None else np.where(self.gaps, np.array(None), self.values)
        )


def is_gap(cell: Any) -> bool:
    try:
        return cell is None or bool(cell != cell)
    except TypeError:  # pandas.NA refuses to be a bool
        return True


def library_of(thing: Any) -> str:
    """The package of its most basic class, so that a subclass of a frame is that frame."""
    homes = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    return min(homes & _READERS.keys(), default="")


def read_column(name: str, values: Any) -> Column:
    """A series of any of the libraries, or an array of one dimension."""
    return _READERS.get(library_of(values), from_numpy)(name, values)


def from_objects(name: str, objects: list[Any]) -> Column:
    try:
        cells, codes = _native.distinct(objects)
    except TypeError as error:
        nested = next((cell for cell in objects if not isinstance(cell, Hashable)), error)
        raise _nested(name, reprlib.repr(nested)) from None
    return _coded(name, cells, codes)


def from_numpy(name: str, values: np.ndarray) -> Column:
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: column {name!r} is complex")
    if values.dtype.kind not in "biufmM":
        return from_objects(name, values.tolist())
    if type(values) is np.ndarray or not np.ma.is_masked(values):
        return Column(name, np.asarray(values))
    return _masked(name, np.ma.getdata(values), np.ma.getmaskarray(values))


def from_pandas(name: str, series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return from_numpy(name, series.to_numpy())
    array = series.array
    if dtype.name == "category":
        known = dtype.categories
        cells, codes = _within_reach(known, array.codes)
        return _coded(name, cells.tolist(), codes)._replace(is_category=True, categories=known)
    if getattr(dtype, "storage", "").startswith("pyarrow"):
        return from_arrow(name, array.__arrow_array__())
    if dtype.kind == "M":
        return Column(name, array.to_numpy(dtype.base), zone=str(dtype.tz))
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return _masked(name, array.to_numpy(dtype.numpy_dtype, na_value=0), array.isna())
    return from_numpy(name, np.asarray(array))


def from_arrow(name: str, array: Any) -> Column:
    import pyarrow as pa

    kind, types = array.type, pa.types
    if getattr(kind, "extension_name", "").startswith("pandas."):  # periods and intervals
        return from_pandas(name, array.to_pandas())
    if types.is_nested(kind):
        raise _nested(name, kind)
    if types.is_integer(kind) or types.is_boolean(kind):
        if array.null_count:
            filled = array.fill_null(pa.scalar(0).cast(kind))
            return _masked(name, np.asarray(filled), np.asarray(array.is_null()))
    elif not (types.is_floating(kind) or (types.is_temporal(kind) and not types.is_time(kind))):
        declared = types.is_dictionary(kind)
        is_text = kind in (pa.string(), pa.large_string())
        array = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
        # Arrow cannot merge the chunks' dictionaries if they hold nulls, or outgrow their indices.
        merged = declared and array.num_chunks > 1
        nulls = merged and any(chunk.dictionary.null_count for chunk in array.chunks)
        if len(array) <= _FEW_ROWS or nulls or not (declared or is_text):
            return from_objects(name, array.to_pylist())._replace(is_category=declared)
        array = array.cast(pa.dictionary(pa.int32(), kind.value_type)) if merged else array
        array = (array if declared else array.dictionary_encode()).combine_chunks()
        codes = array.indices
        codes = codes.cast(pa.int64()).fill_null(-1) if codes.null_count else codes
        cells, codes = _within_reach(array.dictionary, np.asarray(codes))
        return _coded(name, cells.to_pylist(), codes)._replace(is_category=declared)
    return Column(name, np.asarray(array), zone=getattr(kind, "tz", None))


def from_polars(name: str, series: Any) -> Column:
    import polars as pl

    dtype = series.dtype
    kind = type(dtype).__name__
    if dtype.is_nested():
        raise _nested(name, dtype)
    if kind.endswith("Int128"):
        return from_objects(name, series.to_list())
    if (dtype.is_integer() or kind == "Boolean") and series.null_count():
        filled = series.fill_null(strategy="zero")
        return _masked(name, filled.to_numpy(), series.is_null().to_numpy())
    if (
        dtype.is_integer()
        or dtype.is_float()
        or kind in ("Boolean", "Date", "Datetime", "Duration")
    ):
        return Column(name, series.to_numpy(), zone=getattr(dtype, "time_zone", None))
    declared = kind in ("Categorical", "Enum")
    known = dtype.categories if kind == "Enum" else ()
    few = _FEW_ROWS if declared else _FEW_STRINGS
    if len(series) <= few or not (declared or kind == "String"):
        return from_objects(name, series.to_list())._replace(is_category=declared, categories=known)
    if not declared:
        series = series.cast(pl.Enum(series.unique().drop_nulls()))
    # A Categorical's own codes count the labels of every such column in the process.
    numbers = series.to_physical()
    numbers = numbers.cast(pl.Int64).fill_null(-1) if numbers.null_count() else numbers
    rows, codes = _native.renumbered(numbers.to_numpy())
    # Any operation of Polars costs as much as fetching that many cells.
    few_labels = len(rows) <= _FEW_ROWS
    cells = list(map(series.item, rows.tolist())) if few_labels else series.gather(rows).to_list()
    return Column(name, codes, cells, None, declared, known)


_READERS = {"pandas": from_pandas, "polars": from_polars, "pyarrow": from_arrow}


def _masked(name: str, values: np.ndarray, gaps: np.ndarray) -> Column:
    if not gaps.any():
        return Column(name, values)
    if values.dtype.kind in "biu":
        return Column(name, values, gaps=gaps)
    gap = np.array("nan" if values.dtype.kind == "f" else "NaT").astype(values.dtype)
    return Column(name, np.where(gaps, gap, values))


def _within_reach(dictionary: Any, codes: np.ndarray) -> tuple[Any, np.ndarray]:
    """A few rows must not pay for all the labels that their type declares."""
    if len(dictionary) <= max(len(codes), _FEW_ROWS):
        return dictionary, codes.astype(np.int64) if codes.dtype.kind == "u" else codes
    rows, places = _native.renumbered(codes)
    return dictionary.take(codes[rows]), places


def _coded(name: str, cells: list[Any], codes: np.ndarray) -> Column:
    kept = [type(cell) is str or not is_gap(cell) for cell in cells]
    if not all(kept):
        codes = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[codes]
        cells = [cell for cell, keep in zip(cells, kept, strict=True) if keep]
    return Column(name, codes, cells)


def _nested(name: str, what: Any) -> TypeError:
    return TypeError(
        f"column {name!r} holds a nested value ({what}): each cell of the X argument must be a "
        "string, a date or a number. If X is a dict of columns, make a data frame of it."
    )
