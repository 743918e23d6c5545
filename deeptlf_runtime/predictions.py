"""What `TreeModel` and `HardForest` do with raw rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import _native
from .engine import Engine
from .ensemble import Margin
from .imported import Imported
from .matrix import at_hand, matrices
from .reading.table import Sparse, as_array, read_table
from .rules import InputRules


class Served(NamedTuple):
    """All that one call needs of a model."""

    engine: Engine
    rules: InputRules
    margin: Margin  # for its link and shape: the values are the next three
    leaves: np.ndarray  # as `Margin.arrays` gives them
    base: np.ndarray
    tree_output: np.ndarray | None
    threads: int
    leaf_number: np.ndarray | None  # as in `Ensemble`
    cover: np.ndarray | None
    classes: np.ndarray | list[np.ndarray] | None


# From a forest, a matrix for it and the number of that matrix's first row, to each row's result.
Step = Callable[[_native.Forest, np.ndarray, int], np.ndarray]


class Predictions(Imported):
    def _served(self) -> Served:
        return self._source

    def predict(self, X: Any, base_margin: Any = None) -> np.ndarray | list[np.ndarray]:
        """The prediction with the objective's link applied, as a booster's own `predict` gives it.

        Parameters
        ----------
        X : array, sparse matrix, pandas, Polars or Arrow table, record or list of records
            A record is a dict of single values. Where the model has names, tables and records are
            matched by name, in any order, and other columns are ignored.
        base_margin : number, or array of shape [B] or [B, P], optional
            An offset on the link scale, such as the log of an exposure. It does what the library's
            own does: in XGBoost it replaces the base score, and elsewhere it is added.

        Returns
        -------
        Array of shape [B] for one output, and [B, P] for more
            Classes get probabilities, in the booster's order; of two classes, a booster gives only
            the second's. A scikit-learn classifier of several targets gets a list.

        Examples
        --------
        >>> import pandas as pd, xgboost, deeptlf_runtime as dr
        >>> X = pd.DataFrame({"age": range(20, 80), "town": pd.Categorical(["Oslo", "Bern"] * 30)})
        >>> booster = xgboost.XGBClassifier(enable_categorical=True).fit(X, X.town == "Oslo")
        >>> dr.TreeModel.from_model(booster).predict({"town": "Oslo", "age": None}) > 0.9
        array([ True])
        """
        model = self._served()
        return model.margin.shaped(self._margins(model, X, base_margin, model.margin.link.inverse))

    def predict_margin(self, X: Any, base_margin: Any = None) -> np.ndarray:
        """The raw prediction before the link, `[B, P]`.

        Parameters
        ----------
        X, base_margin
            As for `predict`.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> booster = xgboost.XGBClassifier(n_estimators=5).fit(X, X[:, 0] > 0)
        >>> dr.TreeModel.from_model(booster).predict_margin(X).shape
        (100, 1)
        """
        return self._margins(self._served(), X, base_margin, np.asarray)

    def predict_leaves(self, X: Any) -> np.ndarray:
        """The leaf that each row reaches in each tree, `[B, T]`, as the model's library numbers it.

        Parameters
        ----------
        X
            As for `predict`.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> booster = xgboost.XGBRegressor(n_estimators=5).fit(X, X[:, 0])
        >>> np.array_equal(dr.TreeModel.from_model(booster).predict_leaves(X), booster.apply(X))
        True
        """
        model = self._served()
        if (number := model.leaf_number) is None:
            raise ValueError(
                "this model was stored by a release that did not keep its library's leaf numbers: "
                "import it again, with from_model or from_file"
            )

        def step(forest: _native.Forest, x: np.ndarray, start: int) -> np.ndarray:
            return number[_native.leaf_index(forest, x, model.threads) + model.engine.first_leaf]

        return self._each_run(model, read_table(X), step, len(model.engine.first_leaf))

    def _margins(
        self, model: Served, X: Any, base_margin: Any, link: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        x = at_hand(model.rules, X, type(self).__name__)
        if x is not None:
            bias = model.base if base_margin is None else _bias(model, base_margin, len(x))(0, None)
            return link(self._sum(model, model.engine.forest, x, bias))
        table = read_table(X)
        offsets = None if base_margin is None else _bias(model, base_margin, table.n_rows)

        def step(forest: _native.Forest, x: np.ndarray, start: int) -> np.ndarray:
            bias = model.base if offsets is None else offsets(start, start + len(x))
            return link(self._sum(model, forest, x, bias))

        return self._each_run(model, table, step, len(model.base))

    def _sum(
        self, model: Served, forest: _native.Forest, x: np.ndarray, bias: np.ndarray
    ) -> np.ndarray:
        return _native.hard_forest(forest, x, model.leaves, bias, model.tree_output, model.threads)

    def _each_run(self, model: Served, table: Any, step: Step, width: int) -> np.ndarray:
        features, forest = None, model.engine.forest
        if isinstance(table, Sparse) and not model.rules.derived:
            features, forest = model.engine.narrow
        done = 0
        for x in matrices(model.rules, table, type(self).__name__, model.threads, features, width):
            part = step(forest, x, done)
            if len(x) == table.n_rows:
                return part
            if not done:
                result = np.empty((table.n_rows, *part.shape[1:]), part.dtype)
            result[done : done + len(x)] = part
            done += len(x)
            del x  # so that the next run can have its memory
        return result

    @property
    def feature_names_in_(self) -> np.ndarray | None:
        """The names of X's columns, as the model stores them."""
        names = model.rules.names if (model := self._known_source()) else None
        return None if names is None else np.array(names, object)

    @property
    def n_features_in_(self) -> int | None:
        """The number of X's columns."""
        return model.rules.n_features if (model := self._known_source()) else None

    @property
    def categories_(self) -> dict[str | int, list[Any]] | None:
        """Each column's labels in training order, by its name, or by position if it has none."""
        if not (model := self._known_source()):
            return None
        rules = model.rules
        labels = {**rules.known, **rules.labels}
        return {
            rules.key(j): list(labels[j]) for j in sorted(labels) if j not in rules.doubtful
        } or None

    @property
    def classes_(self) -> np.ndarray | list[np.ndarray] | None:
        """A classifier's classes, in the order of its probabilities; a list for several targets."""
        return model.classes if (model := self._known_source()) else None

    @property
    def objective_(self) -> str | None:
        """The objective, by its library's name."""
        return (model.margin.link.objective or None) if (model := self._known_source()) else None


def _bias(model: Served, base_margin: Any, n_rows: int) -> Callable[[int, int | None], np.ndarray]:
    """Where the sums of a run of rows start."""
    shape = n_rows, len(model.base)
    try:
        offsets = np.ma.filled(as_array(base_margin), np.nan)
        offsets = offsets if offsets.dtype.kind in "biuf" else offsets.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"base_margin must hold numbers: {error}") from None
    # XGBoost reads a flat array row by row, and LightGBM output by output.
    if offsets.shape not in ((), shape, (n_rows * shape[1],) if 1 in shape else ()):
        raise ValueError(f"base_margin must have shape {shape}, got {offsets.shape}")
    if offsets.size and np.isnan(offsets.min()):
        raise ValueError("base_margin has a gap: every row needs its offset")
    offsets = np.broadcast_to(offsets, shape) if offsets.ndim == 0 else offsets.reshape(shape)

    def run(start: int, end: int | None) -> np.ndarray:
        own = np.array(offsets[start:end], model.base.dtype, order="C")
        return own if model.margin.offset_replaces_base else own + model.base

    return run
