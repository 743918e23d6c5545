"""The models that the estimators are compared with, each behind one small interface.

Every rival reads the raw table through `Numbers`, and the time that this takes is counted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

from benchmarks.datasets import Numbers

ROUNDS, PATIENCE = 3000, 50


class Problem(NamedTuple):
    """Training rows. `y` holds class codes if `classify`, and counts if there is an `exposure`."""

    X: pd.DataFrame
    y: np.ndarray
    classify: bool
    exposure: np.ndarray | None


# Raw rows to class probabilities, or to means (per unit of exposure).
Predictor = Callable[[pd.DataFrame], np.ndarray]


class _Prepared:
    """A problem as numeric columns, with a tenth of its rows set aside for early stopping."""

    def __init__(self, problem: Problem) -> None:
        self.reader = Numbers(problem.X)
        self.categories = [j for j, n in enumerate(self.reader.n_labels) if n]
        self.numbers = [j for j, n in enumerate(self.reader.n_labels) if not n]
        self.classify, self.counts = problem.classify, problem.exposure is not None
        self.x = self.reader.transform(problem.X)
        # A Poisson rate weighted by its exposure is the same model as a count with an offset.
        self.weight = np.ones(len(self.x)) if problem.exposure is None else problem.exposure
        self.y = problem.y / self.weight if self.counts else problem.y
        self.train, self.valid = train_test_split(
            np.arange(len(self.x)),
            test_size=0.1,
            random_state=0,
            stratify=self.y if self.classify else None,
        )

    def method(self, model: Any) -> Any:
        return model.predict_proba if self.classify else model.predict

    def predictor(self, model: Any, convert: Callable[[np.ndarray], Any]) -> Predictor:
        return lambda X: self.method(model)(convert(self.reader.transform(X)))

    def xgboost(self, **settings: Any) -> Any:
        import xgboost as xgb

        return (xgb.XGBClassifier if self.classify else xgb.XGBRegressor)(
            enable_categorical=True,
            feature_types=["c" if n else "q" for n in self.reader.n_labels],
            n_jobs=1,
            random_state=0,
            **({"objective": "count:poisson"} if self.counts else {}),
            **settings,
        )

    def linear(self, strength: float) -> Any:
        if self.classify:
            return LogisticRegression(C=1 / strength, max_iter=300)
        if self.counts:
            return PoissonRegressor(alpha=strength / len(self.x), max_iter=300)
        return Ridge(alpha=strength)


# Fits a booster to some rows and stops it on others. The result takes numbers, as in `_Prepared.x`.
_Booster = Callable[[_Prepared, np.ndarray, np.ndarray], Callable[[np.ndarray], np.ndarray]]


def _xgboost(data: _Prepared, train: np.ndarray, valid: np.ndarray) -> Any:
    model = data.xgboost(
        n_estimators=ROUNDS,
        early_stopping_rounds=PATIENCE,
        learning_rate=0.03,
        max_depth=6,
        subsample=0.8,
        colsample_bytree=0.8,
    )
    model.fit(
        data.x[train],
        data.y[train],
        sample_weight=data.weight[train],
        eval_set=[(data.x[valid], data.y[valid])],
        sample_weight_eval_set=[data.weight[valid]],
        verbose=False,
    )
    return data.method(model)


def _lightgbm(data: _Prepared, train: np.ndarray, valid: np.ndarray) -> Any:
    import lightgbm as lgb

    model = (lgb.LGBMClassifier if data.classify else lgb.LGBMRegressor)(
        objective="poisson" if data.counts else None,
        n_estimators=ROUNDS,
        learning_rate=0.03,
        colsample_bytree=0.8,
        n_jobs=1,
        random_state=0,
        verbose=-1,
    )
    model.fit(
        data.x[train],
        data.y[train],
        sample_weight=data.weight[train],
        eval_set=[(data.x[valid], data.y[valid])],
        eval_sample_weight=[data.weight[valid]],
        categorical_feature=data.categories,
        callbacks=[lgb.early_stopping(PATIENCE, verbose=False)],
    )
    return data.method(model)


def _catboost(data: _Prepared, train: np.ndarray, valid: np.ndarray) -> Any:
    import catboost as cb

    def frame(x: np.ndarray) -> pd.DataFrame:
        codes = dict.fromkeys(data.categories, int)
        return pd.DataFrame(x).fillna(dict.fromkeys(data.categories, -1)).astype(codes)

    def pool(rows: np.ndarray) -> Any:
        return cb.Pool(
            frame(data.x[rows]),
            data.y[rows],
            weight=data.weight[rows],
            cat_features=data.categories,
        )

    model = (cb.CatBoostClassifier if data.classify else cb.CatBoostRegressor)(
        iterations=ROUNDS,
        learning_rate=0.06,
        early_stopping_rounds=PATIENCE,
        thread_count=1,
        random_seed=0,
        verbose=False,
        allow_writing_files=False,
        **({"loss_function": "Poisson"} if data.counts else {}),
    )
    predict = data.method(model.fit(pool(train), eval_set=pool(valid)))
    return lambda x: predict(frame(x))


BOOSTERS: dict[str, _Booster] = {"xgboost": _xgboost, "lightgbm": _lightgbm, "catboost": _catboost}


def single(booster: _Booster, problem: Problem) -> Predictor:
    data = _Prepared(problem)
    predict = booster(data, data.train, data.valid)
    return lambda X: predict(data.reader.transform(X))


class Bag:
    """Bagged as the estimators are: five models, each stopped on its own fifth of the rows."""

    def __init__(self, booster: _Booster, problem: Problem) -> None:
        self.data = data = _Prepared(problem)
        folds = (StratifiedKFold if data.classify else KFold)(5, shuffle=True, random_state=0)
        self.splits = list(folds.split(data.x, data.y))
        self.models = [booster(data, train, valid) for train, valid in self.splits]

    def __call__(self, X: pd.DataFrame) -> np.ndarray:
        x = self.data.reader.transform(X)
        return np.mean([model(x) for model in self.models], 0, dtype=float)

    def out_of_fold(self) -> np.ndarray:
        held = [valid for _, valid in self.splits]
        parts = [model(self.data.x[rows]) for model, rows in zip(self.models, held, strict=True)]
        return np.concatenate(parts, dtype=float)[np.concatenate(held).argsort()]


def blend(bags: Sequence[Bag], problem: Problem) -> Predictor:
    """The bags' weighted mean, with the weights of least loss out of fold."""
    data, held = bags[0].data, np.stack([bag.out_of_fold() for bag in bags], -1)
    if data.classify:
        held = held[np.arange(len(held)), data.y]

    def log_of_loss(scores: np.ndarray) -> float:
        mean = held @ softmax(scores)
        if data.classify:
            return float(np.log(-np.log(mean).mean()))
        loss = mean_poisson_deviance if data.counts else mean_squared_error
        return float(np.log(loss(data.y, mean, sample_weight=data.weight)))

    weights = softmax(minimize(log_of_loss, np.zeros(len(bags)), tol=1e-8).x)
    return lambda X: np.stack([bag(X) for bag in bags], -1) @ weights


