"""A small table with labels, and each library's model of it."""

import functools

import numpy as np
import pandas as pd
import pytest

TOWNS = ["Oslo", "Rome", "Lima", "Bern", "Pune"]
BOOSTERS = ["xgboost", "lightgbm", "catboost"]
LIBRARIES = [*BOOSTERS, "histogram"]


def table(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "floor area": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
            "town": pd.Categorical(rng.choice(TOWNS, rows), TOWNS),
            "staff": rng.integers(0, 9, rows),
            "chain": pd.Categorical(rng.integers(101, 113, rows), range(101, 113)),
        }
    )
    y = X["floor area"].fillna(2) + X.town.cat.codes % 3 + X.chain.cat.codes % 2 * X.staff / 4
    return X, y.to_numpy()


def unfitted(library, kind="Regressor", labelled=("town", "chain"), **params):
    if library == "xgboost":
        make = getattr(pytest.importorskip("xgboost"), f"XGB{kind}")
        return make(n_estimators=12, enable_categorical=True, n_jobs=1, **params)
    if library == "lightgbm":
        make = getattr(pytest.importorskip("lightgbm"), f"LGBM{kind}")
        small = {"min_data_per_group": 2, "min_child_samples": 2, "cat_smooth": 1}
        return make(n_estimators=12, n_jobs=1, verbose=-1, **small, **params)
    if library == "catboost":
        make = getattr(pytest.importorskip("catboost"), f"CatBoost{kind}")
        quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
        return make(iterations=12, cat_features=list(labelled), **quiet, **params)
    make = getattr(pytest.importorskip("sklearn.ensemble"), f"HistGradientBoosting{kind}")
    return make(max_iter=12, **params)


@functools.cache
def fitted(library):
    return unfitted(library).fit(*table())


def assert_close(found, expected):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
