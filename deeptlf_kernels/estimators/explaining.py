"""`explain`: Shapley values of a table's own columns, by the shap package's permutations.

shap is shown no cell, only whose cell it is: 0 for the explained row, and k for the background's
k-th. It would take close numbers for equal, and knows neither labels nor derived columns.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from tqdm.auto import tqdm

from deeptlf_runtime.reading.columns import Column
from deeptlf_runtime.reading.names import find_columns
from deeptlf_runtime.reading.table import read_table

from .fitting.fitted import Fitted
from .tables import cells, readers
from .tables.schema import Schema

if TYPE_CHECKING:
    import shap

_BACKGROUND_ROWS = 100
# Each part of the background gets its own orders of the columns, which averages more orders for
# the same number of predictions. An order and its reverse are exact for effects of two columns.
_PART_ROWS = 10
_LEAST_MIXES, _CELLS_AT_ONCE = 60, 2**22


def explain(fitted: Fitted, X: Any, background: Any, owner: str) -> shap.Explanation:
    try:
        import shap
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("explain needs the explain extra: pip install shap") from error

    reader = fitted.reader
    rows, raw = _read(reader, X, "X", owner)
    others = rows if background is None else _read(reader, background, "background", owner)[0]
    if background is None and _equal(rows, rows[0]).all():
        raise ValueError(
            "explain compares a row with others, and X has no others. A model stores no rows, so "
            "pass some, such as background=X_train."
        )
    others = others[np.random.default_rng(0).permutation(len(others))[:_BACKGROUND_ROWS]]
    parts = np.array_split(others, -(-len(others) // _PART_ROWS))
    # Which column of X each of those in `rows` comes from.
    sources = np.array(reader.sources if isinstance(reader, Schema) else range(rows.shape[1]))

    def margin(mixed: np.ndarray) -> np.ndarray:
        x = reader.transform(mixed, owner) if mixed.dtype == object else mixed
        found = torch.cat([each for each, _ in fitted.margins([torch.from_numpy(x)], None)])
        return (fitted.target.prediction(found) if fitted.target.loss.quantiles else found).numpy()

    values, state = [], np.random.get_state()
    try:
        for row in tqdm(rows, desc="explain", unit="row", disable=len(rows) == 1):
            each = [_against(row, part, sources, margin) * len(part) for part in parts]
            values.append(np.sum(each, axis=0) / len(others))
    finally:
        np.random.set_state(state)  # shap draws from NumPy's global generator

    base, found = np.tile(margin(others).mean(0), (len(rows), 1)), np.stack(values)
    several = base.shape[1] > 1
    names = fitted.target.loss.quantiles or fitted.classes.tolist() or range(base.shape[1])
    return shap.Explanation(
        found if several else found[:, :, 0],
        base_values=base if several else base[:, 0],
        data=np.stack([cells.shown(column) for column in raw], axis=1),
        feature_names=reader.names,
        output_names=[str(name) for name in names] if several else None,
    )


def _against(
    row: np.ndarray,
    others: np.ndarray,
    sources: np.ndarray,
    margin: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """`[columns, outputs]`, which add up to the row's margin less the mean of the others'."""
    import shap

    pool, width = np.vstack([row, others]), sources.max() + 1
    differs = np.zeros((width, len(others)))
    np.maximum.at(differs, sources, ~_equal(others, row).T)

    def model(whose: np.ndarray) -> np.ndarray:
        return margin(np.take_along_axis(pool, whose.astype(np.intp)[:, sources], axis=0))

    whose = np.ascontiguousarray((differs * np.arange(1, len(pool))).T)
    seed = zlib.crc32(repr(pool[:2].tolist()).encode())
    found = shap.PermutationExplainer(model, whose, seed=seed)(
        np.zeros((1, width)),
        max_evals=max(2 * width + 1, _LEAST_MIXES),
        batch_size=max(_CELLS_AT_ONCE // pool.size, 2),
        silent=True,
    )
    return found.values.reshape(width, -1)


def _equal(rows: np.ndarray, row: np.ndarray) -> np.ndarray:
    return (rows == row) | ((rows != rows) & (row != row))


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
