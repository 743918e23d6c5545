"""`HardForest` as its users meet it: a raw frame in, and the library's own prediction out."""

import pickle
import subprocess
import sys
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

from deeptlf_kernels import HardForest
from tests.runtime.importers.probes import classes, plain_table

TOWNS = ["Oslo", "Rome", "Lima", "Pune", "Kobe"]
QUIET = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
MODELS = {
    "xgboost.ubj": lambda: xgboost.XGBClassifier(n_estimators=5, enable_categorical=True),
    "xgboost.json": lambda: xgboost.XGBClassifier(n_estimators=5, enable_categorical=True),
    "lightgbm.txt": lambda: lightgbm.LGBMClassifier(
        n_estimators=5, min_data_per_group=5, verbose=-1
    ),
    "catboost.cbm": lambda: catboost.CatBoostClassifier(5, depth=3, cat_features=[2], **QUIET),
    "catboost.json": lambda: catboost.CatBoostClassifier(5, depth=3, cat_features=[2], **QUIET),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=5),
    "forest": lambda: RandomForestClassifier(5, random_state=0),
}


def frame(seed, name):
    X, y = plain_table(seed)
    town = classes(X[:, 2], 5)
    rows = pd.DataFrame({"net size": X[:, 0], "age": np.where(X[:, 1] > 1, np.nan, X[:, 1])})
    rows["town"] = town if name == "forest" else pd.Categorical.from_codes(town, TOWNS)
    return rows, y + 2 * (town % 2)


def unstored(name):
    """XGBoost stores labels from 3.1 on."""
    old = tuple(map(int, xgboost.__version__.split(".")[:2])) < (3, 1)
    return {"categories": {"town": TOWNS}} if old and "xgboost" in name else {}


class Case(NamedTuple):
    name: str
    booster: Any
    module: HardForest
    rows: pd.DataFrame
    expected: np.ndarray


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    found = {}
    for name, make in MODELS.items():
        for n_classes in (2, 3):
            (X, y), (rows, _) = frame(0, name), frame(1, name)
            booster = make().fit(X, classes(y, n_classes))
            path = tmp_path_factory.mktemp("models") / name
            if "." in name:
                saver = getattr(booster, "booster_", booster)
                saver = booster.get_booster() if "xgboost" in name else saver
                saver.save_model(str(path), *["json"] * (name == "catboost.json"))
            read, source = (
                (HardForest.from_file, path) if "." in name else (HardForest.from_model, booster)
            )
            module = read(source, **unstored(name))
            expected = booster.predict_proba(rows)
            expected = expected[:, 1] if n_classes == 2 and name != "forest" else expected
            found[name, n_classes] = Case(name, booster, module, rows, expected)
    return found


@pytest.fixture(params=[(name, n) for name in MODELS for n in (2, 3)], ids=str)
def case(request, cases):
    return cases[request.param]


def test_predict_is_the_librarys(case):
    for module in (case.module, HardForest.from_model(case.booster, **unstored(case.name))):
        found = module.predict(case.rows)
        assert found.shape == case.expected.shape
        assert_allclose(found, case.expected, rtol=0, atol=1e-6)


def test_a_row_alone_or_in_another_container_gives_the_same(case):
    module, rows = case.module, case.rows
    whole = module.predict(rows)
    assert_array_equal(
        np.concatenate([module.predict(rows[k : k + 1]) for k in range(9)]), whole[:9]
    )
    assert module.predict(rows[:0]).shape == whole[:0].shape
    as_enum = {} if case.name == "forest" else {"town": pl.Enum(TOWNS)}
    assert_array_equal(module.predict(pl.DataFrame(rows.to_dict("list")).cast(as_enum)), whole)


def test_the_module_takes_its_own_tensor(case):
    x = case.module.to_tensor(case.rows)
    assert x.shape == (len(case.rows), case.module.forest.n_features)
    margin = case.module(x)
    assert margin.dtype == torch.float32 and margin.dim() == 2
    if case.name != "forest":
        margin = margin.sigmoid()[:, 0] if margin.shape[1] == 1 else margin.softmax(1)
    assert_allclose(margin, case.expected, rtol=0, atol=1e-6)


def test_an_absent_column_is_named(case):
    with pytest.raises(ValueError, match=r"lacks columns that HardForest .*'age'"):
        case.module.predict(case.rows.drop(columns="age"))


def test_a_pickle_reads_frames_without_any_tree_library(cases, tmp_path):
    stored = [(case.module, case.rows, case.module.predict(case.rows)) for case in cases.values()]
    (path := tmp_path / "modules").write_bytes(pickle.dumps(stored))
    script = (
        "import pickle, sys\n"
        "sys.modules.update(xgboost=None, lightgbm=None, catboost=None, sklearn=None)\n"
        "for module, rows, expected in pickle.loads(open(sys.argv[1], 'rb').read()):\n"
        "    assert (module.predict(rows) == expected).all()"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_rounds_missing_and_sparse_rows(tmp_path):
    X, y = plain_table()
    X[::3, 0], X[::4, 1] = -999, 0
    booster = xgboost.XGBRegressor(n_estimators=6, missing=-999).fit(X, y)
    booster.get_booster().save_model(tmp_path / "model.ubj")
    for module in (
        HardForest.from_model(booster, n_rounds=4),
        HardForest.from_file(tmp_path / "model.ubj", n_rounds=4, missing=-999),
    ):
        for rows in (X, X.tolist(), scipy.sparse.csr_matrix(X)):
            assert_array_equal(module.predict(rows), booster.predict(rows, iteration_range=(0, 4)))


def test_a_lightgbm_random_forest_predicts_the_mean_of_its_trees():
    X, y = plain_table()
    settings = {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1, "verbose": -1}
    booster = lightgbm.LGBMRegressor(n_estimators=5, **settings).fit(X, y)
    module = HardForest.from_model(booster)
    assert_allclose(module.predict(X), booster.predict(X))
    assert_allclose(module(module.to_tensor(X))[:, 0], booster.predict(X, raw_score=True), 1e-6)


def test_a_model_that_is_no_sum_of_leaves_is_refused():
    booster = lightgbm.LGBMRegressor(n_estimators=2, linear_tree=True, verbose=-1)
    with pytest.raises(ValueError, match="linear leaves"):
        HardForest.from_model(booster.fit(*plain_table()))
