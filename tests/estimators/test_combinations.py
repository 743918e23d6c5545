import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import TimeSeriesSplit

from deeptlf_kernels import HybridClassifier, HybridRegressor, load
from deeptlf_kernels.estimators.fitting import search
from deeptlf_kernels.estimators.fitting.cross_fitting import Evidence, statistics
from deeptlf_kernels.estimators.tables.combined import keys_of
from deeptlf_kernels.estimators.tables.schema import Schema

BOOSTERS = {"members": ("booster",), "n_networks": 1, "max_epochs": 1, "random_state": 0}


def crossed(rows=3000, seed=0):
    """Only the pair of shop and item, and the ratio of debt to income, say anything of y."""
    rng, effect = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(20, 20))
    shop, item, other = rng.integers(20, size=(3, rows))
    income = np.exp(rng.normal(0, 2, rows))
    share = rng.uniform(0.5, 2, rows)
    X = pd.DataFrame({"shop": shop, "item": item, "other": other}).astype(str).radd("#")
    X = X.assign(debt=income * share, income=income, noise=rng.normal(size=rows))
    return X, effect[shop, item] + 3 * share + 0.1 * rng.normal(size=rows)


def found(model):
    combined = model._fitted.reader.combined
    return (combined.pairs, combined.crosses) if combined else ((), ())


@pytest.fixture(scope="module")
def model():
    return HybridRegressor(**BOOSTERS).fit(*crossed())


@pytest.fixture
def odd_rows():
    X = crossed(40, seed=1)[0]
    X.loc[0, "shop"], X.loc[1, "item"], X.loc[2, "debt"] = "new", None, np.nan
    X.loc[3, "income"], X.loc[4, ["debt", "income"]], X.loc[5, "debt"] = 0, 0, np.inf
    return X


def test_a_cross_and_a_ratio_are_found_and_pay(model):
    pairs, crosses = found(model)
    assert {(3, "/", 4), (4, "/", 3)} & {*pairs} and crosses[0] == (0, 1)
    plain = HybridRegressor(**BOOSTERS, combinations=False).fit(*crossed())
    assert found(plain) == ((), ())
    assert model.score(*crossed(seed=1)) > 0.93 > 0.85 > plain.score(*crossed(seed=1))
    assert "shop & item" in model.summary()


def test_noise_earns_nothing_from_its_partners(model):
    shares = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert max(shares["other"], shares["noise"]) < 0.005 < 0.05 < shares["item"]


def test_a_row_is_read_alike_in_any_batch_and_after_saving(model, odd_rows, tmp_path):
    expected = model.predict(odd_rows)
    assert np.isfinite(expected).all() and model.predict(odd_rows[:0]).shape == (0,)
    assert_array_equal([model.predict(odd_rows[k : k + 1])[0] for k in range(8)], expected[:8])
    model.save(tmp_path / "model")
    for same in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(same.predict(odd_rows), expected)


def test_onnx_works_them_out_from_the_tables_own_columns(model, odd_rows, tmp_path):
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    x = model.to_tensor(odd_rows).numpy()
    for given in (x, x[:, :6].copy()):
        assert_allclose(session.run(None, {"x": given})[0], model.predict(odd_rows), atol=1e-4)


def test_reasons_are_those_of_the_tables_own_columns(model):
    X = crossed(30, seed=1)[0]
    reasons = model.explain(X[:6], X)
    assert reasons.feature_names == list(X)
    assert_allclose(reasons.values.sum(1) + reasons.base_values, model.predict(X[:6]), atol=1e-4)
    size = abs(reasons.values).mean(0)
    assert size[[0, 1, 3, 4]].min() > 2 * size[[2, 5]].max()


def test_none_is_made_from_a_constrained_column():
    X, y = crossed()
    model = HybridRegressor(**BOOSTERS, monotonic_cst={"debt": 1}).fit(X, y)
    pairs, crosses = found(model)
    assert crosses and not any(3 in pair for pair in pairs)
    steps = [model.predict(X[:200].assign(debt=debt)) for debt in np.logspace(-3, 3, 13)]
    assert (np.diff(steps, axis=0) >= 0).all()


def test_a_target_of_noise_gets_none():
    X, _ = crossed()
    model = HybridClassifier(**BOOSTERS).fit(X, np.random.default_rng(1).random(len(X)) < 0.5)
    assert found(model) == ((), ())


