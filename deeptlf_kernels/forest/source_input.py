"""X as the matrix that its model's library would route: rounding, absent entries and labels.

Everything here follows from a model's `InputRules`, so no tree library is needed.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse
import torch

from .ensemble import InputRules, Label
from .trees import ZERO_BAND

_LIGHTGBM = ("lightgbm", "lightgbm-sklearn")
KEEPS_FLOAT64 = (*_LIGHTGBM, "histogram")
_CATBOOST_GAPS = {
    *("", "-", "NA", "Na", "na", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A", "None", "none"),
    *("NULL", "Null", "null", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
}


def to_tensor(rules: InputRules, X: Any, owner: str = "the model") -> torch.Tensor:
    """X as the tensor that `encode` takes with the forest. `owner` is who errors speak for."""
    table = as_table(X)
    with np.errstate(over="ignore"):
        if isinstance(table, nw.DataFrame):
            matrix = _from_frame(rules, table, owner)
        else:
            _check_width(rules, table.shape[1], owner)
            read = _from_sparse if scipy.sparse.issparse(table) else _from_array
            matrix = read(rules, table)
    if rules.library == "sklearn":
        _refuse(rules, np.isinf(matrix), "infinity or a value too large for float32")
        if not rules.allows_nan or scipy.sparse.issparse(table):
            _refuse(rules, np.isnan(matrix), "NaN")
    return torch.from_numpy(matrix)


def as_frame(X: Any) -> nw.DataFrame[Any] | None:
    """X as a narwhals frame, if it is a frame."""
    if type(X).__name__ == "RecordBatch":  # NumPy would take it too, but lose its names
        return nw.from_arrow(X, backend="pyarrow")
    if scipy.sparse.issparse(X):  # one format is a dict
        return None
    if isinstance(X[0] if isinstance(X, list) and X else X, Mapping):
        what = "list of dicts" if isinstance(X, list) else "dict"
        raise TypeError(f"X must be a table, got a {what}: make a data frame of it")
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame: collect it first")
    return frame if isinstance(frame, nw.DataFrame) else None


def as_table(X: Any) -> Any:
    """X as a narwhals frame, a CSR matrix or a 2-D array: each has `shape`, and slices by rows."""
    if (frame := as_frame(X)) is not None:
        return frame
    table = X
    if isinstance(X, torch.Tensor):
        table = (X.float() if X.dtype == torch.bfloat16 else X).numpy(force=True)
    elif not (scipy.sparse.issparse(X) or np.ma.isMaskedArray(X)):
        table = np.asarray(X)
        if table.dtype.kind in "US" and not isinstance(X, np.ndarray):
            # NumPy has turned the numbers of a mixed list into text.
            table = np.array(X, dtype=object)
    if table.ndim == 0:
        raise TypeError(f"X must be an array, a sparse matrix or a frame, got {type(X).__name__}")
    if table.ndim != 2:
        raise ValueError(
            f"X must be a table of rows and columns, got shape {table.shape}. Reshape your data "
            "with reshape(-1, 1) if it is one column, or reshape(1, -1) if it is one row."
        )
    if table.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    return table.tocsr() if scipy.sparse.issparse(table) else table


def match_names(rules: InputRules, columns: Sequence[Any], owner: str = "the model") -> list[int]:
    """Where each of the model's features stands among `columns`."""
    if rules.names is None:
        _check_width(rules, len(columns), owner)
        return list(range(len(columns)))
    expected = [_spelling(rules, name) for name in rules.names]
    found = [_spelling(rules, name) for name in columns]
    require_names(expected, found, owner)
    if rules.library == "catboost":
        position = {name: j for j, name in enumerate(found)}
        return [position[name] for name in expected]
    if others := list(Counter(found) - Counter(expected)):
        raise ValueError(f"X has columns that {owner} was not fitted with: {others[:10]}")
    for j, (name, wanted) in enumerate(zip(found, expected, strict=True)):
        if name != wanted:
            raise ValueError(
                f"the columns of X are not in the order that {owner} was fitted with: "
                f"column {j} is {name!r}, not {wanted!r}"
            )
    return list(range(len(columns)))


