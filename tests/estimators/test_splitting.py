import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import r2_score
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_validate,
)
from sklearn.pipeline import make_pipeline

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.fitting import committee
from deeptlf_kernels.estimators.fitting.folds import grouped_splits

from .common import REGRESSORS, quick, reloaded, table


@pytest.fixture
def folds(monkeypatch):
    """Those that fits go on to make."""
    seen, make = [], committee.make_folds

    def watched(*arguments):
        for fold in make(*arguments):
            seen.append(fold)
            yield fold

    monkeypatch.setattr(committee, "make_folds", watched)
    return seen


def customers(n=80, visits=6):
    """y is noise, but the same on each of a customer's visits, which X gives away."""
    rng, who = np.random.default_rng(0), np.arange(n).repeat(visits)
    X = pd.DataFrame(rng.normal(size=(n, 3))[who]).add_prefix("x")
    X = X.assign(street=[f"street {k}" for k in who], visit=np.arange(len(who)) % visits)
    return X, rng.normal(size=n)[who], who


@pytest.mark.parametrize("kind", REGRESSORS)
def test_groups_keep_repeated_customers_from_flattering_validation(kind, folds):
    X, y, who = customers()

    def share_unexplained(**groups):
        history = quick(kind, max_epochs=6).fit(X, y, **groups).history_
        return min(entry["valid_loss"] for entry in history) / y[folds[-1].validation_rows].var()

    assert share_unexplained() < 0.4 and share_unexplained(groups=who) > 0.7
    assert not set(who[folds[-1].rows]) & set(who[folds[-1].validation_rows])


def test_label_means_leave_out_a_rows_whole_group_or_block(folds):
    X, y, who = customers()
    quick(dk.NeuroTreeRegressor).fit(X, y)
    quick(dk.NeuroTreeRegressor).fit(X, y, groups=[f"#{k}" for k in who])
    quick(dk.NeuroTreeRegressor, cv=TimeSeriesSplit(4)).fit(X, y)
    assert [bool(fold.label_means().overall.any()) for fold in folds] == [True, False, False]


@pytest.mark.parametrize("count", [2, 3, 7, 49, 200])
def test_every_grouped_split_has_both_sides(count):
    groups = np.arange(count).repeat(6)
    strata, rows = (groups % 10 == 1) * 1, np.arange(len(groups))
    splits = grouped_splits(strata, groups, rows, 0.2, np.random.default_rng(count))
    validated = set()
    for _ in range(5):
        training, validation = next(splits)
        assert len(training) and len(validation)
        assert_array_equal(np.sort(np.r_[training, validation]), rows)
        assert not set(groups[training]) & set(groups[validation])
        assert count < 200 or strata[validation].mean() == 0.1
        validated |= set(groups[validation])
    assert len(validated) == count


def test_the_networks_take_a_splitters_last_splits_in_turn(folds, tmp_path):
    X, y = table(120)
    weight = np.arange(120) != 119
    model = quick(dk.DeepTLFRegressor, cv=TimeSeriesSplit(2), n_networks=3).fit(X, y, weight)
    ends = [(f.rows.max(), f.validation_rows.min(), f.validation_rows.max()) for f in folds]
    assert ends == [(79, 80, 118), (39, 40, 79), (79, 80, 118)]
    assert_array_equal(reloaded(model, tmp_path).predict(X), model.predict(X))


def trend(n=600):
    rng = np.random.default_rng(2)
    X = pd.DataFrame({"day": np.arange(n), "a": rng.normal(size=n)})
    return X, 100 * X.day / n + X.a + rng.normal(size=n)


@pytest.mark.parametrize("kind", REGRESSORS)
def test_the_model_of_a_time_series_has_seen_its_last_rows(kind):
    X, y = trend()
    model = quick(kind, cv=TimeSeriesSplit(2), n_networks=2, max_epochs=25, batch_size=64)
    # The last split's own member has seen no y above 70.
    assert abs(model.fit(X[:-10], y[:-10]).predict(X[-10:]).mean() - y[-10:].mean()) < 10


def test_the_splits_choose_the_epochs_of_the_refit():
    X, y = table(300)
    order, y = (
        np.random.default_rng(0).permutation(300),
        y + np.random.default_rng(1).normal(size=300),
    )
    splits = [(order[a], order[b]) for a, b in TimeSeriesSplit(2).split(X)]
    model = quick(dk.DeepTLFRegressor, cv=splits, n_networks=2, max_epochs=30, patience=2).fit(X, y)
    history = pd.DataFrame(model.history_).set_index("epoch")
    best = [history[history.network == k].valid_loss.idxmin() for k in (0, 1)]
    epochs = round(np.average(best, weights=[200, 100]))
    assert epochs < 25 and len(model.module_.members) == 2
    assert history[history.network > 1].index.tolist() == [*range(1, epochs + 1)] * 2


