"""`TreeModel`: a fitted tree model that predicts from raw rows, without its library."""

from __future__ import annotations

import numbers
import os
from dataclasses import replace
from typing import Any, Self

import numpy as np

from .categories import Categories, with_categories
from .engine import Engine
from .ensemble import Ensemble
from .explanations import Explanations
from .importers import import_file, import_model
from .predictions import Served
from .rules import Unseen


class TreeModel(Explanations):
    """A fitted XGBoost, LightGBM, CatBoost or scikit-learn tree model, with its library's results.

    Make one with `from_file` or `from_model`. It needs neither that library nor PyTorch. Threads
    may share it, a forked process may use it, and it pickles.

    Parameters
    ----------
    ensemble : Ensemble
        What an importer gives.
    n_jobs : int, optional
        As for `from_model`.

    Examples
    --------
    >>> import numpy as np, xgboost, deeptlf_runtime as dr
    >>> X = np.random.default_rng(0).normal(size=(100, 4))
    >>> booster = xgboost.XGBClassifier(n_estimators=10).fit(X, X[:, 0] > 0)
    >>> np.allclose(dr.TreeModel.from_model(booster).predict(X), booster.predict_proba(X)[:, 1])
    True
    """

    def __init__(self, ensemble: Ensemble, n_jobs: int | None = None) -> None:
        if not isinstance(ensemble, Ensemble):
            raise TypeError("make a TreeModel with TreeModel.from_file or TreeModel.from_model")
        margin, engine = ensemble.require_margin(), Engine(ensemble.trees)
        self._ensemble, self._n_jobs = replace(ensemble, trees=engine.trees), n_jobs
        self._model = Served(
            engine,
            ensemble.rules,
            margin,
            *margin.arrays(np.float32 if margin.in_float32 else np.float64),
            _threads(n_jobs),
            ensemble.leaf_number,
            ensemble.cover,
            ensemble.classes,
        )

    @classmethod
    def from_model(
        cls,
        model: Any,
        *,
        n_rounds: int | None = None,
        missing: float | None = None,
        categories: Categories | None = None,
        unseen: Unseen | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Import a fitted ensemble with constant leaves.

        Parameters
        ----------
        model
            The fitted estimator, or its booster.
        n_rounds : int, optional
            How many rounds to read. By default, it stops where the model's own `predict` stops.
        missing : float, optional
            Overrides the value that the model treats as missing, besides NaN.
        categories : dict, optional
            From a column's name or position to its labels in training order, for a model that does
            not store them, or does not say whose they are.
        unseen : {"missing", "error"}, optional
            Whether a label that training never saw is a gap or is refused. By default, it is what
            it is to the model's library.
        n_jobs : int, optional
            Threads for one call. None is one, -1 is all processors, and -2 all but one.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> booster = xgboost.XGBRegressor(n_estimators=5).fit(X, X[:, 0])
        >>> dr.TreeModel.from_model(booster, n_rounds=3).predict_leaves(X).shape
        (100, 3)
        """
        ensemble = import_model(model, n_rounds=n_rounds, missing=missing)
        return cls(ensemble, n_jobs).set_categories(categories, unseen)

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        n_rounds: int | None = None,
        missing: float | None = None,
        categories: Categories | None = None,
        unseen: Unseen | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Import a file that XGBoost, LightGBM or CatBoost saved. None of them need be installed.

        Parameters
        ----------
        path : str or path
            Its content, not its name, says which format it is.
        n_rounds, missing, categories, unseen, n_jobs
            As for `from_model`. XGBoost's files do not record their `missing`.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> xgboost.XGBRegressor(n_estimators=5).fit(X, X[:, 0]).save_model("model.ubj")
        >>> dr.TreeModel.from_file("model.ubj").predict(X).shape
        (100,)
        """
        ensemble = import_file(path, n_rounds=n_rounds, missing=missing)
        return cls(ensemble, n_jobs).set_categories(categories, unseen)

    @property
    def n_jobs(self) -> int | None:
        """Threads for one call, as in scikit-learn. It may be set."""
        return self._n_jobs

    @n_jobs.setter
    def n_jobs(self, n_jobs: int | None) -> None:
        self._model, self._n_jobs = self._model._replace(threads=_threads(n_jobs)), n_jobs

    def set_categories(self, categories: Categories | None, unseen: Unseen | None = None) -> Self:
        """Give a model that is already loaded its labels, and return it.

        Parameters
        ----------
        categories, unseen
            As for `from_model`.

        Examples
        --------
        >>> import pandas as pd, xgboost, deeptlf_runtime as dr
        >>> codes = pd.DataFrame({"size": [0, 1, 2] * 10})
        >>> model = dr.TreeModel.from_model(xgboost.XGBRegressor().fit(codes, 10 * codes["size"]))
        >>> model.set_categories({"size": ["S", "M", "L"]}).predict({"size": "L"}).round()
        array([20.], dtype=float32)
        """
        rules = with_categories(self._model.rules, categories, unseen)
        self._ensemble = replace(self._ensemble, rules=rules)
        self._model = self._model._replace(rules=rules)
        return self

    def _served(self) -> Served:
        return self._model

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._ensemble, self._n_jobs)

    def __repr__(self) -> str:
        model = self._model
        return (
            f"TreeModel(n_trees={len(model.engine.trees.roots)}, n_features={self.n_features_in_}, "
            f"n_outputs={len(model.base)}, objective={self.objective_!r})"
        )


def _threads(n_jobs: Any) -> int:
    if n_jobs is None:
        return 1
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0, got {n_jobs!r}")
    processors = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    return int(n_jobs) if int(n_jobs) > 0 else max(processors + 1 + int(n_jobs), 1)
