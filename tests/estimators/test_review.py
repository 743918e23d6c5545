"""`oof_prediction_` and `feature_importances_`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.model_selection import TimeSeriesSplit
from xgboost import XGBClassifier

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.fitting import committee, folds, importances, review

from .common import ESTIMATORS, FIXTURES, REGRESSORS, problem, quick, reloaded, scores, table

X, Y = table(300)
WEIGHT, OFFSET = np.random.default_rng(0).uniform(0.1, 1, (2, 300))


@pytest.mark.parametrize(
    ("kind", "settings", "y"),
    [
        *((kind, {}, problem(kind, 300)[1]) for kind in ESTIMATORS),
        (dk.NeuroTreeRegressor, {"loss": "poisson"}, np.exp(np.c_[Y, -Y])),
        (dk.NeuroTreeRegressor, {"loss": "quantile"}, Y),
        (dk.NeuroTreeRegressor, {"loss": "gaussian"}, Y),
        (dk.NeuroTreeClassifier, {}, np.c_[Y > 0, Y > 1]),
    ],
)
def test_one_fold_predicts_its_validation_rows_and_those_of_no_weight(kind, settings, y):
    rows, weight = X.assign(exposure=OFFSET), WEIGHT * (np.arange(300) >= 10)
    model = quick(kind, offset_column="exposure", **settings).fit(rows, y, weight)
    oof, whole = model.oof_prediction_, scores(model, rows)
    known = ~np.isnan(oof.reshape(300, -1)).all(axis=1)
    assert oof.shape == whole.shape and known[:10].all() and 66 <= known.sum() <= 70
    assert_allclose(oof[known], whole[known], rtol=1e-4, atol=1e-5)
    assert model.feature_importances_[-1] == 0 and len(model.feature_importances_) == 7


def test_no_row_is_predicted_by_a_member_that_saw_it():
    noise = np.random.default_rng(1).normal(size=300)
    model = quick(dk.HybridRegressor, members=["deeptlf"], n_networks=5, max_epochs=6, patience=6)
    model.set_params(eval_metric=lambda model, X, y: model.predict(X).std()).fit(X, noise)
    assert np.corrcoef(model.oof_prediction_, noise)[0, 1] < 0.15
    assert np.corrcoef(model.predict(X), noise)[0, 1] > 0.25


def test_the_default_score_is_the_negated_loss_out_of_fold(monkeypatch):
    model = quick(dk.NeuroTreeRegressor, n_networks=7).fit(X, 100 * Y, WEIGHT)
    loss = metrics.mean_squared_error(100 * Y, model.oof_prediction_, sample_weight=WEIGHT)
    assert model.best_score_ == pytest.approx(-loss, rel=1e-5)

    y = np.arange(300) % 20
    whole = quick(dk.NeuroTreeClassifier, n_networks=5, max_epochs=1).fit(X, y)
    assert whole.best_score_ == pytest.approx(-metrics.log_loss(y, whole.oof_prediction_))
    monkeypatch.setattr(folds, "_VALIDATED_OUTPUTS", 1)
    assert_allclose(whole.oof_prediction_.copy(), whole.fit(X, y).oof_prediction_, rtol=1e-5)
    monkeypatch.setattr(review, "_OOF_VALUES", 1)
    assert not hasattr(whole.fit(X, y), "oof_prediction_")


def test_rows_that_every_member_trained_on_have_none():
    model = quick(dk.NeuroTreeClassifier, validation_fraction=0).fit(X, np.digitize(Y, [-1, 1]))
    assert np.isnan(model.oof_prediction_).all() and np.isnan(model.best_score_)
    assert model.feature_importances_.sum() == pytest.approx(1)
    model = quick(dk.NeuroTreeRegressor).fit(X, Y, eval_set=table(50))
    assert np.isnan(model.oof_prediction_).tolist() == [True] * 300


def test_a_time_series_is_predicted_from_its_past_and_its_trend_counts():
    rows, y = X.assign(time=np.arange(300)), Y + np.arange(300) / 50
    model = quick(dk.NeuroTreeRegressor, cv=TimeSeriesSplit(2), n_networks=2, max_epochs=10)
    assert np.isnan(model.fit(rows, y).oof_prediction_).tolist() == [True] * 100 + [False] * 200
    assert model.feature_importances_.argmax() == 6
    assert [*dict.fromkeys(entry["fold"] for entry in model.history_)] == [0, 1, 2, 3]


def test_a_stream_has_them_for_its_sample(tmp_path):
    X.assign(y=Y).to_parquet(path := tmp_path / "rows.parquet")
    model = quick(dk.NeuroTreeRegressor).fit_dataset(path, "y", sample_rows=100)
    known = ~np.isnan(model.oof_prediction_)
    assert known.shape == (300,) and known.sum() == 20
    assert_allclose(model.oof_prediction_[known], model.predict(X)[known], atol=1e-5)


def test_what_a_file_and_a_pickle_keep(tmp_path):
    model = quick(dk.NeuroTreeRegressor).fit(X, Y)
    loaded = reloaded(model, tmp_path)
    assert_array_equal(pickle.loads(pickle.dumps(model)).oof_prediction_, model.oof_prediction_)
    assert_array_equal(loaded.feature_importances_, model.feature_importances_)
    assert loaded.summary() == model.summary()
    with pytest.raises(AttributeError, match="A model file leaves it out"):
        _ = loaded.oof_prediction_


def test_an_old_model_says_what_it_lacks():
    model = dk.load(min(FIXTURES.glob("v1-*.safetensors")), "cpu")
    assert np.isnan(model.best_score_) and "No validation score" in model._repr_html_()
    with pytest.raises(AttributeError, match="fit it again"):
        _ = model.feature_importances_


def test_ctrl_c_in_the_review_leaves_the_whole_model(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    model = quick(dk.NeuroTreeRegressor)
    expected = model.fit(X, Y).predict(X)
    monkeypatch.setattr(committee, "reviewed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert_array_equal(model.predict(X), expected)
    assert not hasattr(model, "oof_prediction_")


@pytest.mark.parametrize("kind", REGRESSORS)
def test_shares_are_those_of_the_variance_and_noise_has_none(kind):
    rng, days = np.random.default_rng(0), np.arange(1500) % 700
    rows = pd.DataFrame(rng.normal(size=(1500, 2)), columns=["noise", "size"])
    rows["customer"] = [f"c{k}" for k in rng.integers(0, 400, 1500)]
    rows["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, unit="D")
    y = rows["size"] + 1.5 * (days % 7 >= 5) + rng.normal(0, 0.5, 1500)
    shares = quick(kind, max_epochs=10).fit(rows, y).feature_importances_
    assert_allclose(shares, [0, 0.685, 0, 0.315], atol=0.1)
    assert shares[[0, 2]].max() < 0.01 and shares.sum() == pytest.approx(1)


def test_selectors_find_the_columns_that_matter_even_in_sets(monkeypatch):
    monkeypatch.setattr(importances, "_MOST_SETS", 8)
    rows = np.random.default_rng(0).normal(size=(500, 40))
    y, model = rows[:, 7] - rows[:, 33], quick(dk.NeuroTreeRegressor, max_epochs=10)
    for selector in SelectFromModel(model), RFE(model, n_features_to_select=2, step=19):
        assert selector.fit(rows, y).get_support(indices=True).tolist() == [7, 33]


def test_an_ensemble_of_your_own_learns_no_validation_row():
    rng = np.random.default_rng(0)
    rows, y = rng.normal(size=(400, 300)), rng.integers(2, size=400)
    trees = RandomForestClassifier(2, max_depth=4, max_features=None, bootstrap=False)
    model = quick(dk.DeepTLFClassifier, estimator=trees, n_networks=5, use_columns=False)
    assert metrics.roc_auc_score(y, model.fit(rows, y).oof_prediction_[:, 1]) < 0.57


def test_an_ensemble_of_your_own_takes_a_fold_that_lacks_a_class():
    y = np.r_[1 + (Y[:290] > 0), [0] * 10]
    split = [(np.arange(200), np.arange(200, 300))]
    model = quick(dk.DeepTLFClassifier, estimator=XGBClassifier(n_estimators=2), cv=split)
    assert np.isfinite(model.fit(X, y).oof_prediction_[200:]).all()
