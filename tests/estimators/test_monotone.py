import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import r2_score

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.fitting import committee

from .common import quick, reloaded, scores, table

SIGNS = {"size": 1, "count": -1, "day": 1}
GRIDS = {
    "size": np.r_[-1e30, -50, np.linspace(-3, 3, 41), 50, 1e30],
    "count": np.arange(-1, 7, 0.5),
    "day": pd.date_range("2023-12-20", "2024-04-10", freq="5D"),
}


def wavy(kind, n=300):
    """A target that breaks each constraint."""
    X, signal = table(n)
    y = signal + 2 * np.sin(3 * X["size"].fillna(0)) + X.day.dt.day_of_week % 2
    return X, y > 0 if hasattr(kind, "predict_proba") else y


def least_step(model, column, sign):
    """Along a grid, from rows that the fit never saw, some with gaps and unseen labels."""
    rows, grid = table(12, seed=1)[0], GRIDS[column]
    rows.loc[:2, ["town", "colour"]] = [["Atlantis", None]] * 3
    swept = rows.loc[rows.index.repeat(len(grid))].assign(**{column: np.tile(grid, len(rows))})
    found = scores(model, swept).reshape(len(rows), len(grid), -1)[:, :, -1]
    return (sign * np.diff(found, axis=1)).min()


def assert_monotone(model):
    for column, sign in SIGNS.items():
        assert least_step(model, column, sign) >= -1e-12, column


@pytest.mark.parametrize("kind", [dk.DeepTLFClassifier, dk.NeuroTreeClassifier, dk.HybridRegressor])
def test_the_constraint_holds_against_the_data_and_is_saved(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(committee, "blend", lambda _, outputs, __: np.full(outputs.shape[2], 0.3))
    X, y = wavy(kind)
    assert least_step(quick(kind).fit(X, y), "count", -1) < -1e-3
    model = quick(kind, monotonic_cst=SIGNS).fit(X, y)
    assert_monotone(model)
    model.save(tmp_path / "model")
    for copy in (dk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.monotonic_cst == SIGNS
        assert_array_equal(scores(copy, X), scores(model, X))


@pytest.mark.parametrize("kind", [dk.DeepTLFRegressor, dk.NeuroTreeRegressor])
def test_it_holds_whatever_the_weights(kind):
    model = quick(kind, monotonic_cst=SIGNS, max_epochs=1).fit(*wavy(kind))
    generator = torch.Generator().manual_seed(0)
    for weight in model.module_.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    assert_monotone(pickle.loads(pickle.dumps(model)))


def test_it_holds_through_a_frozen_ensemble_that_breaks_it():
    X, y = wavy(dk.DeepTLFRegressor)
    X = X[["size", "count"]]
    booster = FrozenEstimator(HistGradientBoostingRegressor(max_iter=10).fit(X, y))
    model = quick(dk.DeepTLFRegressor, estimator=booster, monotonic_cst=[1, 0]).fit(X, y)
    steps = np.diff(model.predict(pd.DataFrame({"size": GRIDS["size"], "count": 2})))
    assert steps.min() >= -1e-12 and steps.sum() > 0.1
    assert model.forest_.n_nodes


def test_it_holds_in_a_stream(tmp_path):
    X, y = wavy(dk.NeuroTreeRegressor)
    X.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    model = quick(dk.NeuroTreeRegressor, monotonic_cst=SIGNS, loss="gaussian")
    assert_monotone(model.fit_dataset(tmp_path / "rows.parquet", "y", sample_rows=100))


def test_a_constrained_column_still_interacts():
    """The best sum of one curve a column has an R² of 0.8."""
    X = np.random.default_rng(0).uniform(size=(1500, 2))
    y = X[:, 0] * (X[:, 1] > 0.5)
    model = quick(dk.DeepTLFRegressor, monotonic_cst={0: 1}, max_epochs=12).fit(X, y)
    assert r2_score(y, model.predict(X)) > 0.95


def test_columns_of_one_value_or_none_may_be_constrained():
    X = pd.DataFrame({"one": 1.0, "none": np.nan, "x": np.arange(40.0)})
    model = quick(dk.DeepTLFRegressor, monotonic_cst=[1, -1, 0]).fit(X, X.x)
    assert_array_equal(model.predict(X.assign(one=7.0, none=3.0)), model.predict(X))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"sise": 1}, "monotonic_cst lists 'sise'"),
        ({"size": 2}, "must be 1, -1 or 0, got 2 for 'size'"),
        ({"size": "up"}, "must be 1, -1 or 0"),
        ({"size": 1, 0: -1}, "'size' two signs"),
        ({"town": 1}, "'town', which holds labels"),
        ([1, 0], "each of the 6 columns"),
        ("size", "must be a dict"),
    ],
)
def test_bad_constraints(value, message):
    with pytest.raises(ValueError, match=message):
        quick(dk.NeuroTreeRegressor, monotonic_cst=value).fit(*table(50))


def test_a_series_of_signs_is_saved_with_its_names(tmp_path):
    model = quick(dk.NeuroTreeRegressor, monotonic_cst=pd.Series(SIGNS)).fit(*table(50))
    assert reloaded(model, tmp_path).monotonic_cst == SIGNS


def test_three_classes_are_refused():
    with pytest.raises(ValueError, match="monotonic_cst needs two classes, but y has 3"):
        quick(dk.HybridClassifier, monotonic_cst=SIGNS).fit(table(60)[0], np.arange(60) % 3)
