"""`TreeDrivenEncoder`: a table to the bits of a tree ensemble's splits."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from deeptlf_runtime import _native
from deeptlf_runtime.categories import Categories, with_categories
from deeptlf_runtime.engine import Engine
from deeptlf_runtime.importers import ModelFile, import_model
from deeptlf_runtime.matrix import settled, to_matrix
from deeptlf_runtime.reading.names import find_columns
from deeptlf_runtime.reading.table import read_table
from deeptlf_runtime.rules import Unseen

from ..forest import from_trees
from ..nn.rule_names import rule_names, show_labels
from ..ops import encode, unpack
from .fitting.cloning import AroundEnsemble, unfitted
from .fitting.default_booster import fit_default
from .tables.schema import Schema

# What one run of rows may take while it is read and encoded.
CHUNK_BYTES = 1 << 24
# Bytes of scratch for each cell of X while it is read.
_SCRATCH = 32


@dataclass(eq=False, repr=False)
class TreeDrivenEncoder(AroundEnsemble, TransformerMixin, BaseEstimator):
    """Encode each row as one bit per inner node of a tree ensemble: 0 for left, 1 for right.

    Parameters
    ----------
    estimator : tree ensemble, optional
        An XGBoost, LightGBM, CatBoost or scikit-learn estimator, a clone of which `fit` fits. X is
        then read by that library's rules. The default is XGBoost behind a reader of raw tables,
        for which an unseen label counts as missing. For a fitted model, see `from_model`.
    unique : bool, default False
        Give each distinct test one bit, in order of first use. `apply` and `predict_margin` still
        use the whole trees.
    n_rounds : int, optional
        Use this many rounds (trees, in a random forest), instead of stopping where the model's own
        `predict` stops.
    missing : float, optional
        A value that counts as missing besides NaN, instead of the model's own. With the default
        estimator it applies to columns of numbers, and `to_tensor` gives NaN for it.
    categories, unseen : optional
        As for `TreeModel.from_model`. They need an `estimator`.

    Attributes
    ----------
    estimator_ : the fitted ensemble; after `from_file`, the file's content.
    forest_ : the `Forest` whose nodes are the columns of `transform`.
    n_features_in_, feature_names_in_ : as everywhere in scikit-learn.

    Examples
    --------
    >>> import pandas as pd, deeptlf_kernels as dk
    >>> X = pd.DataFrame({"age": range(20, 60), "city": ["Oslo", "Rome"] * 20})
    >>> encoder = dk.TreeDrivenEncoder(unique=True).fit(X, X.age >= 40)
    >>> encoder.get_feature_names_out()[0]
    'age >= 40 or missing'
    >>> encoder.transform(X)[[0, -1], 0].tolist()
    [0, 1]
    """

    estimator: Any = None
    unique: bool = False
    _: KW_ONLY
    n_rounds: int | None = None
    missing: float | None = None
    categories: Categories | None = None
    unseen: Unseen | None = None

    @classmethod
    def from_model(cls, model: Any, unique: bool = False, **options: Any) -> Self:
        """A fitted encoder around a fitted model, which `fit` and `clone` will never refit.

        Parameters
        ----------
        model : a fitted XGBoost, LightGBM, CatBoost or scikit-learn ensemble
        unique, **options
            As for the constructor, with `n_rounds`, `missing`, `categories` and `unseen`.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_kernels as dk
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> booster = xgboost.XGBRegressor(n_estimators=5).fit(X, X[:, 0])
        >>> np.array_equal(dk.TreeDrivenEncoder.from_model(booster).apply(X), booster.apply(X))
        True
        """
        frozen = model if isinstance(model, FrozenEstimator) else FrozenEstimator(model)
        return cls(frozen, unique, **options).fit(None)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *args: Any, **options: Any) -> Self:
        """As `from_model`, for a file that XGBoost, LightGBM or CatBoost saved.

        The encoder keeps the file's content, and needs none of those libraries.

        Parameters
        ----------
        path : str or path
            A file from `save_model`. Its content, not its name, says which format it is.
        *args, **options
            As for `from_model`.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_kernels as dk
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> xgboost.XGBRegressor(n_estimators=5).fit(X, X[:, 0]).save_model("model.ubj")
        >>> dk.TreeDrivenEncoder.from_file("model.ubj").predict_margin(X).shape
        (100,)
        """
        return cls.from_model(ModelFile.read(path), *args, **options)

    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """Fit the ensemble, passing `fit_params` to its `fit`. A frozen one only has X checked."""
        if not isinstance(self.unique, bool | np.bool_):
            raise TypeError(f"unique must be True or False, got {self.unique!r}")
        if not isinstance(self.missing, Real | None):
            raise TypeError(f"missing must be a number or None, got {self.missing!r}")
        if self.estimator is None and (self.categories or self.unseen):
            raise ValueError("categories and unseen need an estimator: the default learns labels")
        table = None if X is None and self._is_frozen() else read_table(X)
        model, schema = self._fit_model(X, y, fit_params)
        missing = self.missing if schema is None else None
        ensemble = import_model(model, n_rounds=self.n_rounds, missing=missing)
        rules = with_categories(ensemble.rules, self.categories, self.unseen)
        if schema is not None:
            rules = replace(rules, names=tuple(schema.names) if schema.named else None)
        elif table is not None:
            rules = settled(rules, table, type(self).__name__, trained_on=not self._is_frozen())
            to_matrix(rules, next(table.parts(1)), type(self).__name__)

        self._ensemble, self._schema = replace(ensemble, rules=rules), schema
        self._missing, self.estimator_ = self.missing, model
        forest = from_trees(ensemble.trees)
        self.forest_ = forest.unique() if self.unique else forest
        self.n_features_in_ = rules.n_features
        for stale in ("feature_names_in_", "_engine"):
            self.__dict__.pop(stale, None)
        if rules.names is not None:
            self.feature_names_in_ = np.array(rules.names, dtype=object)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The bits, as uint8 `[rows, forest_.n_nodes]`. X is read as in `to_tensor`."""
        check_is_fitted(self)
        n = self.forest_.n_nodes

        def bits(x: np.ndarray) -> np.ndarray:
            return unpack(encode(torch.from_numpy(x), self.forest_), n, torch.uint8).numpy()

        return self._map(X, bits, n, np.uint8)

    def apply(self, X: Any) -> np.ndarray:
        """`[rows, trees]`: the leaf reached, in the source library's own numbering."""
        check_is_fitted(self)
        engine, number = self._engine, self._ensemble.leaf_number

        def numbers(x: np.ndarray) -> np.ndarray:
            leaves = _native.leaf_index(engine.forest, x, torch.get_num_threads())
            return number[leaves + engine.first_leaf]

        return self._map(X, numbers, len(engine.first_leaf), np.int64)

    def predict_margin(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """The source model's raw prediction, before its link: float64, in its library's shape."""
        check_is_fitted(self)
        forest, margin = self._engine.forest, self._ensemble.require_margin()
        values = margin.arrays(np.float64)

        def total(x: np.ndarray) -> np.ndarray:
            return _native.hard_forest(forest, x, *values, torch.get_num_threads())

        return margin.shaped(self._map(X, total, len(margin.base), np.float64))

    def to_tensor(self, X: Any) -> torch.Tensor:
        """X as the numeric tensor that `encode` takes with `forest_`.

        X is an array, a sparse matrix or a data frame, with the columns of training. The result is
        float32, or float64 where the ensemble's library compares in float64.
        """
        check_is_fitted(self)
        if self._schema is None:
            return torch.from_numpy(to_matrix(self._ensemble.rules, X, type(self).__name__))
        return torch.from_numpy(self._schema.transform(X, type(self).__name__, self._missing))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """For each bit, the condition under which it is 1, such as `age >= 37.5`."""
        check_is_fitted(self)
        rules, schema = self._ensemble.rules, self._schema
        names = rules.shown_names()
        if input_features is not None:
            try:
                places = find_columns(rules, input_features, len(input_features), "the model")
            except ValueError as error:
                fault = (
                    "is not equal to feature_names_in_"
                    if rules.names
                    else "should have length equal to n_features_in_"
                )
                raise ValueError(f"input_features {fault}: {error}") from None
            names = ["" if j is None else str(input_features[j]) for j in places]
        names = rules.tensor_names([name or f"x{j}" for j, name in enumerate(names)])
        labelled = show_labels(rules)

        def show(feature: int, value: np.floating) -> str:
            if schema is not None:
                return schema.columns[feature].show(float(value))
            return labelled(feature, value)

        return np.array(rule_names(self.forest_, self._ensemble.inclusive, names, show), object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.target_tags.required = True
        model = self.estimator.estimator if self._is_frozen() else self.estimator
        if isinstance(model, BaseEstimator):
            inner = get_tags(model)
            tags.input_tags.allow_nan = inner.input_tags.allow_nan
            tags.input_tags.sparse = inner.input_tags.sparse
            tags.target_tags.required = inner.target_tags.required
        tags.target_tags.required &= not self._is_frozen()
        return tags

    def _is_frozen(self) -> bool:
        return isinstance(self.estimator, FrozenEstimator)

    def _fit_model(self, X: Any, y: Any, fit_params: dict[str, Any]) -> tuple[Any, Schema | None]:
        if self.estimator is None:
            return fit_default(X, y, fit_params, self.missing)
        if self._is_frozen():
            return self.estimator.estimator, None
        if not hasattr(self.estimator, "fit"):
            raise TypeError(
                f"estimator must have a fit method, got {type(self.estimator).__name__}. "
                "For a model that is already trained, use TreeDrivenEncoder.from_model."
            )
        model = unfitted(self.estimator)
        model.fit(X, y, **fit_params)
        return model, None

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._ensemble.trees)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_engine"}

    def _map(
        self, X: Any, read: Callable[[np.ndarray], np.ndarray], width: int, dtype: type
    ) -> np.ndarray:
        """`read` of the rows, a run at a time, so that only the result grows with X."""
        table = read_table(X)
        result = np.empty((table.n_rows, width), dtype)
        row_bytes = _SCRATCH * self.forest_.n_features + 3 * width * result.itemsize
        done = 0
        for part in table.parts(CHUNK_BYTES // row_bytes + 1):
            result[done : done + part.n_rows] = read(self.to_tensor(part).numpy())
            done += part.n_rows
        return result
