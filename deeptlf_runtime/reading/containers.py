"""The one rule for what a table is: frames, arrays, tensors, lists and sparse matrices."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

_PANDAS_MASKED = re.compile(r"(U?Int\d+|Float\d+|Boolean)Dtype")
_POLARS_FLOATS = {"Float32", "Float64", "Int8", "Int16", "Int32", "UInt8", "UInt16", "UInt32"}


def as_frame(X: Any) -> nw.DataFrame[Any] | None:
    """X as a narwhals frame, if it is a frame."""
    if type(X).__name__ == "RecordBatch":  # NumPy would take it too, but lose its names
        return nw.from_arrow(X, backend="pyarrow")
    if (
        isinstance(X, np.ndarray) or hasattr(X, "detach") or scipy.sparse.issparse(X)
    ):  # DOK is a dict
        return None
    if isinstance(X[0] if isinstance(X, list) and X else X, Mapping):
        what = "list of dicts" if isinstance(X, list) else "dict"
        raise TypeError(f"X must be a table, got a {what}: make a data frame of it")
    frame = X if type(X) is list else nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame: collect it first")
    return frame if isinstance(frame, nw.DataFrame) else None


def as_array(values: Any, keep_types: bool = False) -> np.ndarray:
    """An array of any shape; a masked one stays so. With `keep_types`, a list gives objects."""
    if hasattr(values, "detach"):
        return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(
            force=True
        )
    if isinstance(values, np.ndarray):
        return values if np.ma.isMaskedArray(values) else np.asarray(values)
    # NumPy would turn the numbers of a mixed list into text.
    objects = keep_types and isinstance(values, list | tuple)
    if objects or (array := np.asarray(values)).dtype.kind in "US":
        return np.array(values, dtype=object)
    return array


def as_table(X: Any, keep_types: bool = False) -> Any:
    """X as a narwhals frame, a CSR matrix or a 2-D array: each has `shape`, and slices by rows."""
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind != "c":
        return X
    if (frame := as_frame(X)) is not None:
        return frame
    table: Any = X if scipy.sparse.issparse(X) else as_array(X, keep_types)
    if table.ndim == 0:
        raise TypeError(f"X must be a data frame or an array, got a {type(X).__name__}")
    if table.ndim != 2:
        raise ValueError(
            f"X must be a table of rows and columns, got a {type(X).__name__} of shape "
            f"{table.shape}. Reshape your data with reshape(-1, 1) if it is one column, or "
            "reshape(1, -1) if it is one row."
        )
    if table.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    return table.tocsr() if scipy.sparse.issparse(table) else table


def plain_numbers(frame: nw.DataFrame[Any], dtype: Any = None) -> np.ndarray | None:
    """A frame of nothing but numbers in one step, since taking it apart is slow.

    Each is rounded once, to `dtype`: by default float32 if every column is, and otherwise float64.
    """
    native = frame.to_native()
    if frame.implementation.is_pandas():
        types = set(native.dtypes.tolist())
        masked = {kind for kind in types if _PANDAS_MASKED.fullmatch(type(kind).__name__)}
        types = (types - masked) | {kind.numpy_dtype for kind in masked}
        if all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in types):
            dtype = dtype or ("f4" if types == {np.dtype("f4")} else "f8")
            return native.to_numpy(dtype, **({"na_value": np.nan} if masked else {}))
    elif frame.implementation.is_polars():
        names = {type(kind).__name__ for kind in native.dtypes}
        # Polars goes through float64, which would round a long integer twice.
        exact = _POLARS_FLOATS if dtype == np.float32 else _POLARS_FLOATS | {"Int64"}
        if names <= exact:
            return native.to_numpy().astype(dtype or ("f4" if names == {"Float32"} else "f8"))
    return None


def native_columns(frame: nw.DataFrame[Any]) -> list[Any]:
    """The library's own series. For a few rows, wrapping each costs more than reading it."""
    if frame.implementation.is_pandas():
        return [series for _, series in frame.to_native().items()]
    if frame.implementation.is_polars():
        return frame.to_native().get_columns()
    return list(frame.iter_columns())


def series_values(series: nw.Series[Any]) -> np.ndarray:
    """An array that keeps each cell's own type, with gaps as NaN, NaT or None."""
    dtype = series.dtype
    values = (series.cast(nw.Float64) if dtype in (nw.Int128, nw.UInt128) else series).to_numpy()
    # On the way to NumPy, an Arrow dictionary fills its nulls with one of its values.
    filled = dtype == nw.Categorical and series.implementation.is_pyarrow()
    if filled and values.dtype.kind in "fmM":
        gap = np.array(np.nan if values.dtype.kind == "f" else "NaT", values.dtype)
        return np.where(series.is_null().to_numpy(), gap, values)
    # Beside a gap, integers come as floats, which would merge long identifiers.
    if values.dtype.kind == "f" and not dtype.is_float() and (np.abs(values) > 2**53).any():
        return np.array(series.to_list(), dtype=object)
    if values.dtype.kind in "fmM" or (dtype.is_integer() and values.dtype.kind in "iu"):
        return values
    gaps = series.is_null().to_numpy()
    return np.where(gaps, np.array(None), values) if gaps.any() else values


def is_category(series: nw.Series[Any]) -> bool:
    return series.dtype in (nw.Categorical, nw.Enum)


def is_gap(cell: Any) -> bool:
    try:
        return cell is None or bool(cell != cell)
    except TypeError:  # pandas.NA refuses to be a bool
        return True
