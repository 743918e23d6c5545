"""The exact Shapley values of `TreeModel` and `HardForest`, from raw rows."""

from __future__ import annotations

import copy
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _native
from .long_calls import Progress, zeros_that_fit
from .matrix import matrices, read, to_matrix
from .players import Players, find_players
from .predictions import Predictions, Served
from .reading.columns import Column
from .reading.names import find_columns
from .reading.table import Sparse, Table, read_table

if TYPE_CHECKING:
    import shap

# Each part of a background costs a pass over X, so the parts are large.
BACKGROUND_CELLS = 1 << 24
_REMEMBERED_CELLS = 1 << 20

# From a matrix, fills `out` with `[rows, outputs, players + 1]` values, and reports the share done.
Game = Callable[[np.ndarray, np.ndarray, Callable[[float], None]], None]


class Explanations(Predictions):
    def contributions(self, X: Any, background: Any = None, progress: bool = True) -> np.ndarray:
        """Each column's exact Shapley value for the margin. A row's values add up to its margin.

        Parameters
        ----------
        X
            As for `predict`.
        background : rows like X, optional
            An absent column takes its value from each of these rows in turn, and none is left out.
            Without them it follows the trees' cover, and the values are the library's own.
        progress : bool
            Whether a call shows a bar once it has taken two seconds.

        Returns
        -------
        Array of shape [B, F + 1] for one output, and [B, P, F + 1] for more
            The last value is the bias: the margin when every column is absent.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> booster = xgboost.train({}, xgboost.DMatrix(X, X[:, 0] * X[:, 1]))
        >>> values = dr.TreeModel.from_model(booster).contributions(X)
        >>> np.allclose(values, booster.predict(xgboost.DMatrix(X), pred_contribs=True), atol=1e-5)
        True
        """
        return self._shapley(read_table(X), background, False, progress)

    def interactions(self, X: Any, progress: bool = True) -> np.ndarray:
        """The contributions, split into those of pairs, as XGBoost's `pred_interactions` does.

        Parameters
        ----------
        X, progress
            As for `contributions`.

        Returns
        -------
        Array of shape [B, F + 1, F + 1] for one output, and [B, P, F + 1, F + 1] for more
            A pair has half its value on each side of the diagonal, and the diagonal has the rest of
            each column's. The bias is in the last corner.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> model = dr.TreeModel.from_model(xgboost.XGBRegressor().fit(X, X[:, 0] * X[:, 1]))
        >>> np.allclose(model.interactions(X).sum(2), model.contributions(X), atol=1e-5)
        True
        """
        return self._shapley(read_table(X), None, True, progress)

    def explain(self, X: Any, background: Any = None, progress: bool = True) -> shap.Explanation:
        """The contributions as a `shap.Explanation`, with X's names and labels, for shap's plots.

        Parameters
        ----------
        X, background, progress
            As for `contributions`.

        Returns
        -------
        shap.Explanation of shape [B, F] for one output, and [B, F, P] for more

        Examples
        --------
        >>> import pandas as pd, xgboost, deeptlf_runtime as dr
        >>> X = pd.DataFrame({"age": range(20, 80), "town": pd.Categorical(["Oslo", "Bern"] * 30)})
        >>> booster = xgboost.XGBClassifier(enable_categorical=True).fit(X, X.town == "Oslo")
        >>> dr.TreeModel.from_model(booster).explain(X)[0, "town"].data
        'Oslo'
        """
        try:
            import shap
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "explain needs the explain extra: pip install shap. Without it, use contributions."
            ) from error

        model, table = self._served(), read_table(X)
        found = self._shapley(table, background, False, progress)
        names, data = _names_and_cells(model, table, type(self).__name__)
        if found.ndim == 2:
            return shap.Explanation(found[:, :-1], found[:, -1], data, feature_names=names)
        by_class = model.classes is not None and len(model.classes) == found.shape[1]
        outputs = model.classes if model.classes is not None and by_class else range(found.shape[1])
        return shap.Explanation(
            found[:, :, :-1].swapaxes(1, 2),
            found[:, :, -1],
            data,
            feature_names=names,
            output_names=[str(name) for name in outputs],
        )

    def _shapley(self, table: Table, background: Any, pairs: bool, progress: bool) -> np.ndarray:
        model, owner = self._served(), type(self).__name__
        if "players" not in (memo := model.engine.memo):
            memo["players"] = find_players(model.rules, model.engine.plan.groups[:, 0])
        players, outputs, side = memo["players"], len(model.base), model.rules.n_features + 1
        games: Iterable[tuple[float, Game]]
        if background is not None:
            games = _by_background(model, players, table, background, owner)
        elif model.cover is not None:
            games = [(1, self._by_cover(model, players, pairs))]
        else:
            instead = "" if pairs else "pass background=, such as training rows, or "
            raise ValueError(
                f"this {owner} has no cover, the training weight that reached each leaf: {instead}"
                "import it again from a file or a booster that records that"
            )
        axes = [outputs] * (outputs > 1) + [side] * (1 + pairs)
        result = zeros_that_fit((table.n_rows, *axes), model.base.dtype)
        shape = outputs, *[side + len(players.sets)] * (1 + pairs)
        share_out = players.pairs_shared_out if pairs else players.shared_out

        with closing(Progress("interactions" if pairs else "contributions", progress)) as bar:
            done = 0.0
            for weight, game in games:
                direct, start = weight == 1 and not players.sets, 0
                width = 0 if direct else int(np.prod(shape))
                for x in matrices(model.rules, table, owner, model.threads, None, width):
                    out, step = result[start : start + len(x)], weight * len(x) / (len(result) or 1)
                    gains = out if direct else np.empty((len(x), *shape), out.dtype)
                    game(x, gains, functools.partial(_report, bar, done, step))
                    if not direct:
                        out += weight * share_out(gains).reshape(out.shape)
                    start, done = start + len(x), min(done + step, 1)
                    bar.show(done)
        return result

    def _by_cover(self, model: Served, players: Players, pairs: bool) -> Game:
        return _game(model, players, None, pairs, np.inf)


