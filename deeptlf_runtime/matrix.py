"""X as the matrix that its model's library would route: rounding, absent entries and labels.

Everything here follows from a model's `InputRules`, so no tree library is needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from . import _native
from .categories import placed, with_categories
from .reading import labels
from .reading.columns import Column
from .reading.names import Places, find_columns
from .reading.sparse import from_sparse
from .reading.table import Records, Rows, Sparse, Table, read_table
from .rules import InputRules

CELLS_AT_ONCE = 1 << 22
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_NO_HASHES = np.empty(0, np.int32)


def to_matrix(rules: InputRules, X: Any, owner: str = "the model") -> np.ndarray:
    """All of X as a new array `[rows, rules.width]`. `owner` is who errors speak for."""
    if type(X) is not np.ndarray and (matrix := at_hand(rules, X, owner)) is not None:
        return np.ascontiguousarray(matrix)
    return np.array(read(rules, read_table(X), owner), order="C")


def matrices(
    rules: InputRules,
    table: Table,
    owner: str,
    threads: int = 1,
    features: np.ndarray | None = None,
    result_width: int = 16,
) -> Iterator[np.ndarray]:
    """`read` of each run of rows, so that the workspace does not grow with them."""
    width = rules.width if features is None else len(features)
    for part in table.parts(max(CELLS_AT_ONCE // max(width, result_width, 16), 1)):
        yield read(rules, part, owner, threads, features)


def at_hand(rules: InputRules, X: Any, owner: str) -> np.ndarray | None:
    """What a request usually holds, in one step: a few ordinary records, or a ready array."""
    kind = type(X)
    if kind is np.ndarray:
        ready = X.ndim == 2 and X.shape[1] == rules.ready_width and X.dtype in _FLOATS
        return X if ready and X.size <= CELLS_AT_ONCE and X.flags.aligned else None
    records = [X] if kind is dict else X
    if type(records) is not list or not records or type(records[0]) is not dict:
        return None
    fits = len(records) * rules.width <= CELLS_AT_ONCE
    return _from_records(rules, records, tuple(records[0]), owner) if fits else None


def read(
    rules: InputRules,
    table: Table,
    owner: str,
    threads: int = 1,
    features: np.ndarray | None = None,
) -> np.ndarray:
    """The matrix, in any layout, and perhaps X's own memory. `features` is for a sparse table."""
    if isinstance(table, Records):
        if not table.n_rows:
            return np.empty((0, rules.width), _FLOATS[rules.conventions.keeps_float64])
        if rules.names is None:
            raise ValueError(f"{owner} has no column names, so it takes no records: pass an array")
        matrix = _from_records(rules, list(table.source), tuple(table.names or ()), owner)
        if matrix is not None:
            return matrix
    places = find_columns(rules, table.names, table.width, owner)
    with np.errstate(over="ignore"):
        if isinstance(table, Sparse):
            dtype = _precision(rules, table.dtype)
            matrix = from_sparse(rules, table.source, dtype, features)
            hashes = _hashes(rules, {j: table.column(j) for j in rules.hashed}, table.n_rows)
            return _finished(rules, matrix.T, hashes, threads) if rules.derived else matrix
        widen = isinstance(table, Rows)
        if _is_plain(rules, table, places) and (numbers := table.numbers(widen)) is not None:
            frame = table.names is not None
            matrix = np.require(numbers, _precision(rules, numbers.dtype, frame), ["A"])
            return _finished(rules, matrix.T, _NO_HASHES, threads)
        return _from_columns(rules, table, places, threads)


def settled(rules: InputRules, X: Any, owner: str, trained_on: bool = False) -> InputRules:
    """The rules, with what a frame shows and the model leaves open: names, and whose labels.

    Only the frame that the model was `trained_on` can supply labels that the model lacks.
    """
    table = next(read_table(X).parts(1))
    if table.names is None:
        return rules
    places = find_columns(rules, table.names, table.width, owner)
    columns = _columns(rules, table, places)
    if rules.lists:
        rules = placed(rules, columns, isinstance(table, Records))
    elif trained_on and not rules.conventions.holds_values:
        lacking = [j for j in rules.categorical if j not in rules.labels or j in rules.doubtful]
        own = {j: columns[j].categories for j in lacking if len(columns[j].categories)}
        rules = with_categories(rules, own)
    sound = [j for j in rules.doubtful if set(columns[j].categories) == set(rules.labels[j])]
    rules = replace(rules, doubtful=tuple(j for j in rules.doubtful if j not in sound))
    names: tuple[Any, ...] = tuple(None if j is None else table.names[j] for j in places)
    return replace(rules, names=names) if all(isinstance(n, str) for n in names) else rules


