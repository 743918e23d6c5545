import itertools
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import catboost
import lightgbm
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import shap
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator

import deeptlf_kernels as dk

from .common import quick, reloaded, table

X, SIGNAL = table(300)
NEW = table(12, seed=1)[0]
NEW.loc[0, ["town", "colour", "size", "day"]] = ["Atlantis", None, np.nan, pd.NaT]


def total(reasons):
    return reasons.base_values + reasons.values.sum(1)


@pytest.fixture(scope="module")
def model():
    return quick(dk.DeepTLFRegressor, max_epochs=15).fit(X, SIGNAL)


@pytest.mark.parametrize(
    ("kind", "y", "settings", "on_link_scale"),
    [
        (dk.HybridClassifier, SIGNAL > 0, {}, lambda m: m.decision_function(NEW)),
        (dk.DeepTLFClassifier, np.digitize(SIGNAL, [0, 1]), {}, lambda m: m.decision_function(NEW)),
        (
            dk.NeuroTreeRegressor,
            np.exp(SIGNAL),
            {"loss": "gamma"},
            lambda m: np.log(m.predict(NEW)),
        ),
        (dk.DeepTLFRegressor, SIGNAL, {"loss": "quantile"}, lambda m: m.predict(NEW)),
    ],
)
def test_reasons_add_up_to_the_prediction(kind, y, settings, on_link_scale, tmp_path):
    fitted = reloaded(quick(kind, **settings).fit(X, y), tmp_path)
    reasons, expected = fitted.explain(NEW, X[:20]), on_link_scale(fitted)
    assert reasons.shape == (12, 6, *expected.shape[1:])
    assert_allclose(total(reasons), expected, atol=1e-9)
    if expected.ndim > 1:
        assert_array_equal(reasons[:, :, reasons.output_names[2]].values, reasons.values[:, :, 2])


def test_they_are_the_shapley_values_of_the_tables_own_columns():
    """By the definition, on raw rows. The date's weekday and the tiny numbers both matter."""
    rows = X[["size", "colour", "day"]].assign(size=X["size"] * 1e-12)
    y = X["size"].fillna(0) * (X.colour == "red") + 2 * (X.day.dt.day_of_week > 4)
    fitted = quick(dk.DeepTLFRegressor, max_epochs=15).fit(rows, y)
    row, others, exact = rows.loc[[(y - 1).idxmax()]], rows[:40], dict.fromkeys(rows, 0)

    def worth(names):
        return fitted.predict(others.assign(**{name: row[name].item() for name in names})).mean()

    for order in itertools.permutations(rows):
        for k, name in enumerate(order):
            exact[name] += (worth(order[: k + 1]) - worth(order[:k])) / math.factorial(3)
    reasons = fitted.explain(row, others)
    assert_allclose(reasons.values[0], list(exact.values()), atol=0.02)
    assert_allclose(reasons.base_values, worth([]))
    assert min(exact["size"], exact["day"]) > 0.2


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")
def test_shaps_plots_draw_them_in_the_tables_own_values(model):
    plt.switch_backend("agg")
    reasons = model.explain(NEW[NEW.columns[::-1]].assign(extra=1), X[:20])
    assert reasons.feature_names == list(X.columns)
    assert reasons.data[0, 3] == "Atlantis" and reasons.data[1, 0] == NEW["size"][1]
    assert reasons.data[1, 5] == f"{NEW.day[1]:%Y-%m-%d}"
    shap.plots.waterfall(reasons[0], show=False)
    assert "Atlantis = town" in [label.get_text() for label in plt.gcf().axes[0].get_yticklabels()]
    for plot in (shap.plots.beeswarm, shap.plots.bar, shap.plots.heatmap):
        plt.close("all")
        plot(reasons, show=False)
    for name in X:
        plt.close("all")
        shap.plots.scatter(reasons[:, name], show=False)
    plt.close("all")


def test_a_rows_reasons_depend_on_no_batch_container_or_global_generator(model, capsys):
    np.random.seed(5)
    with mock.patch.multiple(np.random, seed=None, set_state=None):
        reasons = model.explain(NEW[:3], X)
    assert np.random.random() == np.random.RandomState(5).random()
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda k: model.explain(NEW[k : k + 1], X).values[0], range(3))
    assert_array_equal(list(found), reasons.values)
    assert "3/3" in capsys.readouterr().err
    assert_array_equal(model.explain(pl.from_pandas(NEW[2:3]), X).values, reasons.values[2:])


def test_a_row_that_is_its_own_background_has_no_reasons(model):
    reasons = model.explain(NEW[:1], NEW[:1])
    assert not reasons.values.any()
    assert_allclose(reasons.base_values, model.predict(NEW[:1]))


@pytest.mark.parametrize(
    "booster",
    [
        lightgbm.LGBMRegressor(n_estimators=5, verbose=-1),
        catboost.CatBoostRegressor(
            20, cat_features=["colour", "town"], verbose=0, allow_writing_files=False
        ),
    ],
    ids=["lightgbm", "catboost"],
)
def test_through_a_frozen_ensemble(booster):
    rows = X[["size", "colour", "town"]].astype({"colour": "category", "town": "category"})
    frozen = FrozenEstimator(booster.fit(rows, SIGNAL))
    fitted = quick(dk.DeepTLFRegressor, estimator=frozen).fit(rows, SIGNAL)
    reasons = fitted.explain(rows[:8], rows[:20])
    assert reasons.shape == (8, 3) and reasons.data[:, 2].tolist() == rows.town[:8].tolist()
    assert_allclose(total(reasons), fitted.predict(rows[:8]), atol=1e-9)


def test_bad_requests(model, monkeypatch):
    with pytest.raises(ValueError, match="background=X_train"):
        model.explain(NEW)
    with pytest.raises(ValueError, match="background has no rows"):
        model.explain(NEW, X[:0])
    with pytest.raises(ValueError, match="in background: X lacks columns"):
        model.explain(NEW, X[["size"]])
    with pytest.raises(TypeError, match="a table in memory"):
        model.explain("rows.parquet", X)
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ModuleNotFoundError, match="pip install shap"):
        model.explain(NEW, X)
