"""X as the matrix that its model's library would route: rounding, absent entries and labels.

Everything here follows from a model's `InputRules`, so no tree library is needed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from .. import derived
from ..rules import LIGHTGBM, InputRules
from ..trees import ZERO_BAND
from . import source_labels
from .containers import as_table, is_category, is_gap, plain_numbers, series_values
from .source_names import check_width, column_name, match_names

KEEPS_FLOAT64 = (*LIGHTGBM, "histogram")
_CATBOOST_GAPS = {
    *("", "-", "NA", "Na", "na", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "None", "none"),
    *("NULL", "Null", "null", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
}


def to_matrix(
    rules: InputRules, X: Any, owner: str = "the model", *, copy: bool = True
) -> np.ndarray:
    """X as the tensor that `encode` takes with the forest. `owner` is who errors speak for.

    Without `copy`, the result may share memory with X.
    """
    if _is_ready(rules, X):
        matrix = X if not copy and X.flags.carray else X.copy()
    else:
        X = source_table(rules, X)
        with np.errstate(over="ignore"):
            read = _from_frame if isinstance(X, nw.DataFrame) else _from_matrix
            matrix = read(rules, X, owner)
    if rules.library == "sklearn" and not np.isfinite(matrix).all():
        _refuse(rules, np.isinf(matrix), "infinity or a value too large for float32")
        if not rules.allows_nan or scipy.sparse.issparse(X):
            _refuse(rules, np.isnan(matrix), "NaN")
    return matrix


def source_table(rules: InputRules, X: Any) -> Any:
    """`as_table`, for this model. CatBoost tells the integers of a list from its floats."""
    return as_table(X, keep_types=rules.derived is not None)


def settled(rules: InputRules, table: Any, owner: str) -> InputRules:
    """The rules, with what `table` shows and the model leaves open: names, and whose labels."""
    if table is not None and table.shape[1] == rules.n_features:
        rules = replace(rules, open_ended=False)
    if not isinstance(table, nw.DataFrame):
        return rules
    places = match_names(rules, table.columns, owner)
    if None not in places and all(isinstance(name, str) for name in table.columns):
        rules = replace(rules, names=tuple(table.columns[j] for j in places if j is not None))
    return source_labels.settled(rules, _series_at(table, places))


def _is_ready(rules: InputRules, X: Any) -> bool:
    """Whether X is an array that every rule leaves as it is."""
    return (
        type(X) is np.ndarray
        and X.shape[1:] == (rules.n_features,)
        and (X.dtype == np.float32 or (X.dtype == np.float64 and rules.library in KEEPS_FLOAT64))
        and not (rules.derived or (rules.labels and rules.library == "histogram"))
    )


def _refuse(rules: InputRules, found: np.ndarray, what: str) -> None:
    if found.any():
        name = column_name(rules, int(found.any(axis=0).argmax()))
        raise ValueError(f"{name} of X contains {what}, which the source model does not accept")


def _precision(rules: InputRules, dtype: np.dtype) -> type:
    """The type that the library compares an array of `dtype` in."""
    if rules.library not in KEEPS_FLOAT64 or dtype == np.float32:
        return np.float32
    # LightGBM rounds what is not float64, though its wrapper first makes float64 of objects.
    widened = dtype.kind == "O" and rules.library == "lightgbm-sklearn"
    wide = dtype == np.float64 or widened or rules.library == "histogram"
    return np.float64 if wide else np.float32


def _from_matrix(rules: InputRules, table: Any, owner: str) -> np.ndarray:
    check_width(rules, table.shape[1], owner)
    if table.shape[1] > rules.n_features:
        table = table[:, : rules.n_features]
    sparse = scipy.sparse.issparse(table)
    matrix = _from_sparse(rules, table) if sparse else _from_array(rules, table)

    def cells(j: int) -> list[Any]:
        return (table[:, [j]].toarray()[:, 0] if sparse else table[:, j]).tolist()

    return _with_derived(rules, matrix, cells)


def _with_derived(
    rules: InputRules, matrix: np.ndarray, cells: Callable[[int], list[Any]]
) -> np.ndarray:
    if rules.derived is None:
        return matrix
    hashes = [derived.hashed(cells(j), column_name(rules, j)) for j in rules.derived.labelled]
    matrix[:, rules.ignored] = np.nan
    return rules.derived.appended(matrix, np.stack(hashes), rules.missing)


def _from_array(rules: InputRules, array: np.ndarray) -> np.ndarray:
    dtype = _precision(rules, array.dtype)
    labels = rules.labels_by_column() if rules.library == "histogram" else {}
    values = np.ma.getdata(array)
    if array.dtype.kind in "biuf" and not labels:
        matrix: np.ndarray = np.array(values, dtype=dtype, order="C")
    else:
        matrix = np.full(array.shape, np.nan, dtype=dtype)
        for j in set(range(rules.n_features)) - set(rules.ignored):
            if j in labels:
                matrix[:, j] = source_labels.codes(rules, j, values[:, j].tolist(), labels[j])
            else:
                matrix[:, j] = _numbers(rules, j, values[:, j])
    if np.ma.is_masked(array):
        matrix[np.ma.getmaskarray(array)] = np.nan
    return matrix


def _from_sparse(rules: InputRules, csr: Any) -> np.ndarray:
    if rules.library == "histogram":
        raise TypeError("histogram gradient boosting does not take sparse X: pass X.toarray()")
    csr = _without_repeats(rules, csr)
    stored = csr.data.astype(_precision(rules, csr.dtype))
    if rules.library in LIGHTGBM:
        # LightGBM zeroes the band around 0 in dense input only, so a stored value on its lower
        # edge stays left of the thresholds there. The forest has the dense rule: step it outside.
        stored = stored.astype(np.float64)
        edge = (stored == -ZERO_BAND) & ~np.isin(csr.indices, rules.zero_missing)
        stored[edge] = np.nextafter(-ZERO_BAND, -1)
    matrix = np.full(csr.shape, np.nan if rules.library == "xgboost" else 0, dtype=stored.dtype)
    matrix[np.repeat(np.arange(csr.shape[0]), np.diff(csr.indptr)), csr.indices] = stored
    return matrix


def _without_repeats(rules: InputRules, csr: Any) -> Any:
    """To SciPy, a cell that is stored twice holds the sum. Some libraries take the last entry."""
    if csr.has_canonical_format:
        return csr
    summed = csr.copy()
    summed.sum_duplicates()
    # scikit-learn sums them as a side effect of converting the type, and CatBoost refuses them.
    converts = rules.library == "sklearn" and csr.dtype != np.float32
    if summed.nnz == csr.nnz or converts or rules.library == "catboost":
        return summed
    warnings.warn(
        "X stores several entries for one cell. The last one counts, as when the model's library "
        "reads a CSR matrix: for their sum, call X.sum_duplicates() first.",
        stacklevel=2,
    )
    return csr


def _series_at(frame: nw.DataFrame[Any], places: list[int | None]) -> dict[int, nw.Series[Any]]:
    every = list(frame.iter_columns())
    return {j: every[place] for j, place in enumerate(places) if place is not None}


def _from_frame(rules: InputRules, frame: nw.DataFrame[Any], owner: str) -> np.ndarray:
    places = match_names(rules, frame.columns, owner)
    if (matrix := _plain_numbers(rules, frame, places)) is not None:
        return matrix
    columns = _series_at(frame, places)
    wide = rules.library in KEEPS_FLOAT64 and any(c.dtype != nw.Float32 for c in columns.values())
    matrix = np.full((len(frame), len(places)), np.nan, np.float64 if wide else np.float32)
    labels, ignored = source_labels.by_column(rules, columns), set(rules.ignored)
    for j, series in columns.items():
        if j in labels:
            matrix[:, j] = source_labels.series_codes(rules, j, series, labels[j])
        elif j in ignored:
            continue
        elif is_category(series) and rules.library not in ("sklearn", "histogram"):
            matrix[:, j] = source_labels.own_codes(rules, j, series)
        else:
            matrix[:, j] = _series_numbers(rules, j, series, matrix.dtype)
    return _with_derived(rules, matrix, lambda j: columns[j].to_list())


def _plain_numbers(
    rules: InputRules, frame: nw.DataFrame[Any], places: list[int | None]
) -> np.ndarray | None:
    if rules.labels or rules.ignored or rules.derived or places != list(range(frame.shape[1])):
        return None
    matrix = plain_numbers(frame, None if rules.library in KEEPS_FLOAT64 else np.float32)
    return None if matrix is None else np.array(matrix, order="C")


def _series_numbers(
    rules: InputRules, j: int, series: nw.Series[Any], dtype: np.dtype
) -> np.ndarray:
    if series.dtype.is_integer() and series.null_count():
        # With gaps, NumPy would get them as float64, and large ones would be rounded twice.
        values = series.fill_null(0).to_numpy().astype(dtype)
        values[series.is_null().to_numpy()] = np.nan
        return values
    return _numbers(rules, j, series_values(series))


def _numbers(rules: InputRules, j: int, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values
    problem = f"{column_name(rules, j)} must hold numbers"
    if values.dtype.kind not in "OUST":
        raise ValueError(f"{problem}, but has type {values.dtype}: convert it as for training")
    gaps = _CATBOOST_GAPS if rules.library == "catboost" else ()
    try:
        return np.array([np.nan if is_gap(c) or c in gaps else float(c) for c in values.tolist()])
    except (TypeError, ValueError) as error:
        raise type(error)(f"{problem}: {error}") from None
