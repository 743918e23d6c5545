import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xgboost as xgb
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV

from deeptlf_kernels import (
    DeepTLFClassifier,
    DeepTLFRegressor,
    Forest,
    NeuroTreeClassifier,
    NeuroTreeRegressor,
    TreeDrivenEncoder,
    encode,
    load,
    unpack,
)

from .common import CLASSIFIERS, ESTIMATORS, REGRESSORS, problem, quick, reloaded, scores, table

ENSEMBLES = [
    xgb.XGBRegressor(n_estimators=10, max_depth=3, n_jobs=1),
    LGBMRegressor(n_estimators=10, verbose=-1, n_jobs=1),
    CatBoostRegressor(iterations=10, depth=3, verbose=False, allow_writing_files=False),
    RandomForestRegressor(n_estimators=4, max_depth=4),
    HistGradientBoostingRegressor(max_iter=10),
]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_container_and_dtype_do_not_change_the_model(kind):
    X, y = problem(kind)
    forms = [
        (X.astype({"colour": "category", "town": "category", "count": float}), pd.Series(y)),
        (X.convert_dtypes(dtype_backend="pyarrow"), pd.Series(y).convert_dtypes()),
        (pl.from_pandas(X), pl.Series(y)),
        (X.to_numpy(), y.tolist()),
    ]
    expected = scores(quick(kind).fit(X, y), X)
    for other, target in forms:
        assert_array_equal(scores(quick(kind).fit(other, target), other), expected)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_useless_and_extreme_columns_do_no_harm(kind):
    X, y = table(900)
    X = X.assign(
        size=np.exp(20 * X["size"]) * 1e200,
        count=X["count"] + 10**15,
        constant=7,
        empty=None,
        word="same",
        identifier=[f"row-{i}" for i in range(900)],
    )
    assert quick(kind, max_epochs=15).fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.75


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize("cell", [None, 1.0, "a"])
def test_a_table_without_information_predicts_the_mean(kind, cell):
    X, y = [[cell]] * 100, np.tile([4.0, 6.0], 50)
    assert_allclose(quick(kind).fit(X, y).predict(X), 5, atol=0.4)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_a_gap_can_be_the_signal(kind):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 400).astype(float)
    X = np.where(y, np.nan, rng.normal(size=400))[:, None]
    assert quick(kind, max_epochs=15).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_rows_are_predicted_alone_and_may_hold_new_values(kind):
    X, y = problem(kind)
    model = quick(kind, n_networks=2).fit(X, y)
    alone = [scores(model, X[i : i + 1])[0] for i in range(8)]
    assert_allclose(alone, scores(model, X)[:8], rtol=1e-12, atol=1e-12)
    assert len(model.predict(X[:0])) == 0

    unseen = scores(model, X.assign(town="Atlantis", colour="mauve", count=np.nan, size=np.inf))
    assert np.isfinite(unseen).all()
    assert_array_equal(
        unseen, scores(model, X.assign(town=None, colour=None, count=None, size=1e9))
    )


@pytest.mark.parametrize(
    "classes",
    [
        [False, True],
        [-7, 3, 2**60 + 1],
        [0.5, 1.0, 4.5],
        ["é", "a\nb", ""],
        [b"a", b"b"],
        np.array(["a", "b"], "T"),
        [1, "one", 2.5],
        [dt.date(2024, 1, 1), dt.date(2024, 6, 1)],
        np.array(["2024-01-01", "2024-06-01"], "datetime64[ns]"),
    ],
    ids=str,
)
def test_labels_of_any_type_come_back_also_from_a_file(classes, tmp_path):
    codes = np.arange(120) % len(classes)
    y = [classes[code] for code in codes] if isinstance(classes, list) else classes[codes]
    model = quick(DeepTLFClassifier, max_epochs=12).fit(codes[:, None], y)
    model.save(tmp_path / "model")
    for each in (model, load(tmp_path / "model")):
        assert list(each.predict(codes[:, None])) == list(y)
        assert each.classes_.dtype == model.classes_.dtype


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_classes_of_one_or_two_rows(kind):
    X, _ = table(63)
    y = ["big"] * 60 + ["pair", "pair", "single"]
    probability = quick(kind, n_networks=2).fit(X, y).predict_proba(X)
    assert probability.shape == (63, 3)
    assert_allclose(probability.sum(axis=1), 1)
    assert quick(kind).fit(X[59:61], y[59:61]).classes_.tolist() == ["big", "pair"]