def realmlp(problem: Problem) -> Predictor:
    """Holzmüller et al. (2024), with its tuned defaults. It takes neither gaps nor an exposure."""
    import pytabkit

    data = _Prepared(problem)
    if data.counts:
        raise ValueError("RealMLP has no Poisson loss")
    impute = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
    impute.fit(data.x)

    def frame(x: np.ndarray) -> pd.DataFrame:
        filled = pd.DataFrame(impute.transform(x))
        return filled.astype(dict.fromkeys(data.categories, "category")).rename(columns=str)

    shared = {"device": "cpu", "n_threads": 1, "random_state": 0}
    # By default it would stop on accuracy and smooth its targets, which both spoil a log loss.
    model = (
        pytabkit.RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **shared)
        if data.classify
        else pytabkit.RealMLP_TD_Regressor(**shared)
    )
    return data.predictor(model.fit(frame(data.x), data.y), frame)


def random_forest(problem: Problem) -> Predictor:
    data = _Prepared(problem)
    shared = {"n_estimators": 100, "n_jobs": 1, "random_state": 0}
    model = (
        RandomForestClassifier(min_samples_leaf=3, **shared)
        if data.classify
        else RandomForestRegressor(min_samples_leaf=2, max_features=1 / 3, **shared)
    )
    return data.predictor(model.fit(data.x, data.y, sample_weight=data.weight), np.asarray)


def linear(problem: Problem) -> Predictor:
    data = _Prepared(problem)
    normal = QuantileTransformer(
        n_quantiles=min(256, len(data.x)), output_distribution="normal", random_state=0
    )
    impute = SimpleImputer(add_indicator=True, keep_empty_features=True)
    one_hot = OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=50)
    columns = make_column_transformer(
        (make_pipeline(normal, impute), data.numbers), (one_hot, data.categories)
    )
    model = data.linear(1.0).fit(columns.fit_transform(data.x), data.y, sample_weight=data.weight)
    return data.predictor(model, columns.transform)


def leaves_linear(problem: Problem) -> Predictor:
    """He et al. (2014): a linear model on the one-hot leaves of a booster."""
    data = _Prepared(problem)
    train, valid = data.train, data.valid
    booster = data.xgboost(n_estimators=100, max_depth=4, learning_rate=0.1)
    booster.fit(data.x[train], data.y[train], sample_weight=data.weight[train])
    one_hot = OneHotEncoder(handle_unknown="ignore")
    leaves = one_hot.fit_transform(booster.apply(data.x))

    def validation_loss(model: Any) -> float:
        if data.classify:
            return log_loss(data.y[valid], model.predict_proba(leaves[valid]))
        return mean_squared_error(
            data.y[valid], model.predict(leaves[valid]), sample_weight=data.weight[valid]
        )

    candidates = [
        data.linear(strength).fit(leaves[train], data.y[train], sample_weight=data.weight[train])
        for strength in (3.0, 100.0, 3000.0)
    ]
    best = min(candidates, key=validation_loss)
    return data.predictor(best, lambda x: one_hot.transform(booster.apply(x)))


RIVALS: dict[str, Callable[[Problem], Predictor]] = {
    "linear": linear,
    "random_forest": random_forest,
    **{name: partial(single, booster) for name, booster in BOOSTERS.items()},
    "leaves_linear": leaves_linear,
}
OPTIONAL: dict[str, Callable[[Problem], Predictor]] = {"realmlp": realmlp}


def installed(model: str) -> bool:
    return model != "realmlp" or find_spec("pytabkit") is not None