def test_forced_crosses_do_not_leak_into_the_validation_rows(monkeypatch):
    monkeypatch.setattr(search.Search, "run", lambda *_: ([], [(0, 1), (0, 1, 2)]))
    X, y = crossed()[0], np.random.default_rng(1).random(3000) < 0.5
    model = HybridClassifier(**BOOSTERS | {"n_networks": 5}).fit(X, y)
    assert abs(roc_auc_score(y, model.oof_prediction_[:, 1]) - 0.5) < 0.04


@pytest.mark.parametrize("by", ["groups", "time"])
def test_a_pair_that_only_names_a_group_or_a_period_is_not_taken(by):
    rng, block = np.random.default_rng(0), np.arange(3000) // 600
    pair = block * 120 + rng.integers(120, size=3000)
    labels = np.divmod(rng.permutation(6400)[pair], 80)
    X = pd.DataFrame(dict(zip("ab", labels, strict=True))).astype("category")
    y = rng.normal(size=600)[pair] + 0.5 * rng.normal(size=3000)
    assert found(HybridRegressor(**BOOSTERS).fit(X, y))[1] == ((0, 1),)
    if by == "groups":
        model = HybridRegressor(**BOOSTERS).fit(X, y, groups=pair)
    else:
        model = HybridRegressor(**BOOSTERS, cv=TimeSeriesSplit(4)).fit(X, y)
    known = ~np.isnan(model.oof_prediction_)
    assert found(model) == ((), ()) and r2_score(y[known], model.oof_prediction_[known]) < 0.05


def test_a_pair_is_found_among_200_columns_by_trying_few(monkeypatch):
    tried, foretold = [], search._foretold
    monkeypatch.setattr(search, "_foretold", lambda *a: tried.append(1) or foretold(*a))
    monkeypatch.setattr(search, "_QUICK_TREES", 20)
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(1500, 200))
    y = (X[:, 57] + X[:, 140]) % 2
    model = HybridClassifier(**BOOSTERS, categorical_features=range(200)).fit(X, y)
    assert found(model)[1][0] == (57, 140) and len(tried) < 200


def test_statistics_leave_out_a_rows_group_and_the_rows_held_out():
    seen = Evidence(np.c_[[1.0, 2, 4, 8, 16]], np.ones(5), np.array([0, 0, 1, 2, 2]))
    table, own = statistics(np.c_[[0, 0, 0, 0, 1]], 2, seen.of(np.array([0, 1, 2, 4])))
    assert_allclose(table, [[7 / 6, 3], [0, 0]])
    assert_allclose(own, [[1, 1], [1, 1], [3 / 5, 2], [7 / 6, 3], [0, 0]])


def test_keys_differ_for_the_largest_codes():
    x = np.float32([[32767, 32767, 32767], [32766, 32767, 32767], [np.nan, 0, 0], [0, 0, 0]])
    assert len(np.unique(keys_of(x, [(0, 1, 2)] * 64))) == 4 * 64


def test_the_sign_of_a_zero_changes_nothing(model, odd_rows):
    for name in ("debt", "income"):
        plus, minus = (model.to_tensor(odd_rows.assign(**{name: zero})) for zero in (0.0, -0.0))
        assert_array_equal(plus, minus)


@pytest.mark.parametrize(
    "change",
    [
        lambda own: {"pairs": [(0, "/", 4)]},
        lambda own: {"crosses": [(0, 3)]},
        lambda own: {"crosses": [(0, -5)]},
        lambda own: {"keys": np.r_[own["keys"][-2::-1], np.inf]},
        lambda own: {"table": own["table"] * np.nan},
    ],
)
def test_a_damaged_description_is_refused(model, change):
    data = model._fitted.reader.to_json()
    with pytest.raises(ValueError, match=r"wrong kind|invalid description"):
        Schema.from_json(data | {"combined": data["combined"] | change(data["combined"])})


def test_the_summary_numbers_unnamed_columns_as_x_does():
    X, y = crossed(1500)
    rows = np.c_[np.zeros(1500), X[["debt", "income"]]]
    text = (
        HybridRegressor(**BOOSTERS, offset_column=0).fit(rows, y / 9 + X.debt / X.income).summary()
    )
    assert "x1 / x2" in text and "x0 /" not in text
