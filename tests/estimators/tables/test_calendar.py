import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.tables import calendar
from deeptlf_kernels.estimators.tables.schema import Schema
from tests.estimators.common import quick


def moments(rows, days=1000, unit="min", start="2021-01-01"):
    shares = np.random.default_rng(0).random(rows)
    return pd.Series(pd.Timestamp(start) + pd.to_timedelta(shares * days, "D")).dt.floor(unit)


def parts(when, y):
    X = pd.DataFrame({"when": when})
    return [part for _, part in Schema.fit(X).with_calendar(X, np.c_[y]).calendar]


@pytest.mark.parametrize("start", ["1899-06-01", "1969-01-01", "2023-01-01"])
def test_parts_are_those_of_pandas(start):
    when = moments(300, start=start).mask(np.arange(300) == 5)
    X = pd.DataFrame({"n": range(300), "when": when})
    schema = replace(Schema.fit(X), calendar=tuple((1, part) for part in calendar.PARTS))
    schema = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    hour = when.dt.hour + when.dt.minute / 60
    expected = np.c_[hour, when.dt.day_of_week, when.dt.day, when.dt.day_of_year].astype(np.float32)
    for same in (X, X[["when", "n"]], X.assign(when=when.dt.strftime("%Y-%m-%dT%H:%M"))):
        assert_array_equal(schema.transform(same)[:, 2:], expected)
    assert_array_equal(schema.transform(X[:1])[:, 2:], expected[:1])
    assert schema.sources == [(0,), *[(1,)] * 5] and len(schema.n_labels) == 6


def with_every_part(fitted_on, when):
    schema = Schema.fit(pd.DataFrame({"when": fitted_on}))
    schema = replace(schema, calendar=tuple((0, part) for part in calendar.PARTS))
    return schema.transform(pd.DataFrame({"when": when}))[:, 1:]


def test_every_day_of_five_centuries_keeps_its_parts_in_float32():
    when = pd.date_range("1700-01-01", "2250-01-01")
    expected = np.c_[when.hour, when.day_of_week, when.day, when.day_of_year]
    assert_array_equal(with_every_part(moments(9), when), expected)


def test_the_hour_is_within_seconds_a_year_from_the_middle_date():
    when = moments(2000, days=730, unit="s")
    hour = (when - when.dt.normalize()).dt.total_seconds() / 3600
    found = with_every_part(when, when)[:, 0]
    assert abs((found - hour + 12) % 24 - 12).max() * 3600 < 1 + 2 * 2


def test_a_small_table_gets_only_the_parts_that_matter():
    when, noise = moments(600), np.random.default_rng(1).normal(size=600)
    weekend = when.dt.day_of_week >= 5
    assert parts(when, noise) == parts(when, 0 * noise) == []
    assert parts(when, noise + (when - when.min()) / pd.Timedelta(days=1)) == []
    assert parts(when, noise + weekend) == parts(when, noise * (1 + weekend)) == ["weekday"]
    assert parts(when, noise + (when.dt.hour > 17)) == ["hour"]
    assert parts(when, np.where(weekend, 1, 2 * (noise > 0))) == ["weekday"]  # classes


def test_a_large_table_gets_every_part_that_varies_and_recurs():
    y = np.zeros(5000)
    assert parts(moments(5000), y) == list(calendar.PARTS)
    assert parts(moments(5000, days=100, unit="D"), y) == ["weekday", "day_of_month"]
    assert parts(moments(5000, days=1), y) == []


def test_a_stored_part_must_be_one_of_a_date():
    data = Schema.fit(pd.DataFrame({"n": [1, 2], "when": moments(2)})).to_json()
    assert "calendar" not in data
    for part in ([0, "hour"], [2, "hour"], [1, "moon"]):
        with pytest.raises(ValueError, match="calendar part"):
            Schema.from_json(data | {"calendar": [part]})


@pytest.mark.parametrize(
    "kind", [dk.DeepTLFClassifier, dk.NeuroTreeClassifier, dk.HybridClassifier]
)
def test_a_model_knows_the_weekends_of_later_years(kind, tmp_path):
    X, later = (moments(600, start=start).to_frame("when") for start in ("2021", "2025"))
    model = quick(kind, max_epochs=20).fit(X, X.when.dt.day_of_week >= 5)
    assert model.score(later, later.when.dt.day_of_week >= 5) > 0.95
    assert list(model.feature_names_in_) == ["when"] and model.n_features_in_ == 1
    model.save(tmp_path / "model")
    assert_array_equal(dk.load(tmp_path / "model").predict_proba(later), model.predict_proba(later))


def test_a_given_estimator_gets_only_the_columns_of_the_table():
    lightgbm = pytest.importorskip("lightgbm")
    X = moments(600).to_frame("when")
    booster = lightgbm.LGBMRegressor(n_estimators=2, monotone_constraints=[1], verbose=-1)
    model = quick(dk.DeepTLFRegressor, estimator=booster).fit(X, X.when.dt.day_of_week)
    assert model.to_tensor(X).shape == X.shape


def test_a_constrained_date_has_no_parts_to_get_round_its_constraint():
    X = pd.DataFrame({"when": moments(600), "other": moments(600, days=500)})
    y = X.when.dt.day_of_week + X.other.dt.day_of_week
    model = quick(dk.NeuroTreeRegressor, monotonic_cst=[1, 0]).fit(X, y)
    assert model.to_tensor(X).shape[1] > 2
    assert np.diff(model.predict(X.assign(other=X.other[0]).sort_values("when"))).min() > -1e-6
