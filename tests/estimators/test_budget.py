"""`time_limit` and `callback`. Time here is a count of looks at the clock, so no test is timed."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import TimeSeriesSplit

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.fitting import committee
from deeptlf_kernels.estimators.fitting.design import TrainingSet
from deeptlf_kernels.estimators.training import clock, margins
from deeptlf_kernels.estimators.training.loss import Objective
from deeptlf_kernels.estimators.training.losses import Multiclass

from .common import REGRESSORS, quick, reloaded, table

X, Y = table(600)


@pytest.fixture
def ticks(monkeypatch):
    count = itertools.count()
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: next(count)))
    return count


def epochs(model):
    return np.bincount([entry["network"] for entry in model.history_]).tolist()


@pytest.mark.parametrize("kind", REGRESSORS)
def test_a_fit_ends_at_its_limit_with_a_balanced_model(kind, ticks, tmp_path):
    model = quick(kind, time_limit=150, n_networks=5, max_epochs=10_000, patience=10_000).fit(X, Y)
    assert 125 < next(ticks) < 165
    assert model.score(X, Y) > 0.7
    assert_allclose(model.predict(X).sum(), Y.sum(), rtol=1e-3)
    assert_array_equal(reloaded(model, tmp_path).predict(X), model.predict(X))


def test_a_network_that_is_cut_short_does_not_spoil_a_finished_one(ticks):
    settings = {"max_epochs": 10, "patience": 10, "time_limit": 10**6}
    alone = quick(dk.NeuroTreeRegressor, **settings).fit(X, Y)
    settings["time_limit"] = 1.5 * next(ticks)
    model = quick(dk.NeuroTreeRegressor, n_networks=3, **settings).fit(X, Y)
    first, second = epochs(model)
    assert first == 10 > second
    assert_array_equal(model.predict(X), alone.predict(X))


def test_a_limit_leaves_time_for_the_refit_of_a_time_series(ticks):
    settings = {"time_limit": 200, "max_epochs": 10_000, "patience": 10_000}
    model = quick(dk.NeuroTreeRegressor, cv=TimeSeriesSplit(2), **settings).fit(X, Y)
    assert next(ticks) < 220 and "valid_loss" not in model.history_[-1]
    assert model.score(X, Y) > 0.7


@pytest.fixture
def dear_passes(monkeypatch, ticks):
    """Each loss over a run of rows, and each pass of the balance, takes five ticks."""

    def slowed(work):
        return lambda *given: (list(itertools.islice(ticks, 5)), work(*given))[1]

    monkeypatch.setattr(Objective, "mean", slowed(Objective.mean))
    monkeypatch.setattr(margins.Margins, "means", slowed(margins.Margins.means))


@pytest.mark.usefixtures("dear_passes")
def test_the_passes_of_the_balance_are_on_the_clock(ticks):
    y = np.digitize(Y, [-1, 0, 1])
    model = quick(dk.NeuroTreeClassifier, time_limit=250, max_epochs=10_000, patience=10_000)
    assert_allclose(model.fit(X, y).predict_proba(X).sum(0), np.bincount(y), rtol=1.1e-3)
    assert (used := next(ticks)) <= 250
    with pytest.raises(ValueError, match="time_limit=50 is too short"):
        model.set_params(time_limit=50).fit(X, y)
    assert next(ticks) - used < 50


def test_a_balance_that_outlasts_its_booking_and_the_limit_is_an_error(ticks, monkeypatch):
    monkeypatch.setattr(Multiclass, "balance_passes", 0)
    model = quick(dk.NeuroTreeClassifier, time_limit=60, max_epochs=10_000, patience=10_000)
    model.set_params(callback=lambda _: all(itertools.islice(ticks, 60)))
    with pytest.raises(ValueError, match="time_limit ran out before the classes were balanced"):
        model.fit(X, np.digitize(Y, [-1, 0, 1]))


def test_the_losses_of_the_scores_and_importances_are_booked(monkeypatch):
    booked, used, review, loss = [], [], committee.reviewed, Objective.__call__

    def counted(*arguments):
        monkeypatch.setattr(Objective, "__call__", lambda *a: used.append(len(a[1])) or loss(*a))
        return review(*arguments)

    monkeypatch.setattr(TrainingSet, "book_losses", lambda _, n_rows: booked.append(n_rows))
    monkeypatch.setattr(committee, "reviewed", counted)
    quick(dk.NeuroTreeRegressor).fit(X, Y)
    assert 0 < sum(used) <= sum(booked[1:])  # the first is for the balance


def test_an_epoch_is_cut_short(ticks):
    model = quick(dk.NeuroTreeRegressor, batch_size=1, time_limit=60).fit(X, Y)
    assert next(ticks) < 66 and epochs(model) == [1]


@pytest.mark.parametrize("kind", REGRESSORS)
def test_an_ample_limit_changes_nothing_and_a_tiny_one_says_so(kind):
    limited = quick(kind, time_limit=10**6).fit(X, Y)
    assert_array_equal(limited.predict(X), quick(kind).fit(X, Y).predict(X))
    with pytest.raises(ValueError, match="time_limit=1e-06 is too short for any model"):
        quick(kind, time_limit=1e-6).fit(X, Y)


def test_a_first_fit_does_not_wait_for_the_compiler_to_be_imported():
    code = (
        "import sys, numpy, deeptlf_kernels as dk; X = numpy.eye(40, 3); "
        "dk.HybridRegressor(max_epochs=1, n_networks=1, device='cpu').fit(X, X[:, 0]); "
        "sys.exit('torch._dynamo' in sys.modules or 'sympy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_default_optimizer_takes_the_steps_of_pytorchs_own():
    ours, theirs = (
        quick(dk.DeepTLFRegressor, optimizer_params=given).fit(X, Y).predict(X)
        for given in (None, {"eps": 1e-8})
    )
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_the_callback_sees_each_entry_and_stops_one_network(kind):
    seen = []

    def callback(entry):
        seen.append(dict(entry))
        return (entry.pop("network"), entry["epoch"]) == (0, 2)

    model = quick(kind, callback=callback, n_networks=2, max_epochs=4).fit(X, Y)
    assert sorted(seen, key=lambda entry: entry["network"]) == model.history_
    assert epochs(model)[:2] == [2, 4]


def test_a_tuner_can_prune_by_raising():
    def prune(entry):
        raise LookupError(entry["epoch"])

    with pytest.raises(LookupError, match="1"):
        quick(dk.HybridRegressor, callback=prune).fit(X, Y)


def test_a_stream_takes_a_callback_and_refuses_a_limit(tmp_path):
    X.assign(y=Y).to_parquet(path := tmp_path / "rows.parquet")
    model = quick(dk.NeuroTreeRegressor, callback=lambda entry: True).fit_dataset(path, "y")
    assert epochs(reloaded(model, tmp_path)) == [1]
    with pytest.raises(ValueError, match="fit_dataset does not take time_limit"):
        model.set_params(time_limit=60).fit_dataset(path, "y")


@pytest.mark.parametrize(
    ("name", "value"),
    [("time_limit", -1), ("time_limit", "1h"), ("time_limit", np.nan), ("callback", [print])],
)
def test_bad_values(name, value):
    with pytest.raises(ValueError, match=f"{name}.* must be"):
        quick(dk.NeuroTreeRegressor, **{name: value}).fit(X, Y)
