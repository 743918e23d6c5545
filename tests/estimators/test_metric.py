"""`eval_metric` and `best_score_`, held to scikit-learn's metrics of real predictions."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn import metrics

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.fitting import committee
from deeptlf_kernels.estimators.fitting.blend import refined

from .common import CLASSIFIERS, REGRESSORS, quick, reloaded, table

(X, Y), (X_HELD, Y_HELD) = table(300), table(150, seed=1)
WEIGHT, OFFSET = np.random.default_rng(0).uniform(0.1, 3, (2, 300))


@pytest.mark.parametrize("kind", REGRESSORS)
def test_the_score_has_the_weights_and_offsets_of_the_eval_set(kind, tmp_path):
    # Unlike the absolute error, R² changes if the offset is taken from y.
    model, y = quick(kind, eval_metric="r2", n_networks=2), Y_HELD + OFFSET[:150]
    held = {"eval_sample_weight": WEIGHT[:150], "eval_offset": OFFSET[:150]}
    model.fit(X, Y + OFFSET, 5 * WEIGHT, OFFSET, (X_HELD, y), **held)
    expected = model.score(X_HELD, y, WEIGHT[:150], OFFSET[:150])
    assert model.best_score_ == pytest.approx(expected, rel=1e-5)
    assert reloaded(model, tmp_path).best_score_ == model.best_score_


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_named_metric_takes_the_second_class_and_no_class_weights(kind):
    y, y_held = (np.where(signal > 0.8, "yes", "no") for signal in (Y, Y_HELD))
    model = quick(kind, eval_metric="average_precision", class_weight="balanced")
    found = model.fit(X, y, eval_set=(X_HELD, y_held)).predict_proba(X_HELD)[:, 1]
    expected = metrics.average_precision_score(y_held == "yes", found)
    assert model.best_score_ == pytest.approx(expected)


@pytest.mark.parametrize("form", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_scorer_gets_the_tables_own_rows_and_classes(form):
    def profit(model, X, y):
        return np.mean(
            np.asarray(X["count"]) * (model.predict(X) == "yes") * (2 * (y == "yes") - 1)
        )

    y, y_held = (np.where(signal > 0, "yes", "no") for signal in (Y, Y_HELD))
    model = quick(dk.NeuroTreeClassifier, eval_metric=profit)
    model.fit(form(X), y, eval_set=(form(X_HELD), y_held))
    assert model.best_score_ == pytest.approx(profit(model, X_HELD, y_held))


@pytest.mark.usefixtures("unbalanced")
def test_the_metric_picks_the_epoch_and_ends_training():
    model = quick(dk.NeuroTreeRegressor, max_epochs=20, patience=2)
    model.set_params(eval_metric=lambda model, X, y: -model.score(X, y))
    scores = [entry["valid_score"] for entry in model.fit(X, Y, eval_set=(X_HELD, Y_HELD)).history_]
    assert len(scores) == 3 and max(scores) == scores[0]
    assert -model.score(X_HELD, Y_HELD) == pytest.approx(scores[0], rel=1e-4)


def test_the_boosters_stop_on_it():
    def n_trees(metric):
        model = quick(dk.HybridRegressor, members=["booster"], eval_metric=metric).fit(X, Y)
        return max(len(booster.tree_output) for booster in model.module_.members)

    assert n_trees(lambda model, X, y: -model.score(X, y)) == 10 < n_trees("r2")


def test_the_metric_moves_the_blend_and_keeps_its_sum():
    outputs, wanted = torch.eye(3).double()[:, None], torch.tensor([[0.8], [0.0], [0.3]])
    start, score = np.array([0.1, 0.9, 0.1]), lambda out: -float((out - wanted).square().sum())
    found = refined(start, outputs, score, lambda: False)
    assert found == pytest.approx([0.8, 0, 0.3], abs=0.06) and found.sum() == pytest.approx(1.1)
    assert refined(start, outputs, score, lambda: True).tolist() == start.tolist()


def test_the_family_that_the_metric_prefers_is_kept_whatever_its_loss(monkeypatch):
    monkeypatch.setattr(committee, "contenders", lambda _, out, __: np.arange(out.shape[2]) < 2)
    model = quick(dk.HybridRegressor, members=["booster", "mlp"], n_networks=2, learning_rate=1e-9)
    assert "mlp" not in model.fit(X, Y).weights_
    model.set_params(eval_metric=lambda model, X, y: -model.score(X, y))
    assert list(model.fit(X, Y).weights_) == ["mlp"]


def test_a_spread_and_quantiles_can_be_scored():
    def density(model, X, y):
        mean, std = model.predict(X, return_std=True)
        return -np.mean(np.log(std) + ((y - mean) / std) ** 2 / 2)

    def coverage(model, X, y):
        return np.mean(y <= model.predict(X)[:, 1]) - np.mean(model.predict(X)[:, 2])

    for loss, scorer in [("gaussian", density), ("quantile", coverage)]:
        model = quick(dk.HybridRegressor, loss=loss, eval_metric=scorer, members=["booster"])
        model.fit(X, Y, eval_set=(X_HELD, Y_HELD))
        assert model.best_score_ == pytest.approx(scorer(model, X_HELD, Y_HELD), abs=0.01)


def test_a_fold_that_lacks_a_class_stops_on_its_loss():
    y = np.r_[2, 2, 2, Y[3:] > 0]
    model = quick(dk.NeuroTreeClassifier, eval_metric="neg_log_loss", n_networks=5).fit(X, y)
    assert any(entry["valid_score"] == -np.inf for entry in model.history_)
    assert model.best_score_ == pytest.approx(-metrics.log_loss(y, model.oof_prediction_))
    with pytest.raises(ValueError, match="validation rows, which lack a class"):
        model.fit(X, np.r_[2, Y[1:] > 0])


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("mae", "get_scorer_names"),
        (["r2"], "get_scorer_names"),
        (metrics.mean_absolute_error, "make_scorer"),
        ("roc_auc", "eval_metric=roc_auc cannot score"),
        ("neg_max_error", "with their weights"),
        (lambda model, X, y, sample_weight: model.predict(X[::-1]), "the very X"),
    ],
)
def test_bad_metrics(metric, message):
    with pytest.raises(ValueError, match=message):
        quick(dk.NeuroTreeRegressor, eval_metric=metric).fit(X, Y, WEIGHT)


def test_a_stream_is_scored_and_its_checkpoint_knows_the_metric(tmp_path):
    X.assign(y=Y).to_parquet(rows := tmp_path / "rows.parquet")
    X_HELD.assign(y=Y_HELD).to_parquet(held := tmp_path / "held.parquet")
    model = quick(dk.NeuroTreeRegressor, eval_metric=metrics.make_scorer(metrics.r2_score))
    model.fit_dataset(rows, "y", eval_set=held, checkpoint_dir=tmp_path)
    assert model.best_score_ == pytest.approx(model.score(X_HELD, Y_HELD), rel=1e-5)
    model.set_params(eval_metric=metrics.make_scorer(metrics.explained_variance_score))
    with pytest.raises(ValueError, match=r"other settings \(eval_metric\)"):
        model.fit_dataset(rows, "y", eval_set=held, checkpoint_dir=tmp_path)