def require_names(expected: Sequence[str], found: Sequence[str], owner: str) -> None:
    if absent := list(Counter(expected) - Counter(found)):
        others = list(Counter(found) - Counter(expected))
        raise ValueError(
            f"X lacks columns that {owner} was fitted with: {absent[:10]}"
            + (f" and {len(absent) - 10} more" if len(absent) > 10 else "")
            + (f". It has these instead: {others[:10]}" if others else "")
        )


def settled(rules: InputRules, table: Any, owner: str) -> InputRules:
    """The rules, with what `table` shows and the model leaves open: names, and whose labels."""
    if not isinstance(table, nw.DataFrame):
        return rules
    columns = _model_columns(rules, table, owner)
    if all(isinstance(name, str) for name in table.columns):
        rules = replace(rules, names=tuple(column.name for column in columns))
    labels = _label_columns(rules, columns)
    if not labels:
        return rules
    sound = {j for j in labels if set(_declared(columns[j])) == set(labels[j])}
    doubtful = tuple(j for j in rules.doubtful if j not in sound)
    if rules.library not in _LIGHTGBM:
        labels = rules.labels_by_column() | labels
    return replace(rules, labelled=tuple(labels), labels=tuple(labels.values()), doubtful=doubtful)


def is_gap(cell: Any) -> bool:
    try:
        return cell is None or bool(cell != cell)
    except TypeError:  # pandas.NA refuses to be a bool
        return True


def _spelling(rules: InputRules, name: Any) -> str:
    """A column's name as the library stores it."""
    if rules.library == "xgboost" and isinstance(name, tuple):
        return " ".join(map(str, name))
    return re.sub(r"\s", "_", str(name)) if rules.library in _LIGHTGBM else str(name)


def _check_width(rules: InputRules, width: int, owner: str) -> None:
    if width != rules.n_features:
        raise ValueError(
            f"X has {width} features, but {owner} is expecting {rules.n_features} features as input"
        )


def _column_name(rules: InputRules, j: int) -> str:
    return f"column {rules.names[j]!r}" if rules.names else f"column {j}"


def _refuse(rules: InputRules, found: np.ndarray, what: str) -> None:
    if found.any():
        name = _column_name(rules, int(found.any(axis=0).argmax()))
        raise ValueError(f"{name} of X contains {what}, which the source model does not accept")


def _precision(rules: InputRules, dtype: np.dtype) -> type:
    """The type that the library compares an array of `dtype` in."""
    if rules.library not in KEEPS_FLOAT64 or dtype == np.float32:
        return np.float32
    # LightGBM rounds what is not float64, though its wrapper first makes float64 of objects.
    widened = dtype.kind == "O" and rules.library == "lightgbm-sklearn"
    return (
        np.float64 if dtype == np.float64 or widened or rules.library == "histogram" else np.float32
    )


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
                matrix[:, j] = _codes(rules, j, values[:, j].tolist(), labels[j])
            else:
                matrix[:, j] = _numbers(rules, j, values[:, j])
    if np.ma.is_masked(array):
        matrix[np.ma.getmaskarray(array)] = np.nan
    return matrix


def _from_sparse(rules: InputRules, csr: Any) -> np.ndarray:
    if rules.library == "histogram":
        raise TypeError("histogram gradient boosting does not take sparse X: pass X.toarray()")
    stored = csr.data.astype(_precision(rules, csr.dtype))
    if rules.library in _LIGHTGBM:
        # LightGBM zeroes the band around 0 in dense input only, so a stored value on its lower
        # edge stays left of the thresholds there. The forest has the dense rule: step it outside.
        stored = stored.astype(np.float64)
        edge = (stored == -ZERO_BAND) & ~np.isin(csr.indices, rules.zero_missing)
        stored[edge] = np.nextafter(-ZERO_BAND, -1)
    matrix = np.full(csr.shape, np.nan if rules.library == "xgboost" else 0, dtype=stored.dtype)
    matrix[np.repeat(np.arange(csr.shape[0]), np.diff(csr.indptr)), csr.indices] = stored
    return matrix


