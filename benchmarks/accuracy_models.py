"""The library's estimators as the accuracy benchmark runs them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import deeptlf_kernels as dk
from benchmarks.accuracy_rivals import Predictor, Problem


def _fit(classifier: type, regressor: type, problem: Problem, **settings: Any) -> Any:
    settings = {"random_state": 0, "device": "cpu"} | settings
    if problem.classify:
        return classifier(**settings).fit(problem.X, problem.y).predict_proba
    if problem.exposure is None:
        return regressor(**settings).fit(problem.X, problem.y).predict
    model = regressor(loss="poisson", **settings)
    model.fit(problem.X, problem.y, offset=np.log(problem.exposure))
    return partial(model.predict, offset=0)


deeptlf = partial(_fit, dk.DeepTLFClassifier, dk.DeepTLFRegressor)
neurotree = partial(_fit, dk.NeuroTreeClassifier, dk.NeuroTreeRegressor)
hybrid = partial(_fit, dk.HybridClassifier, dk.HybridRegressor)


def deeptlf_paper(problem: Problem) -> Predictor:
    """The paper's network and optimizer, with the settings of its authors' package."""
    import xgboost as xgb
    from pytorch_optimizer import AdaBelief

    booster = xgb.XGBClassifier if problem.classify else xgb.XGBRegressor
    return deeptlf(
        problem,
        estimator=booster(n_estimators=23, max_depth=4, learning_rate=0.5, n_jobs=1),
        unique=False,
        normalize=False,
        use_columns=False,
        hidden_sizes=(128, 128, 128),
        activation="swish",
        dropout=0.23,
        optimizer=AdaBelief,
        learning_rate=1e-3,
        weight_decay=1e-4,
        weight_averaging=0,
        n_networks=1,
    )


MODELS: dict[str, Callable[..., Predictor]] = {
    "mlp": partial(deeptlf, n_trees=0),
    "deeptlf_paper": deeptlf_paper,
    "deeptlf": deeptlf,
    "neurotree": neurotree,
    "hybrid": hybrid,
    "hybrid_single": partial(hybrid, n_networks=1),
}
_FAMILIES = dk.HybridRegressor().members
# These run only when they are named.
VARIANTS: dict[str, Callable[[Problem], Predictor]] = {
    "deeptlf_single": partial(deeptlf, n_networks=1),
    "neurotree_single": partial(neurotree, n_networks=1),
    **{f"hybrid_only_{family}": partial(hybrid, members=[family]) for family in _FAMILIES},
    **{
        f"hybrid_without_{family}": partial(hybrid, members=[f for f in _FAMILIES if f != family])
        for family in _FAMILIES
    },
}
