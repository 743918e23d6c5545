"""`TreeModel`: a fitted tree model that predicts from raw rows, without its library."""

import numbers
import os
from dataclasses import replace
from typing import Any

import numpy as np

from .engine import Engine
from .ensemble import Ensemble
from .explanations import Explanations
from .predictions import Served


class TreeModel(Explanations):
    """A fitted XGBoost, LightGBM, CatBoost or scikit-learn tree model, with its library's results.

    Make one with `from_file` or `from_model`. It needs neither that library nor PyTorch. Threads
    may share it, a forked process may use it, and it pickles.

    Parameters
    ----------
    ensemble : Ensemble
        What an importer gives.
    n_jobs : int, optional
        Threads for one call. None is one, -1 is all processors, and -2 all but one.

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
        self._source = Served(
            engine,
            ensemble.rules,
            margin,
            *margin.arrays(np.float32 if margin.in_float32 else np.float64),
            _threads(n_jobs),
            ensemble.leaf_number,
            ensemble.cover,
            ensemble.classes,
        )

    @property
    def n_jobs(self) -> int | None:
        """Threads for one call, as in scikit-learn. It may be set."""
        return self._n_jobs

    @n_jobs.setter
    def n_jobs(self, n_jobs: int | None) -> None:
        self._source, self._n_jobs = self._source._replace(threads=_threads(n_jobs)), n_jobs

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (replace(self._ensemble, rules=self._source.rules), self._n_jobs)

    def __repr__(self) -> str:
        model = self._source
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