def _model_columns(rules: InputRules, frame: nw.DataFrame[Any], owner: str) -> list[nw.Series[Any]]:
    every = list(frame.iter_columns())
    return [every[j] for j in match_names(rules, frame.columns, owner)]


def _from_frame(rules: InputRules, frame: nw.DataFrame[Any], owner: str) -> np.ndarray:
    columns = _model_columns(rules, frame, owner)
    narrow = rules.library not in KEEPS_FLOAT64 or all(c.dtype == nw.Float32 for c in columns)
    matrix = np.full((len(frame), len(columns)), np.nan, np.float32 if narrow else np.float64)
    labels = _label_columns(rules, columns)
    for j, series in enumerate(columns):
        if j in labels:
            matrix[:, j] = _codes(rules, j, series.to_list(), labels[j], _declared(series))
        elif j in rules.ignored:
            continue
        elif _is_category(series) and rules.library not in ("sklearn", "histogram"):
            matrix[:, j] = _own_codes(rules, j, series)
        else:
            matrix[:, j] = _series_numbers(rules, j, series, matrix.dtype)
    return matrix


def _is_category(series: nw.Series[Any]) -> bool:
    return series.dtype in (nw.Categorical, nw.Enum)


def _holds_objects(series: nw.Series[Any]) -> bool:
    if series.implementation.is_pandas_like():
        return str(series.to_native().dtype) == "object"
    return series.dtype == nw.Object


def _declared(series: nw.Series[Any]) -> list[Any]:
    """The categories in the column's own order, where its type fixes one."""
    if series.implementation.is_pandas_like() and hasattr(series.to_native().dtype, "categories"):
        return list(series.to_native().dtype.categories)
    return list(series.dtype.categories) if isinstance(series.dtype, nw.Enum) else []


def _label_columns(
    rules: InputRules, columns: list[nw.Series[Any]]
) -> dict[int, tuple[Label, ...]]:
    """The frame's columns that hold labels, and the labels that the model knows for each."""
    labels = rules.labels_by_column()
    if rules.library == "histogram" or rules.labels is None:
        return labels
    held = [
        j for j, c in enumerate(columns) if _is_category(c) or c.dtype in (nw.String, nw.Object)
    ]
    if rules.library == "xgboost":
        for j in labels.keys() - held:
            if _may_be_labels(labels.pop(j)) and not columns[j].is_null().all():
                raise ValueError(
                    f"{_column_name(rules, j)} was categorical at fit and now holds numbers, which "
                    "could be its labels or its codes: give it a categorical type"
                )
        for j in labels.keys() & rules.doubtful:
            labels[j] = _mended(rules, j, labels[j], _declared(columns[j]))
        return labels
    held = [j for j in held if not (_holds_objects(columns[j]) and columns[j].is_null().all())]
    if not held and not any(map(_may_be_labels, rules.labels)):
        return {}
    # LightGBM keeps a list of labels for each categorical column in turn, without its position.
    if len(held) < len(rules.labels):
        # A column of gaps alone has whatever type None or NaN gave it.
        places = set(rules.labelled or range(len(columns))) - set(held)
        blank = [j for j in places if columns[j].is_null().all()]
        if len(held) + len(blank) == len(rules.labels):
            held = sorted(held + blank)
    if len(held) != len(rules.labels):
        raise ValueError(
            f"the model was fitted with {len(rules.labels)} categorical columns, but X has "
            f"{len(held)} of categories or text: {[columns[j].name for j in held][:10]}"
        )
    return dict(zip(held, rules.labels, strict=True))


def _mended(
    rules: InputRules, j: int, stored: tuple[Label, ...], declared: list[Any]
) -> tuple[Label, ...]:
    """The column's categories, if XGBoost before 3.4 would have cut them to the stored labels."""
    text = "".join(map(str, declared)).encode()
    offsets = np.cumsum([0, *(len(str(label)) for label in declared)])
    cut = tuple(text[start:end].decode(errors="replace") for start, end in pairwise(offsets))
    # XGBoost merges categories whose cut labels are equal.
    if cut != stored or len(set(cut)) < len(cut):
        return stored
    warnings.warn(
        f"XGBoost before 3.4 stored the non-ASCII labels of {_column_name(rules, j)} cut short. "
        "The column's categories fit what is left, and are taken to be those of training.",
        stacklevel=2,
    )
    return tuple(declared)