def test_a_refitted_booster_keeps_the_spread_of_rows_that_it_had_not_seen():
    X, y = table(400)
    y = y + np.random.default_rng(1).normal(size=400)
    model = quick(dk.HybridRegressor, members=["booster"], loss="gaussian", cv=TimeSeriesSplit(3))
    assert 0.95 < model.fit(X, y).predict(X, return_std=True)[1].mean() < 1.3


@pytest.mark.parametrize("cv", [KFold(4), ShuffleSplit(2, random_state=0)])
def test_splits_whose_validation_rows_train_elsewhere_need_no_refit(cv):
    history = quick(dk.NeuroTreeRegressor, cv=cv).fit(*table()).history_
    assert {entry["network"] for entry in history} == {0}


def test_ctrl_c_before_the_refit_keeps_only_the_split_of_most_rows():
    def interrupt(entry):
        if entry["network"] == 2:
            raise KeyboardInterrupt

    model = quick(dk.NeuroTreeRegressor, cv=TimeSeriesSplit(2), n_networks=2, callback=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*table())
    assert len(model.module_.members) == 1


def test_a_splitter_is_given_the_groups_and_a_number_is_folds(folds):
    X, y, who = customers()
    quick(dk.HybridClassifier, cv=GroupKFold(4), members=["booster"]).fit(X, y > 0, groups=who)
    quick(dk.NeuroTreeRegressor, cv=4).fit(X, y, groups=who)
    assert len(folds) == 2
    for fold in folds:
        assert len(fold.validation_rows) == 120
        assert not set(who[fold.rows]) & set(who[fold.validation_rows])


def test_cross_validation_routes_the_offset_and_the_groups(folds):
    X, signal = table(300)
    offset, who = np.random.default_rng(0).normal(0, 10, 300), np.arange(300) // 5
    model, y = quick(dk.NeuroTreeRegressor), signal + offset
    with sklearn.config_context(enable_metadata_routing=True):
        params, options = {"offset": offset, "groups": who}, {"return_estimator": True}
        found = cross_validate(model, X, y, params=params, cv=GroupKFold(2), **options)
    _, test = next(GroupKFold(2).split(X, y, who))
    expected = r2_score(y[test], found["estimator"][0].predict(X.iloc[test], offset[test]))
    assert_allclose(found["test_score"][0], expected)
    assert expected > 0.98 and len(set(folds[0].data.splitting.groups)) == 30
    with pytest.raises(ValueError, match="fitted with an offset, and is given none"):
        cross_validate(model, X, y, params={"offset": offset}, cv=2, error_score="raise")


def test_a_pipeline_routes_the_offset_to_each_prediction():
    X, signal = table(100)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(quick(dk.NeuroTreeClassifier)).fit(X, signal > 0, offset=signal)
        for name in ("predict", "predict_proba", "decision_function"):
            found, expected = (getattr(m, name)(X, offset=signal) for m in (pipeline, pipeline[0]))
            assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("cv", "given", "message"),
    [
        ("time", {}, "cv must be a scikit-learn splitter"),
        (0.2, {}, "cv must be a scikit-learn splitter"),
        (1, {}, "cv, if a number, must be an integer from 2"),
        ([], {}, "but gave none"),
        (LeaveOneOut(), {}, "from 1 to 1,000 splits, but gave more"),
        ([([0, 1], [1, 2])], {}, "both trains and validates on row 1"),
        ([([0, 1], [5000])], {}, "row numbers below 1100"),
        ([([0], [1])], {"sample_weight": np.arange(1100)}, "a side with no row"),
        (GroupKFold(), {}, "'groups' parameter should not be None"),
        (KFold(), {"eval_set": table(20)}, "cv and eval_set"),
        (None, {"groups": [1, 2]}, r"groups must have shape \(1100,\)"),
        (None, {"groups": ["a", None] * 550}, "groups contains NaN"),
    ],
)
def test_bad_splits(cv, given, message):
    with pytest.raises(ValueError, match=message):
        quick(dk.NeuroTreeRegressor, cv=cv).fit(*table(1100), **given)


def test_one_group_is_split_by_rows():
    X, y = table()
    with pytest.warns(UserWarning, match="groups has 1 group"):
        model = quick(dk.NeuroTreeRegressor).fit(X, y, groups=np.zeros(len(y)))
    assert model.history_ == quick(dk.NeuroTreeRegressor).fit(X, y).history_


def test_a_stream_refuses_a_splitter():
    with pytest.raises(ValueError, match="fit_dataset does not take cv"):
        quick(dk.NeuroTreeRegressor, cv=KFold()).fit_dataset("rows.parquet", "y")
