"""A model that was fitted with an offset never predicts without one."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import deeptlf_kernels as dk

from .common import ESTIMATORS, problem, quick, reloaded, scores, table

X, Y = table()
OFFSET = np.random.default_rng(1).normal(size=len(Y))
NUMBERS = X[["size", "count", "open"]].astype(float)


def with_column(rows, place=1):
    rows = rows.copy()
    rows.insert(place, "known", OFFSET)
    return rows


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_the_column_gives_the_model_of_the_argument_and_neither_can_be_left_out(kind, tmp_path):
    (X, y), rows = problem(kind), with_column(problem(kind)[0])
    by_argument = quick(kind).fit(X, y, offset=OFFSET)
    by_column = quick(kind, offset_column="known").fit(rows, y)
    expected, rates = (
        scores(by_argument, X, offset=OFFSET),
        scores(by_argument, X, offset=0 * OFFSET),
    )
    for model in (by_column, reloaded(by_column, tmp_path), pickle.loads(pickle.dumps(by_column))):
        assert model.feature_names_in_.tolist() == list(rows) and model.n_features_in_ == 7
        assert_array_equal(scores(model, rows), expected)
        assert_array_equal(scores(model, rows, offset=0), rates)
        assert_array_equal(scores(model, X, offset=0), rates)
        assert_array_equal(model.to_tensor(rows), by_argument.to_tensor(X))
        assert model.score(rows, y) == by_argument.score(X, y, offset=OFFSET)
        with pytest.raises(ValueError, match=r"lacks the offset_column \['known'\].*offset=0"):
            model.predict(X)
    for model in (by_argument, reloaded(by_argument, tmp_path)):
        assert_array_equal(scores(model, X, offset=0), rates)
        for name in {"predict", "predict_proba", "decision_function", "score"} & {*dir(model)}:
            with pytest.raises(ValueError, match=r"fitted with an offset.*offset=0"):
                getattr(model, name)(*(X, y)[: 1 + (name == "score")])


def test_offsets_that_happen_to_be_zero_count_and_the_number_zero_does_not():
    model = quick(dk.NeuroTreeRegressor)
    expected = model.fit(X, Y, offset=0).predict(X)
    assert_allclose(model.predict(X, offset=2), expected + 2)
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.fit(X, Y, offset=0 * Y).predict(X)


def test_a_named_scorer_picks_the_trained_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    years = rng.uniform(0.02, 0.2, 2000) * np.exp(0.5 * x)
    claims = rng.poisson(years * np.exp(2 - 0.8 * x))
    model = quick(dk.NeuroTreeRegressor, loss="poisson", offset_column=0)
    grid = {"neurotreeregressor__learning_rate": [1e-7, 0.02]}
    search = GridSearchCV(make_pipeline(model), grid, scoring="neg_mean_poisson_deviance", cv=2)
    assert search.fit(np.c_[np.log(years), x], claims).best_index_ == 1


def test_every_container_carries_the_column(tmp_path):
    rows = with_column(X.drop(columns="day"))
    rows.to_parquet(path := tmp_path / "rows.parquet")
    model = quick(dk.NeuroTreeRegressor, offset_column="known")
    expected = model.fit(rows, Y).predict(rows)
    for other in (pl.from_pandas(rows), pa.Table.from_pandas(rows), rows.to_dict("records")):
        assert_array_equal(model.predict(other), expected)
        assert_array_equal(clone(model).fit(other, Y).predict(rows), expected)
    for other in (path, rows[rows.columns[::-1]].assign(extra=1)):
        assert_array_equal(model.predict(other), expected)
    assert_array_equal(model.predict(rows.iloc[0].to_dict()), expected[:1])
    assert model.predict(rows[:0]).shape == (0,)


@pytest.mark.parametrize("signs", [{1: 1}, [0, 1, 0, 0]])
def test_positions_count_the_column(signs):
    x, rows = NUMBERS.to_numpy(), np.c_[OFFSET, NUMBERS]
    plain = quick(dk.NeuroTreeRegressor, monotonic_cst={0: 1}, categorical_features=[1])
    model = quick(dk.NeuroTreeRegressor, monotonic_cst=signs, categorical_features=[2])
    model.set_params(offset_column=0).fit(rows, Y)
    assert_array_equal(model.predict(rows), plain.fit(x, Y, offset=OFFSET).predict(x, OFFSET))
    assert_array_equal(model.predict(x, 0), plain.predict(x, 0))
    assert model.n_features_in_ == 4 and not hasattr(model, "feature_names_in_")
    with pytest.raises(ValueError, match="lacks the offset_column"):
        model.predict(x)


def test_an_eval_set_and_a_frozen_ensemble_take_the_column():
    frozen = FrozenEstimator(xgboost.XGBRegressor(n_estimators=3).fit(NUMBERS, Y))
    model, rows = quick(dk.DeepTLFRegressor, estimator=frozen), with_column(NUMBERS)
    model.fit(NUMBERS, Y, offset=OFFSET, eval_set=(NUMBERS[:50], Y[:50]), eval_offset=OFFSET[:50])
    expected = model.predict(NUMBERS, OFFSET), model.history_
    model.set_params(offset_column="known").fit(rows, Y, eval_set=(rows[:50], Y[:50]))
    assert_array_equal(model.predict(rows), expected[0])
    assert model.history_ == expected[1]


def test_each_of_many_classes_has_a_column():
    y, offset = np.digitize(Y, [-0.5, 0.5]), np.outer(OFFSET, [1, 0, -1])
    rows = X.join(pd.DataFrame(offset, columns=["a", "b", "c"]))
    model = quick(dk.NeuroTreeClassifier)
    expected = model.fit(X, y, offset=offset).predict_proba(X, offset)
    model.set_params(offset_column=["a", "b", "c"])
    assert_array_equal(model.fit(rows, y).predict_proba(rows), expected)
    with pytest.raises(ValueError, match=r"offset must have shape \(200, 3\)"):
        model.set_params(offset_column="a").fit(rows, y)


@pytest.mark.parametrize("columns", [None, list(X)])
def test_a_stream_takes_the_column_or_asks_for_an_offset(columns, tmp_path):
    with_column(X).assign(y=Y).to_parquet(path := tmp_path / "rows.parquet")
    model = quick(dk.DeepTLFRegressor).fit_dataset(path, "y", offset="known", sample_rows=100)
    expected = model.predict(path, OFFSET)
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.predict(path)
    model.set_params(offset_column="known").fit_dataset(path, "y", columns=columns, sample_rows=100)
    assert_array_equal(model.predict(path), expected)
    assert set(model.feature_names_in_) == {*X, "known"}
    with pytest.raises(ValueError, match="pass only one"):
        model.fit_dataset(path, "y", offset="known")


def test_reasons_and_the_graph_are_of_the_rate(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("shap")
    rows = np.c_[OFFSET, NUMBERS]
    model = quick(dk.NeuroTreeRegressor, offset_column=0).fit(rows, Y)
    rates, reasons = model.predict(rows[:2], offset=0), model.explain(rows[:2], rows[:10, 1:])
    assert_allclose(reasons.values.sum(1) + reasons.base_values, rates, atol=1e-5)
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_allclose(
        session.run(None, {"x": model.to_tensor(rows[:2]).numpy()})[0], rates, atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"offset_column": "absent"}, {}, "offset_column lists 'absent'"),
        ({"offset_column": []}, {}, "some of X's columns"),
        ({"offset_column": "size"}, {}, r"offset_column \['size'\] contains NaN"),
        ({"offset_column": "colour"}, {}, r"offset_column \['colour'\] must hold numbers"),
        ({}, {"offset": OFFSET}, "pass only one"),
        ({}, {"eval_set": (X, Y)}, "lacks the offset_column"),
        ({"monotonic_cst": {"known": 1}}, {}, "which is the offset_column"),
        ({"monotonic_cst": [1, 0]}, {}, "an entry for each of the 7 columns"),
        ({"monotonic_cst": {"size": 1, 0: 0}}, {}, "two signs"),
        ({"categorical_features": [1]}, {}, "which is the offset_column"),
    ],
)
def test_bad_input(settings, given, message):
    with pytest.raises(ValueError, match=message):
        model = quick(dk.NeuroTreeRegressor, **{"offset_column": "known", **settings})
        model.fit(with_column(X), Y, **given)
