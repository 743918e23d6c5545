import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deeptlf_kernels import NeuroTreeRegressor
from deeptlf_kernels.estimators.fitting import pruning

from .common import quick, reloaded


def fit(**settings):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 3))
    y = X[:, 0] + np.sin(X[:, 1]) + rng.normal(size=6000)
    model = quick(NeuroTreeRegressor, n_trees=64, **settings).fit(X[:3000], y[:3000])
    return model, X[3000:], y[3000:]


def n_trees(model):
    return model._fitted.architectures[0].n_trees


@pytest.mark.parametrize("settings", [{}, {"monotonic_cst": {0: 1}}, {"loss": "gaussian"}])
def test_a_simple_table_keeps_few_trees_and_its_loss(settings, monkeypatch, tmp_path):
    small, X, y = fit(**settings)
    monkeypatch.setattr(pruning, "_COUNTS", ())
    whole = fit(**settings)[0]
    assert (n_trees(small), n_trees(whole), small.n_trees) == (16, 64, 64)
    assert 1 - small.score(X, y) < 1.001 * (1 - whole.score(X, y))
    assert_array_equal(reloaded(small, tmp_path).predict(X), small.predict(X))
    assert small.partial_fit(X, y).score(X, y) > 0.5


def test_a_network_that_would_lose_stays_as_it_was(monkeypatch):
    monkeypatch.setattr(pruning, "_RIDGE", 1e6)  # which keeps the leaves from being solved
    tried, X, _ = fit()
    monkeypatch.setattr(pruning, "_COUNTS", ())
    assert n_trees(tried) == 64
    assert_array_equal(tried.predict(X), fit()[0].predict(X))