def test_a_class_for_each_row_is_a_warning():
    with pytest.warns(UserWarning, match="30 classes in 30 rows.*regressor"):
        quick(NeuroTreeClassifier).fit(table(30)[0], np.arange(30))


def test_bad_labels():
    X, y = problem(NeuroTreeClassifier, 20)
    model = quick(NeuroTreeClassifier)
    with pytest.raises(ValueError, match=r"y contains NaN.*row 19"):
        model.fit(X, pd.Series([*y[1:], None], dtype="category"))
    with pytest.raises(ValueError, match="eval_set's y has the class maybe"):
        model.fit(X, y, eval_set=(X, ["maybe"] * 20))
    with pytest.raises(ValueError, match="class_weight has the key 'Yes'"):
        model.set_params(class_weight={"Yes": 2}).fit(X, y)


@pytest.mark.parametrize("estimator", ENSEMBLES, ids=lambda e: type(e).__name__)
def test_any_ensemble_is_fitted_on_the_raw_table(estimator):
    X, y = table(400)
    model = quick(DeepTLFRegressor, estimator=estimator, use_columns=False, max_epochs=10)
    assert model.fit(X, y).score(X, y) > 0.6
    assert_array_equal(model.predict(X), clone(model).fit(X, y).predict(X))


@pytest.mark.parametrize("estimator", ENSEMBLES, ids=lambda e: type(e).__name__)
def test_a_frozen_ensemble_keeps_its_trees_and_its_rules(estimator, tmp_path):
    X, y = table(400)
    X = X[["size", "count", "colour"]].replace("blü", "blue").astype({"colour": "category"})
    source = clone(estimator)
    if isinstance(source, xgb.XGBRegressor):
        source.set_params(enable_categorical=True)
    elif isinstance(source, CatBoostRegressor | RandomForestRegressor):
        X = X.drop(columns="colour")
    source.fit(X, y)
    model = clone(quick(DeepTLFRegressor, estimator=FrozenEstimator(source), unique=False))
    model.fit(X[:100], y[:100])
    bits = unpack(encode(model.to_tensor(X), model.forest_), model.forest_.n_nodes)
    assert_array_equal(bits, TreeDrivenEncoder.from_model(source).transform(X))
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model", "cpu")
    assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match=r"set_params\(estimator"):
        loaded.fit(X, y)


def test_a_forest_is_taken_as_it_is():
    X = 1e6 + np.random.default_rng(0).uniform(-8, 8, (300, 2))
    y = (X[:, 0] >= 1e6).astype(float)
    forest = Forest.from_arrays([0], [1e6], [True])
    model = quick(DeepTLFRegressor, estimator=forest, use_columns=False, max_epochs=25)
    assert clone(model).fit(X, y).score(X, y) > 0.9


def test_a_forest_refuses_labels_and_too_few_columns():
    X, y = table(20)
    forest = Forest.from_arrays([1], [2], [True])
    model = quick(DeepTLFRegressor, estimator=FrozenEstimator(forest))
    assert model.fit(X[["size", "count"]], y).forest_.n_nodes == 1
    with pytest.raises(ValueError, match="'count' is categorical, and a Forest stores no labels"):
        model.fit(X[["size", "count"]].astype({"count": "category"}), y)
    with pytest.raises(ValueError, match="X has 1 columns, but the Forest has 2"):
        model.fit(X[["size"]], y)


def test_no_trees_is_a_plain_mlp():
    X, y = table(400)
    model = quick(DeepTLFRegressor, n_trees=0, max_epochs=15).fit(X, y)
    assert model.forest_.n_nodes == 0
    assert model.score(X, y) > 0.7


def test_categories_give_a_frozen_model_the_labels_that_it_does_not_record(tmp_path):
    X, y = table()
    labels = ["red", "green", "blü"]
    rows = X[["size", "colour"]].astype({"colour": "category"})
    codes = np.c_[X["size"], X.colour.map(labels.index)]
    options = {"enable_categorical": True, "feature_types": ["q", "c"], "n_estimators": 3}
    frozen = FrozenEstimator(xgb.XGBRegressor(**options).fit(codes, y))
    model = quick(DeepTLFRegressor, estimator=frozen)
    with pytest.raises(ValueError, match="categories="):
        model.fit(rows, y)
    model = reloaded(model.set_params(categories={1: labels}).fit(rows, y), tmp_path)
    assert_array_equal(model.to_tensor(rows), codes.astype(np.float32))
    with pytest.raises(ValueError, match="categories is for a frozen ensemble"):
        model.set_params(estimator=None).fit(rows, y)