def _is_plain(rules: InputRules, table: Table, places: Places) -> bool:
    """Whether a table of numbers would need nothing but rounding."""
    labelled = rules.labels or rules.known or rules.lists
    codes = table.names is None and not rules.conventions.holds_values
    in_place = table.width == rules.n_features and places == range(table.width)
    return in_place and not rules.ignored and not rules.derived and (codes or not labelled)


def _precision(rules: InputRules, dtype: np.dtype, frame: bool = False) -> type:
    """The type that the library compares values of `dtype` in."""
    keeps, widens = rules.conventions.keeps_float64, frame or dtype.kind in rules.conventions.widens
    wide = keeps and dtype != np.float32 and (widens or dtype == np.float64)
    return np.float64 if wide else np.float32


def _columns(rules: InputRules, table: Table, places: Places) -> dict[int, Column]:
    unread = set(rules.ignored).difference(rules.hashed)
    return {j: table.column(k) for j, k in enumerate(places) if k is not None and j not in unread}


def _from_columns(rules: InputRules, table: Table, places: Places, threads: int) -> np.ndarray:
    columns, frame = _columns(rules, table, places), table.names is not None
    records = isinstance(table, Records)
    if frame:
        rules = placed(rules, columns, records) if rules.lists else rules
        narrow = all(column.values.dtype == np.float32 for column in columns.values())
        dtype = _precision(rules, _FLOATS[not narrow], frame)
    else:
        dtype = _precision(rules, table.dtype)
    x: np.ndarray = np.empty((rules.width, table.n_rows), dtype)
    ignored = set(rules.ignored)
    for j, column in columns.items():
        if j in ignored:
            continue
        if j in rules.labels and (own := _as_labels(rules, j, column, frame)) is not None:
            _spread(*labels.codes(rules, j, own), x[j])
            if None in labels.index_of(rules, j).code:  # to scikit-learn, a label and not a gap
                x[j, table.is_none(places[j] or 0)] = labels.index_of(rules, j).code[None]
            continue
        if j in rules.known and rules.unseen == "error":
            labels.codes(rules, j, column)
        _fill_numbers(rules, j, column, x[j])
    return _finished(rules, x, _hashes(rules, columns, table.n_rows), threads)


def _as_labels(rules: InputRules, j: int, column: Column, frame: bool) -> Column | None:
    """The column of a feature that has labels, unless what it holds is their codes."""
    if rules.conventions.holds_values and j in rules.categorical:
        return column
    if not frame:
        return None
    if column.cells is None and column.values.dtype.kind in "biuf":
        if labels.index_of(rules, j).all_text:
            return None if labels.holds_codes(rules, j, column) else column
        labels.check_not_codes(rules, j, column := labels.by_cell(column))
    return column


def _spread(values: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    if len(out):
        values.astype(out.dtype).take(places, out=out, mode="wrap")


def _fill_numbers(rules: InputRules, j: int, column: Column, out: np.ndarray) -> None:
    name, cells = rules.column_name(j), column.cells
    if cells is None:
        if column.values.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} must hold numbers, but has type {column.values.dtype}: convert it as for "
                "training"
            )
        out[:] = column.values
        if column.gaps is not None:
            out[column.gaps] = np.nan
        return
    if not rules.conventions.holds_values:
        _refuse_labels(rules, j, column)
    values, failed = np.full(len(cells) + 1, np.nan), []
    for k, cell in enumerate(cells):
        try:
            if isinstance(cell, np.datetime64 | np.timedelta64):  # float() takes some units
                raise TypeError
            values[k] = np.nan if cell in rules.conventions.gap_words else float(cell)
        except (TypeError, ValueError, OverflowError):
            failed.append(k)
    if wrong := labels.held(column, failed):
        raise ValueError(f"{name} must hold numbers, but holds {wrong[0]!r}")
    _spread(values, column.values, out)


