"""A live model is held to its own answers when it is imported."""

import json
from dataclasses import replace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble, tree

from deeptlf_runtime import TreeModel
from deeptlf_runtime.importers import common, import_model, ubjson
from tests.runtime.importers.probes import plain_table, wrap

X, Y = plain_table()
QUIET = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
FORESTS = [
    (tree.DecisionTreeRegressor, {"max_depth": 3}),
    (ensemble.RandomForestRegressor, {"n_estimators": 3}),
    (ensemble.BaggingRegressor, {"n_estimators": 3}),
    (ensemble.GradientBoostingRegressor, {"n_estimators": 3}),
]
BOOSTERS = [
    (xgboost.XGBRegressor, {"n_estimators": 3, "n_jobs": 1}),
    (lightgbm.LGBMRegressor, {"n_estimators": 3, "n_jobs": 1, "verbose": -1}),
    (catboost.CatBoostRegressor, {"iterations": 3, **QUIET}),
    (ensemble.HistGradientBoostingRegressor, {"max_iter": 3}),
]


def each(cases):
    return pytest.mark.parametrize(("base", "settings"), cases, ids=[c[0].__name__ for c in cases])


def changed(base, settings, change):
    model = base(**settings).fit(X, Y)
    own = {"predict": lambda self, rows: change(base.predict(self, rows))}
    model.__class__ = type("Own", (base,), own)
    return model


@each(FORESTS + BOOSTERS)
@pytest.mark.filterwarnings("error")
def test_a_subclass_that_changes_nothing_is_read_without_a_word(base, settings):
    model = changed(base, settings, np.asarray)
    assert_allclose(TreeModel.from_model(model).predict(X), model.predict(X), atol=1e-6)
    named = pd.DataFrame(X, columns=list("abc"))
    assert TreeModel.from_model(base(**settings).fit(named, Y)).n_features_in_ == 3


@each(FORESTS)
@pytest.mark.parametrize("n_rounds", [None, 1])
def test_a_forest_with_its_own_predict_keeps_only_its_leaves(base, settings, n_rounds):
    model = changed(base, settings, lambda values: values.clip(0))
    with pytest.raises(ValueError, match="Own's own predictions differ"):
        TreeModel.from_model(model, n_rounds=n_rounds)
    leaves = wrap(model, n_rounds=n_rounds).predict_leaves(X)
    model.__class__ = base
    assert_array_equal(leaves, wrap(model, n_rounds=n_rounds).predict_leaves(X))


@each(BOOSTERS)
@pytest.mark.parametrize("change", [np.expm1, lambda values: values["mean"]])
def test_a_booster_with_its_own_predict_keeps_its_margin(base, settings, change):
    model = changed(base, settings, change)
    served = TreeModel.from_model(model)
    assert_allclose(served.predict_margin(X)[:, 0], base.predict(model, X), atol=1e-6)
    with pytest.raises(ValueError, match="changes the model's own predict"):
        served.predict(X)


def test_a_setting_that_leaves_trees_out():
    model = lightgbm.LGBMClassifier(n_estimators=3, pred_early_stop=True, verbose=-1)
    with pytest.raises(ValueError, match="pred_early_stop"):
        TreeModel.from_model(model.fit(X, Y > 0))


@each(FORESTS + BOOSTERS)
def test_trees_that_the_importer_misreads_are_refused(monkeypatch, base, settings):
    def misread(read):
        def reader(model, options):
            found, reference = read(model, options)
            trees = found.trees._replace(links=found.trees.links[:, ::-1].copy())
            return replace(found, trees=trees), reference

        return reader

    for name, read in common.MODELS.items():
        monkeypatch.setitem(common.MODELS, name, misread(read))
    with pytest.raises(ValueError, match=r"cannot import this .* rows made from its splits"):
        import_model(base(**settings).fit(X, Y))


def rewritten(monkeypatch, edit):
    """As if a later XGBoost saved its models in another way."""
    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(X, Y), 2)
    document = json.loads(booster.save_raw("json"))
    edit(document["learner"])
    monkeypatch.setattr(ubjson, "loads", lambda data: document)
    return booster


def first_tree(learner):
    return learner["gradient_booster"]["model"]["trees"][0]


def test_a_harmless_new_key_does_not_stop_a_live_model(monkeypatch):
    booster = rewritten(monkeypatch, lambda learner: first_tree(learner).update(depths=[0]))
    assert_array_equal(TreeModel.from_model(booster).predict(X), booster.inplace_predict(X))


def test_a_new_meaning_of_an_old_key_is_caught(monkeypatch):
    booster = rewritten(
        monkeypatch, lambda part: part["learner_model_param"].update(base_score="9")
    )
    with pytest.raises(ValueError, match="raw predictions differ"):
        TreeModel.from_model(booster)


def test_a_key_that_is_gone_is_named(monkeypatch):
    booster = rewritten(monkeypatch, lambda learner: first_tree(learner).pop("default_left"))
    with pytest.raises(ValueError, match="lacks the field 'default_left'"):
        import_model(booster)


def test_the_global_generator_is_left_alone():
    model = ensemble.RandomForestRegressor(2, monotonic_cst=[1, 0, 0]).fit(X, Y)
    before = np.random.get_state()[1:3]
    assert_allclose(TreeModel.from_model(model).predict(X), model.predict(X))
    np.testing.assert_equal(np.random.get_state()[1:3], before)
