"""The one reader: any table, as typed columns. Nothing is converted until it is asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from . import columns
from .columns import Column

# Any mixture of these has a common type that is float64, or that holds them exactly.
_POLARS_NUMBERS = {"Float32", "Float64", "Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16"}


class Table:
    """An array of two dimensions. The subclasses hold other containers."""

    names: list[Any] | None = None  # as X has them, so not always text
    _typed: Callable[[str, Any], Column] = staticmethod(columns.from_numpy)
    _listing = "to_list"  # the method by which a series gives its cells

    def __init__(self, source: Any) -> None:
        self.source = source
        self.n_rows, self.width = source.shape

    @property
    def dtype(self) -> np.dtype:
        """The type by which a library chooses its precision, for a table without names."""
        return self.source.dtype

    def name(self, j: int) -> str:
        return f"x{j}" if self.names is None else str(self.names[j])

    def column(self, j: int) -> Column:
        return self._typed(self.name(j), self._own(j))

    def _own(self, j: int) -> Any:
        """A column as the container gives it."""
        return self.source[:, j]

    def cells(self, j: int) -> list[Any]:
        """A column as Python's own values, which for a few rows is quicker than `column`."""
        own = self._own(j)
        if not isinstance(own, np.ndarray):
            return own if type(own) is list else getattr(own, self._listing)()
        # `tolist` would give a date in nanoseconds as a number.
        return list(own) if own.dtype.kind in "mM" else own.tolist()

    def is_none(self, j: int) -> np.ndarray:
        """Where a cell is None or null, and not another kind of gap."""
        return np.array([cell is None for cell in self.cells(j)], bool)

    def numbers(self, widen: bool = False) -> np.ndarray | None:
        """The whole table, if it is at hand as one array of numbers. Do not write to it.

        With `widen`, columns of several types come as float64, which rounds long integers.
        """
        if type(source := self.source) is not np.ndarray:
            return None
        if widen and source.dtype == object and set(map(type, source.flat)) <= {float, int}:
            with suppress(OverflowError):
                return source.astype(np.float64)
        return source if source.dtype.kind in "biuf" else None

    def parts(self, n_rows: int) -> Iterator[Table]:
        """Runs of rows. There is at least one, so that a table without rows is checked too."""
        if self.n_rows <= n_rows:
            yield self
        else:
            yield from (self._run(start, n_rows) for start in range(0, self.n_rows, n_rows))

    def _run(self, start: int, n_rows: int) -> Table:
        return type(self)(self.source[start : start + n_rows])


class Rows(Table):
    """A list of rows, as an array of objects."""

    dtype = np.dtype(np.float64)  # that of Python's floats


class Sparse(Table):
    """A CSR matrix."""

    def _own(self, j: int) -> Any:
        return self.source[:, [j]].toarray()[:, 0]


class Records(Table):
    """A list of dicts. The first one gives the names."""

    _typed = staticmethod(columns.from_objects)

    def __init__(self, source: Sequence[Mapping[Any, Any]]) -> None:
        self.source, self.names = source, list(source[0] if source else ())
        self.n_rows, self.width = len(source), len(self.names)

    def _own(self, j: int) -> Any:
        key = (self.names or [])[j]
        for record in self.source:
            if not isinstance(record, Mapping):
                raise TypeError(f"X is a list of records, but holds a {type(record).__name__}")
            if key not in record:
                raise ValueError(f"a record lacks the key {key!r}: give None for a gap")
        return [record[key] for record in self.source]

    def _run(self, start: int, n_rows: int) -> Table:
        part = Records(self.source[start : start + n_rows])
        part.names, part.width = self.names, self.width
        return part


class _Fields(Table):
    """A structured array."""

    def __init__(self, source: np.ndarray) -> None:
        self.source, self.names = source, list(source.dtype.names or ())
        self.n_rows, self.width = len(source), len(self.names)

    def _own(self, j: int) -> Any:
        return self.source[self.name(j)].reshape(self.n_rows)


