"""How `TreeModel`, `HardForest` and `SoftForest` are made of a booster, and given its labels."""

import os
from dataclasses import replace
from typing import Any, Self

from .categories import Categories, with_categories
from .ensemble import Ensemble
from .importers import ModelFile, import_model
from .rules import Unseen


class Imported:
    # A named tuple with the booster's `rules`, `margin` and `classes`, as in `Ensemble`.
    _source: Any

    @classmethod
    def _of(cls, ensemble: Ensemble, **options: Any) -> Self:
        return cls(ensemble, **options)  # type: ignore[call-arg]

    def _known_source(self, required: bool = False) -> Any:
        """A module of bare trees has none. An attribute that raised would break `hasattr`."""
        return self._source

    @classmethod
    def from_model(
        cls,
        model: Any,
        *,
        n_rounds: int | None = None,
        missing: float | None = None,
        categories: Categories | None = None,
        unseen: Unseen | None = None,
        **options: Any,
    ) -> Self:
        """Import a fitted XGBoost, LightGBM, CatBoost or scikit-learn model with constant leaves.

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
        **options
            For the constructor: a `TreeModel`'s `n_jobs`, or a module's `device` and `dtype`.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> booster = xgboost.XGBRegressor(n_estimators=5).fit(X, X[:, 0])
        >>> dr.TreeModel.from_model(booster, n_rounds=3, n_jobs=2).predict_leaves(X).shape
        (100, 3)
        """
        ensemble = import_model(model, n_rounds=n_rounds, missing=missing)
        rules = with_categories(ensemble.rules, categories, unseen)
        return cls._of(replace(ensemble, rules=rules), **options)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *args: Any, **options: Any) -> Self:
        """Import a file that XGBoost, LightGBM or CatBoost saved. None of them need be installed.

        Parameters
        ----------
        path : str or path
            Its content, not its name, says which format it is.
        *args, **options
            All that `from_model` takes after the model. XGBoost's files do not record their
            `missing`, and that of a Booster which stopped early needs `n_rounds`.

        Examples
        --------
        >>> import numpy as np, xgboost, deeptlf_runtime as dr
        >>> X = np.random.default_rng(0).normal(size=(100, 4))
        >>> xgboost.XGBRegressor(n_estimators=5).fit(X, X[:, 0]).save_model("model.ubj")
        >>> dr.TreeModel.from_file("model.ubj").predict(X).shape
        (100,)
        """
        return cls.from_model(ModelFile.read(path), *args, **options)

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
        source = self._known_source(required=True)
        self._source = source._replace(rules=with_categories(source.rules, categories, unseen))
        return self