def test_the_network_is_an_mlp_on_centred_bits():
    X, y = table()
    model = quick(DeepTLFRegressor, use_columns=False, activation="relu", validation_fraction=0)
    model.fit(X, y)
    x, (network,) = model.to_tensor(X), model.module_.members
    bits = unpack(encode(x, model.forest_), model.forest_.n_nodes, torch.float64)
    hidden = ((bits - bits.mean(0)) * network.bit_scales) @ network.bits.weight + network.bias
    expected = model.module_.rescale(network.layers[0](hidden.relu()))
    torch.testing.assert_close(model.module_(x), expected, atol=1e-6, rtol=0)


def test_each_neurotree_option_learns_and_changes_the_model():
    X, y = table(400)
    options = [{"oblivious": True}, {"n_layers": 3}, {"embedding_size": 2}]
    options += [{"gate_activation": name} for name in ("identity", "tanh", "hardtanh")]
    # Only weights beyond 1 tell "hardtanh" from "identity".
    settings = {"max_epochs": 15, "learning_rate": 0.15, "weight_decay": 0}
    models = [quick(NeuroTreeRegressor, **settings, **each).fit(X, y) for each in options]
    results = [model.score(X, y) for model in models]
    assert min(results) > 0.75
    assert len(set(results)) == len(options)


@pytest.mark.parametrize(
    "estimator",
    [
        HistGradientBoostingRegressor(max_iter=3),
        GradientBoostingRegressor(n_estimators=3),
        CatBoostRegressor(iterations=3, ignored_features=[1], verbose=0, allow_writing_files=False),
    ],
)
def test_an_identifier_or_a_list_parameter_does_not_stop_an_ensemble(estimator):
    X, y = table(60)
    X = X[["count", "open"]].assign(id=[f"row {j}" for j in X.index])
    features = quick(DeepTLFRegressor, estimator=estimator).fit(X, y).forest_.feature
    assert 0 in features
    assert 2 not in features


@pytest.mark.parametrize("kind", [DeepTLFRegressor, TreeDrivenEncoder])
def test_clone_works_around_catboost_with_a_list_parameter(kind):
    model = kind(CatBoostRegressor(depth=2, ignored_features=[1]), unique=True)
    twin = clone(model).set_params(estimator__depth=3)
    assert (twin.unique, twin.estimator.get_params()["ignored_features"]) == (True, [1])
    assert [each.estimator.get_params()["depth"] for each in (model, twin)] == [2, 3]


def test_a_search_tunes_catboost_inside_deeptlf():
    options = {"ignored_features": [1], "verbose": 0, "allow_writing_files": False}
    model = quick(DeepTLFRegressor, estimator=CatBoostRegressor(1, **options), max_epochs=1)
    search = GridSearchCV(model, {"estimator__depth": [2]}, cv=2, error_score="raise")
    assert search.fit(*table()).best_estimator_.forest_.n_nodes == 2


@pytest.mark.parametrize("kind", REGRESSORS)
def test_the_gradient_in_x_is_finite_on_ties_and_gaps(kind):
    X, y = table()
    model = quick(kind, validation_fraction=0).fit(X, y)
    x = model.to_tensor(X).requires_grad_()
    (gradient,) = torch.autograd.grad(model.module_(x).sum(), x)
    assert gradient.isfinite().all()
    assert gradient[:, 0].any()


def test_an_ensembles_own_error_says_what_it_was_given():
    estimator = xgb.XGBRegressor(early_stopping_rounds=2)
    with pytest.raises(ValueError, match="gives it no eval_set"):
        quick(DeepTLFRegressor, estimator=estimator).fit(*table(60))


@pytest.mark.parametrize(
    "classes", [[0.5, 1.5], [(0, "a"), (1, "b")], pd.interval_range(0, 2), [0.0, 1.0]]
)
def test_score_takes_any_class(classes):
    X, signal = table(60)
    codes, weight = (signal > 0).astype(int), np.arange(60)
    y = pd.Series([classes[code] for code in codes])
    model = quick(NeuroTreeClassifier).fit(X, y)
    right = model.predict_proba(X).argmax(axis=1) == codes
    assert model.score(X, y, weight) == pytest.approx(np.average(right, weights=weight))
