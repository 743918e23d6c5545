"""What a model records beside its trees: the leaves' cover, its classes and its objective."""

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone, ensemble

from deeptlf_runtime.importers import import_model
from tests.runtime.importers.probes import import_file

X = np.random.default_rng(0).normal(size=(120, 3))
Y = X[:, 0] - X[:, 1] * X[:, 2]
WEIGHT = 1.0 + np.arange(120) % 3
QUIET = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}


def catboost_case(policy):
    model = catboost.CatBoostRegressor(2, depth=3, grow_policy=policy, **QUIET)
    return model, WEIGHT, model.calc_leaf_indexes


def cover_cases():
    yield (model := xgboost.XGBRegressor(n_estimators=2, n_jobs=1)), WEIGHT, model.apply
    light = lightgbm.LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1)
    yield light, None, lambda rows: light.predict(rows, pred_leaf=True)
    yield from map(catboost_case, ["SymmetricTree", "Lossguide"])
    yield (model := ensemble.ExtraTreesRegressor(2, max_depth=3)), WEIGHT, model.apply
    yield (model := ensemble.GradientBoostingRegressor(n_estimators=2)), WEIGHT, model.apply


@pytest.mark.parametrize(("model", "counted", "leaves_of"), list(cover_cases()))
def test_cover_is_what_reached_each_leaf(tmp_path, model, counted, leaves_of):
    found = import_model(model.fit(X, Y, sample_weight=WEIGHT))
    second = found.trees.tree_start()[1] + 1
    for tree, own in enumerate([slice(second), slice(second, None)]):
        reached = np.bincount(leaves_of(X)[:, tree].astype(int), counted, minlength=256)
        assert_allclose(found.cover[own], reached[found.leaf_number[own]])
    if isinstance(model, catboost.CatBoost):
        model.save_model(str(tmp_path / "model"), format="json")
        assert_array_equal(import_file(tmp_path / "model").cover, found.cover)


def test_histogram_boosting_counts_rows():
    model = ensemble.HistGradientBoostingRegressor(max_iter=1).fit(X, Y, sample_weight=WEIGHT)
    found = import_model(model)
    values, counts = np.unique(model.predict(X), return_counts=True)
    assert len(values) > 1
    assert_array_equal(found.cover[found.margin.leaf_values[:, 0].argsort()], counts)


@pytest.mark.parametrize("labels", [["no", "yes"], [7, -1, 3], [True, False], [0.0, 2.0, 5.0]])
@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMClassifier(n_estimators=1, n_jobs=1, verbose=-1),
        catboost.CatBoostClassifier(1, **QUIET),
        ensemble.RandomForestClassifier(1),
        ensemble.HistGradientBoostingClassifier(max_iter=1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_classes(model, labels):
    model = clone(model).fit(X, np.resize(labels, len(X)))
    assert import_model(model).classes.tolist() == model.classes_.tolist()


def test_classes_that_a_file_does_and_does_not_record(tmp_path):
    y, path = np.arange(len(X)) % 3, tmp_path / "model.json"
    xgboost.XGBClassifier(n_estimators=1, n_jobs=1).fit(X, y).get_booster().save_model(path)
    assert import_file(path).classes.tolist() == [0, 1, 2]
    lightgbm.LGBMClassifier(n_estimators=1, verbose=-1).fit(X, y + 5).booster_.save_model(path)
    assert import_file(path).classes is None
    catboost.CatBoostClassifier(1, **QUIET).fit(X, y + 5).save_model(str(path), format="json")
    assert import_file(path).classes.tolist() == [5, 6, 7]
    for model in (xgboost.XGBRegressor(n_estimators=1), catboost.CatBoostRegressor(1, **QUIET)):
        assert import_model(model.fit(X, y)).classes is None
