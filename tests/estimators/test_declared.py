"""An inner estimator's settings keep their meaning, and values past float32's range are named."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_array_equal
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBRegressor

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.fitting.ensembles import unfitted
from tests.estimators.common import quick, table
from tests.runtime.importers.probes import plain_table

X, Y = (values.astype(np.float32).astype(np.float64) for values in plain_table())
CATBOOST = {"iterations": 3, "depth": 3, "verbose": 0, "allow_writing_files": False}
TREE = DecisionTreeClassifier(max_depth=3, class_weight={1: 30})


@pytest.mark.parametrize(
    "estimator",
    [
        LGBMClassifier(n_estimators=3, class_weight={1: 30}, verbose=-1),
        RandomForestClassifier(3, class_weight={1: 30, 2: 1, 7: 5}),
        AdaBoostClassifier(TREE, n_estimators=3),
        BaggingClassifier(TREE, n_estimators=3),
        CatBoostClassifier(class_weights={1: 30, 2: 1}, **CATBOOST),
        CatBoostClassifier(class_names=[2, 1], class_weights=[1, 30], **CATBOOST),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_class_weight_names_the_users_classes(estimator):
    y, estimator = 1 + (Y > 0), unfitted(estimator).set_params(random_state=0)
    model = quick(dk.DeepTLFClassifier, estimator=estimator, unique=False, max_epochs=1)
    model.set_params(validation_fraction=0).fit(X, y)
    expected = dk.Forest.from_model(estimator.fit(X.astype("f4"), y))
    for name, field in expected.state().items():
        np.testing.assert_array_equal(model.forest_.state()[name], field, err_msg=name)


def test_class_weight_with_a_key_that_is_no_class():
    model = quick(dk.DeepTLFClassifier, estimator=RandomForestClassifier(class_weight={0: 3}))
    with pytest.raises(ValueError, match="estimator's class_weight has the key 0"):
        model.fit(X, np.where(Y > 0, "yes", "no"))


@pytest.mark.parametrize("missing", [0, -999, 0.1])
@pytest.mark.parametrize("frozen", [False, True])
def test_missing_marks_gaps_for_the_trees_and_the_network(frozen, missing, tmp_path):
    rows, y = table(100)
    rows = rows[["size"] if frozen else ["size", "colour", "day"]]
    marked = rows.fillna({"size": missing})

    def fitted(rows, missing):
        booster = XGBRegressor(n_estimators=3, missing=missing)
        estimator = FrozenEstimator(booster.fit(rows, y)) if frozen else booster
        return quick(dk.DeepTLFRegressor, estimator=estimator).fit(rows, y)

    fitted(marked, missing).save(tmp_path / "model")
    model, expected = dk.load(tmp_path / "model"), fitted(rows, np.nan).predict(rows)
    assert pd.isna(rows["size"]).any()
    for same in (rows, marked):
        assert_array_equal(model.predict(same), expected)


def holding(value, others=1.0):
    return np.where(np.arange(len(Y)) == 3, value, abs(Y) * others)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("loss", "given", "message"),
    [
        ("absolute_error", {"y": holding(1e300)}, r"^y holds 1e\+300"),
        ("absolute_error", {"offset": holding(-1e300, 0)}, r"^offset holds -1e\+300"),
        ("gamma", {"y": holding(1e-300)}, r"^y holds 1e-300"),
        ("poisson", {"offset": holding(1e300)}, r"^offset holds 1e\+300"),
        ("squared_error", {"eval_set": (X, holding(1e300))}, r"^eval_set's y holds 1e\+300"),
        ("squared_error", {"sample_weight": holding(1e300)}, "^sample_weight"),
    ],
)
def test_a_value_past_float32_is_named(loss, given, message):
    with pytest.raises(ValueError, match=message + ".* range of float32"):
        quick(dk.DeepTLFRegressor, loss=loss).fit(**{"X": X, "y": abs(Y)} | given)


def test_large_values_that_can_be_scaled_or_have_no_weight_are_taken():
    model = quick(dk.NeuroTreeRegressor, max_epochs=1)
    assert np.isfinite(model.fit(X * 1e300, Y * 1e300).predict(X * 1e300)).all()
    assert abs(model.fit(X, holding(1e300), sample_weight=holding(0)).predict(X)).max() < 10