def _refuse_labels(rules: InputRules, j: int, column: Column) -> None:
    """A frame's own codes depend on the labels that it happens to have, so they are never used."""
    cells, coded = column.cells or [], j in rules.categorical
    suspect = (
        k for k, cell in enumerate(cells) if column.is_category or isinstance(cell, str | bytes)
    )
    if not (column.is_category or coded) or not (found := labels.held(column, suspect)):
        return
    name = rules.column_name(j)
    if j in rules.labels:
        raise ValueError(f"{name} holds {found[0]!r}, and an array holds codes: pass a frame")
    raise ValueError(
        f"{name} holds labels such as {found[0]!r}, and the model stores no labels for it. If it "
        f"held numbers at fit, pass those. If not, {labels.ask_for_categories(rules, j)}"
    )


def _hashes(rules: InputRules, columns: dict[int, Column], n_rows: int) -> np.ndarray:
    hashes = np.empty((len(rules.hashed), n_rows), np.int32)
    for j, out in zip(rules.hashed, hashes, strict=True):
        _spread(*labels.hashes(rules, j, columns[j]), out)
    return hashes


def _finished(rules: InputRules, x: np.ndarray, hashes: np.ndarray, threads: int) -> np.ndarray:
    """From `x[width, rows]`, in which X's own numbers and codes stand."""
    if rules.ignored:
        x[rules.ignored, :] = np.nan
    if rules.derived:
        missing = np.nan if rules.missing is None else rules.missing
        rules.derived.native.fill(x, hashes, missing, threads)
    if rules.conventions.finite and not np.isfinite(x).all():
        _refuse(rules, np.isinf(x), "infinity or a value too large for float32")
        if not rules.allows_nan:
            _refuse(rules, np.isnan(x), "NaN")
    return x.T


def _refuse(rules: InputRules, found: np.ndarray, what: str) -> None:
    if found.any():
        name = rules.column_name(int(found.any(axis=1).argmax()))
        raise ValueError(f"{name} of X contains {what}, which the source model does not accept")


def _from_records(
    rules: InputRules, records: list[Any], names: tuple[Any, ...], owner: str
) -> np.ndarray | None:
    """Ordinary records in one native call. None leaves them to `_from_columns`."""
    last, keys, ways = rules.memo.get("records", (None, (), ()))
    if last != names:
        if rules.names is None or rules.unplaced or rules.doubtful:
            return None
        places = find_columns(rules, names, len(names), owner)
        keys = tuple(None if j is None else names[j] for j in places)
        ways = ways or _ways(rules)
        rules.memo["records"] = names, keys, ways
    x = np.empty((rules.width, len(records)), _FLOATS[rules.conventions.keeps_float64])
    hashes = np.empty((len(rules.hashed), len(records)), np.int32) if rules.derived else _NO_HASHES
    if not _native.read_records(records, keys, ways, x, hashes):
        return None
    if rules.derived:
        rules.derived.native.fill(x, hashes, np.nan if rules.missing is None else rules.missing, 1)
    return _finished(rules, x, hashes, 1) if rules.conventions.finite else x.T


def _ways(rules: InputRules) -> tuple[Any, ...]:
    """How csrc/python/records.cpp reads each feature. An empty dict sends every cell back."""
    ways: list[Any] = [None] * rules.n_features
    for j in rules.ignored:
        ways[j] = False
    for j in rules.hashed:
        ways[j] = True
    for j in rules.labels:
        index = labels.index_of(rules, j)
        types = [str] * (not index.all_numbers) + [int, float] * (not index.all_text)
        unseen = dict.fromkeys(types if rules.unseen == "missing" else ())
        ways[j] = {None: None} | unseen | index.code
    for j in [*rules.hashed, *rules.known] if rules.unseen == "error" else ():
        ways[j] = {}
    return tuple(ways)
