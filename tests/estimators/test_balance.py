import numpy as np
import pytest
from numpy.testing import assert_allclose

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.training import margins

from .common import quick, table

X, SIGNAL = table(400)
RNG = np.random.default_rng(0)
WEIGHT, OFFSET = RNG.uniform(0, 2, 400) * (RNG.random(400) < 0.9), RNG.normal(0, 0.5, 400)
AMOUNTS = np.exp(np.outer(SIGNAL, [1, -1]) + OFFSET[:, None]) * RNG.gamma(2, 0.5, (400, 2))


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        (dk.HybridRegressor, "poisson"),
        (dk.DeepTLFRegressor, "gamma"),
        (dk.DeepTLFRegressor, "squared_error"),
        (dk.NeuroTreeRegressor, "tweedie"),
        (dk.NeuroTreeRegressor, "gaussian"),
    ],
)
def test_each_target_has_its_observed_total(kind, loss):
    model = quick(kind, loss=loss, n_networks=2).fit(X, AMOUNTS, WEIGHT, OFFSET)
    assert_allclose(WEIGHT @ model.predict(X, OFFSET), WEIGHT @ AMOUNTS, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "shares"),
    [
        (dk.HybridClassifier, [0.95]),
        (dk.DeepTLFClassifier, [0.03]),
        (dk.NeuroTreeClassifier, [0.01, 0.5, 0.95]),
    ],
)
def test_each_class_has_its_observed_total(kind, shares):
    y = np.digitize(SIGNAL, np.quantile(SIGNAL, shares))
    model = quick(kind, n_networks=2).fit(X, y, WEIGHT)
    assert_allclose(WEIGHT @ model.predict_proba(X), np.bincount(y, WEIGHT), rtol=1.1e-3)


def test_a_class_of_no_weight_stays_unlikely():
    y = np.digitize(SIGNAL, [-0.5, 0.5])
    model = quick(dk.DeepTLFClassifier).fit(X, y, y > 0)
    totals = model.predict_proba(X[y > 0]).sum(0)
    assert_allclose(totals, np.bincount(y[y > 0]), rtol=1.1e-3, atol=1e-3)


def test_a_stream_balances_on_all_its_rows_and_not_on_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(margins, "_MEMORY_BYTES", 5000)
    X, signal = table(5000)
    y = np.digitize(signal, [-1.5, 1])
    X.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    model = quick(dk.NeuroTreeClassifier, max_epochs=1)
    model.fit_dataset(tmp_path / "rows.parquet", "y", sample_rows=200)
    assert_allclose(model.predict_proba(X).sum(0), np.bincount(y), rtol=1.1e-3)