def _by_background(
    model: Served, players: Players, table: Table, background: Any, owner: str
) -> Iterator[tuple[float, Game]]:
    """A game against each part of the background, and that part's share of its rows."""
    if players.combined:
        columns = [model.rules.key(j) for j in players.combined]
        raise ValueError(
            f"this model splits on CatBoost's statistics of the combined columns {columns}, which "
            "cannot be explained exactly against a background. Leave out background=, or train "
            "with max_ctr_complexity=1."
        )
    try:
        others = read_table(background)
        if not others.n_rows:
            raise ValueError("there are no rows")
        for part in others.parts(max(BACKGROUND_CELLS // model.rules.width, 1)):
            rows = read(model.rules, part, owner, model.threads)
            yield part.n_rows / others.n_rows, _game(model, players, rows, False, table.n_rows)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in background: {error}") from None


def _game(
    model: Served, players: Players, background: np.ndarray | None, pairs: bool, n_rows: float
) -> Game:
    """Preparing a kernel is most of the time of a few rows, so the last of each kind is remembered.

    It holds copies, since a module's leaves and a user's background may change. A background's
    tables are large, so they are kept only if it came before, or X's `n_rows` take several runs.
    """
    cover = np.ascontiguousarray(model.cover, model.base.dtype) if background is None else None
    values: list[Any] = [model.leaves, model.base, model.tree_output, cover, background]
    memo = model.engine.memo if background is None or background.size <= _REMEMBERED_CELLS else {}
    last, kernel = memo.get(kind := (background is None, pairs), ((), None))
    if not (again := kernel is not None and all(map(_same_bits, last, values))):
        leaves, base, output, cover, rows = last = list(map(copy.copy, values))
        who = players.of_column, model.rules.n_features + len(players.sets)
        forest = model.engine.forest
        kernel = _native.TreeShap(forest, leaves, base, output, *who, cover, rows, pairs)
        memo[kind] = last, kernel
    return lambda x, *rest: kernel.run(x, *rest, model.threads, again or len(x) < n_rows)


def _same_bits(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.dtype == b.dtype and np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


def _report(bar: Progress, before: float, step: float, share: float) -> None:
    bar.show(before + step * share)


def _names_and_cells(model: Served, table: Table, owner: str) -> tuple[list[str], np.ndarray]:
    """X's own, in the model's order."""
    places = find_columns(model.rules, table.names, table.width, owner)
    named = zip(places, model.rules.shown_names(), strict=True)
    names = [table.name(k) if table.names and k is not None else own for k, own in named]
    if isinstance(table, Sparse):
        return names, to_matrix(model.rules, table, owner)[:, : len(names)]
    dropped = np.full(table.n_rows, np.nan)
    return names, np.stack([dropped if k is None else _shown(table.column(k)) for k in places], 1)


def _shown(column: Column) -> np.ndarray:
    """Numbers, or else all text, since shap's plots sort a column and print its cells."""
    if column.cells is None and column.values.dtype.kind in "biuf":
        return np.where(column.is_gap(), np.nan, column.values)
    cells, rows = column.distinct()
    if not column.is_category and all(isinstance(cell, numbers.Real) for cell in cells):
        return np.array([*cells, np.nan], np.float64)[rows]
    return np.array([*map(str, cells), "NaN"], object)[rows]
