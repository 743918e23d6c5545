"""`explain`: Shapley values of a table's own columns, estimated from random orders of them.

shap's own explainers draw from NumPy's global generator, which other threads share.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import scipy.sparse
import torch
from tqdm import tqdm

from deeptlf_runtime.reading.columns import Column
from deeptlf_runtime.reading.names import find_columns
from deeptlf_runtime.reading.table import read_table

from .fitting.fitted import Fitted
from .tables import cells, readers
from .tables.schema import Schema

if TYPE_CHECKING:
    import shap

_BACKGROUND_ROWS = 100
# For each row of the background. A narrow table reaches this with further orders.
_LEAST_MIXES = 60
_CELLS_AT_ONCE = 2**22


def explain(fitted: Fitted, X: Any, background: Any, owner: str) -> shap.Explanation:
    try:
        import shap
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("explain needs the explain extra: pip install shap") from error

    reader = fitted.reader
    rows, raw = _read(reader, X, "X", owner)
    if background is None:
        raise ValueError(
            "explain compares each row with typical ones, and a model stores no rows: pass some, "
            "such as background=X_train"
        )
    if scipy.sparse.issparse(background):  # only the sample may become dense
        others, _ = _read(reader, _sample(background.tocsr()), "background", owner)
    else:
        others = _sample(_read(reader, background, "background", owner)[0])
    # Which column of X each of those in `rows` comes from.
    sources = np.arange(rows.shape[1])
    if isinstance(reader, Schema):  # those of several are worked out anew for each mix
        sources = np.array([each[0] for each in reader.sources if len(each) == 1])
        rows, others = rows[:, : len(sources)], others[:, : len(sources)]

    def margin(mixed: np.ndarray) -> np.ndarray:
        x = reader.transform(mixed, owner) if mixed.dtype == object else mixed
        x = reader.with_combined(x) if isinstance(reader, Schema) else x
        found = np.concatenate([each for each, _ in fitted.margins([torch.from_numpy(x)], None)])
        return fitted.target.prediction(found) if fitted.target.loss.quantiles else found

    progress = tqdm(rows, desc="explain", unit="row", disable=len(rows) == 1)
    found = np.stack([_shapley(row, others, sources, margin) for row in progress])
    base = np.tile(margin(others).mean(0), (len(rows), 1))
    several = base.shape[1] > 1
    names = fitted.target.loss.quantiles or fitted.classes.tolist() or range(base.shape[1])
    return shap.Explanation(
        found if several else found[:, :, 0],
        base_values=base if several else base[:, 0],
        data=np.stack([cells.shown(column) for column in raw], axis=1),
        feature_names=reader.names,
        output_names=[str(name) for name in names] if several else None,
    )


def _sample(rows: Any) -> Any:
    return rows[np.random.default_rng(0).permutation(rows.shape[0])[:_BACKGROUND_ROWS]]


def _shapley(
    row: np.ndarray,
    others: np.ndarray,
    sources: np.ndarray,
    margin: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """`[columns, outputs]`, which add up to the row's margin less the mean of the others'.

    A path leads from one of the others to the row, a column at a time, and credits each column with
    the change that it brings. An order and its reverse are exact for effects of two columns.
    """
    equal = (others == row) | ((others != others) & (row != row))
    differing = np.unique(sources[~equal.all(0)])
    width = max(len(differing), 1)
    # A column that is the same in every row may go along with any other.
    place = np.searchsorted(differing, sources).clip(max=width - 1)

    rng = np.random.default_rng(zlib.crc32(repr(row.tolist()).encode()))
    n_orders = len(others) * max(_LEAST_MIXES // (2 * width + 1), 1)
    turns = rng.permuted(np.tile(np.arange(width), (n_orders, 1)), axis=1)
    turns = np.vstack([turns, width - 1 - turns])
    n_mixes, at_once, found = len(turns) * (width + 1), max(_CELLS_AT_ONCE // len(row), 1), []
    for first in range(0, n_mixes, at_once):
        path, step = np.divmod(np.arange(first, min(first + at_once, n_mixes)), width + 1)
        taken = turns[path[:, None], place] < step[:, None]
        found.append(margin(np.where(taken, row, others[path % len(others)])))

    changes = np.diff(np.concatenate(found).reshape(len(turns), width + 1, -1), axis=1)
    values = np.zeros((sources.max() + 1, changes.shape[2]))
    values[differing] = np.take_along_axis(changes, turns[:, :, None], 1).mean(0)[: len(differing)]
    return values


def _read(reader: readers.Reader, X: Any, name: str, owner: str) -> tuple[np.ndarray, list[Column]]:
    """X as rows that can be mixed cell by cell, and its own columns in the fitted order."""
    if readers.is_dataset(X):
        raise TypeError(f"explain takes {name} as a table in memory, not as files")
    try:
        rows = reader.transform(X, owner)
    except ValueError as error:
        raise ValueError(f"in {name}: {error}") from None
    if not len(rows):
        raise ValueError(f"{name} has no rows")
    if isinstance(reader, Schema):
        return rows, reader.align(X, owner)
    rules = cast(readers.SourceReader, reader).rules
    table, unread = read_table(X), Column("", np.full(len(rows), np.nan))
    places = find_columns(rules, table.names, table.width, owner)
    raw = [unread if place is None else table.column(place) for place in places]
    if rules.derived:  # CatBoost combines several cells, so each mix must be read afresh
        rows = np.stack([column.to_array().astype(object) for column in raw], axis=1)
    return rows, raw