class _Pandas(Table):
    _typed = staticmethod(columns.from_pandas)

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.names = source.columns.tolist()

    @cached_property
    def _series(self) -> list[Any]:
        return [series for _, series in self.source.items()]

    def _own(self, j: int) -> Any:
        return self._series[j]

    def numbers(self, widen: bool = False) -> np.ndarray | None:
        kinds = set(self.source.dtypes.tolist())
        if len(kinds) == 1 and isinstance(kind := next(iter(kinds)), np.dtype):
            return self.source.to_numpy() if kind.kind in "biuf" else None
        if widen and all(kind.kind in "biuf" for kind in kinds):
            return self.source.to_numpy(np.float64, na_value=np.nan)
        return None

    def _run(self, start: int, n_rows: int) -> Table:
        return _Pandas(self.source.iloc[start : start + n_rows])


class _Polars(Table):
    _typed = staticmethod(columns.from_polars)

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.names = source.columns

    def _own(self, j: int) -> Any:
        return self.source.to_series(j)

    def numbers(self, widen: bool = False) -> np.ndarray | None:
        kinds = {type(kind).__name__ for kind in self.source.dtypes} if widen else None
        return self.source.to_numpy() if kinds and kinds <= _POLARS_NUMBERS else None


class _Arrow(Table):
    _typed = staticmethod(columns.from_arrow)
    _listing = "to_pylist"

    def __init__(self, source: Any) -> None:
        self.source, self.names = source, source.schema.names
        self.n_rows, self.width = source.num_rows, source.num_columns

    def _own(self, j: int) -> Any:
        return self.source.column(j)


_FRAMES = {"pandas": _Pandas, "polars": _Polars, "pyarrow": _Arrow}


def read_table(X: Any) -> Table:
    """An array, a tensor, a list of rows, a sparse matrix, a frame, a record or a list of them."""
    if isinstance(X, Table):
        return X
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f":
        return Table(X)
    if hasattr(type(X), "collect") or hasattr(type(X), "compute"):
        raise TypeError("X is a lazy frame: collect it first")
    if hasattr(type(X), "columns"):
        if library := columns.library_of(X):
            return _FRAMES[library](X)
        if hasattr(type(X), "to_pandas"):
            return _Pandas(X.to_pandas())
    sparse = hasattr(type(X), "tocsr")  # before the records, since a DOK matrix is a dict
    if not sparse and isinstance(X, Mapping):
        return Records([X])
    listed = isinstance(X, list | tuple)
    if listed and (not X or isinstance(X[0], Mapping)):
        return Records(X)
    array = X if sparse else as_array(X)
    if array.dtype.names:
        return _Fields(array)
    if array.ndim == 0:
        raise TypeError(f"X must be a data frame or an array, got a {type(X).__name__}")
    if array.ndim != 2:
        raise ValueError(
            f"X must be a table of rows and columns, got a {type(X).__name__} of shape "
            f"{array.shape}. Reshape your data with reshape(-1, 1) if it is one column, or "
            "reshape(1, -1) if it is one row. For a row of a frame, pass its to_dict()."
        )
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    return Sparse(X.tocsr()) if sparse else (Rows if listed else Table)(array)


def as_array(values: Any) -> np.ndarray:
    """An array of any shape. A masked one stays so, and a list's cells keep their own types."""
    if hasattr(type(values), "detach"):  # a tensor
        narrow = values.is_floating_point() and values.element_size() < 4
        return (values.float() if narrow else values).numpy(force=True)
    if isinstance(values, list | tuple):
        return np.array(values, dtype=object)
    return values if np.ma.isMaskedArray(values) else np.asarray(values)


def require_names(expected: Sequence[str], found: Sequence[str], owner: str) -> None:
    if absent := list(Counter(expected) - Counter(found)):
        others = list(Counter(found) - Counter(expected))
        raise ValueError(
            f"X lacks columns that {owner} was fitted with: {absent[:10]}"
            + (f" and {len(absent) - 10} more" if len(absent) > 10 else "")
            + (f". It has these instead: {others[:10]}" if others else "")
        )