def _all_text(labels: tuple[Label, ...]) -> bool:
    return all(isinstance(label, str | None) for label in labels)


def _may_be_labels(labels: tuple[Label, ...]) -> bool:
    """Whether a column of numbers would mean one thing as labels and another as codes."""
    return not _all_text(labels) and labels != tuple(range(len(labels)))


def _codes(
    rules: InputRules,
    j: int,
    cells: list[Any],
    labels: Sequence[Label],
    declared: Sequence[Any] = (),
) -> np.ndarray:
    known: dict[Any, float] = {label: code for code, label in enumerate(labels)}
    codes = {}
    for cell in dict.fromkeys(cells):
        key = cell.item() if isinstance(cell, np.generic) else cell
        codes[cell] = known.get(key if isinstance(key, Label) else str(key), np.nan)
    unseen = [cell for cell, code in codes.items() if code != code and not is_gap(cell)]
    if rules.library == "xgboost":
        _check_xgboost_labels(rules, j, labels, declared, unseen)
    elif unseen and _all_text(tuple(labels)) and all(isinstance(c, int | float) for c in unseen):
        raise ValueError(f"{_column_name(rules, j)} held text at fit, but now holds {unseen[0]!r}")
    return np.array([codes[cell] for cell in cells], dtype=np.float64)


def _check_xgboost_labels(
    rules: InputRules, j: int, labels: Sequence[Label], declared: Sequence[Any], unseen: list[Any]
) -> None:
    name = _column_name(rules, j)
    # A label that was cut short shifts those after it, so it matters even if no row has it.
    foreign = [label for label in set(declared) - set(labels) if not str(label).isascii()]
    if j in rules.doubtful and set(declared) != set(labels):
        raise ValueError(
            f"the categories of {name} are not the labels in the model, which may be damaged: "
            "XGBoost before 3.4 cuts non-ASCII labels short. Pass the training codes as numbers, "
            "or train again with ASCII labels or XGBoost 3.4."
        )
    if unseen or foreign:
        raise ValueError(
            f"{name} has labels that the XGBoost model does not hold: {(unseen or foreign)[:5]}. "
            "XGBoost refuses unseen labels; make them missing values to route them as gaps."
        )


def _own_codes(rules: InputRules, j: int, series: nw.Series[Any]) -> np.ndarray:
    """What XGBoost and LightGBM do when the model has no labels: trust the column's own order."""
    name = _column_name(rules, j)
    if rules.library not in _LIGHTGBM and j not in rules.categorical:
        raise ValueError(f"{name} held numbers at fit, but now is categorical")
    position = {label: code for code, label in enumerate(_declared(series))}
    if not position and not series.is_null().all():
        raise ValueError(f"the model stores no labels for {name}: pass its codes, or an Enum")
    warnings.warn(
        f"the model stores no labels for {name}, so its codes are used as they are. They are right "
        "only if its categories are those of training, in the same order.",
        stacklevel=2,
    )
    return np.array([position.get(cell, np.nan) for cell in series.to_list()], dtype=np.float64)


def _series_numbers(
    rules: InputRules, j: int, series: nw.Series[Any], dtype: np.dtype
) -> np.ndarray:
    if series.dtype.is_integer() and series.null_count():
        # With gaps, NumPy would get them as float64, and large ones would be rounded twice.
        values = series.fill_null(0).to_numpy().astype(dtype)
        values[series.is_null().to_numpy()] = np.nan
        return values
    return _numbers(rules, j, series.to_numpy())


def _numbers(rules: InputRules, j: int, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values
    problem = f"{_column_name(rules, j)} must hold numbers"
    if values.dtype.kind not in "OUST":
        raise ValueError(f"{problem}, but has type {values.dtype}: convert it as for training")
    gaps = _CATBOOST_GAPS if rules.library == "catboost" else ()
    try:
        return np.array([np.nan if is_gap(c) or c in gaps else float(c) for c in values.tolist()])
    except (TypeError, ValueError) as error:
        raise type(error)(f"{problem}: {error}") from None
