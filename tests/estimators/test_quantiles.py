import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deeptlf_kernels as dk

from .common import REGRESSORS, quick, reloaded, table


def skewed(n, seed=0):
    """The noise is lopsided, and grows with a column."""
    X, signal = table(n, seed)
    noise = np.random.default_rng(seed + 100).exponential(size=n) * (0.3 + X["count"] / 4)
    return X, 1000 + 50 * (signal + noise.to_numpy())


@pytest.mark.parametrize("kind", REGRESSORS)
def test_quantiles_cover_new_rows_and_follow_the_spread(kind, tmp_path):
    model = quick(kind, loss="quantile", n_networks=2, max_epochs=8, validation_fraction=0.4)
    model.fit(*skewed(3000))
    X, y = skewed(4000, seed=1)
    found = model.predict(X)
    assert_allclose((y[:, None] <= found).mean(0), [0.1, 0.5, 0.9], atol=0.03)
    width = found[:, 2] - found[:, 0]
    assert width[X["count"] == 5].mean() > 1.5 * width[X["count"] == 0].mean()
    assert model.score(X, y) > 0.15
    assert_array_equal(reloaded(model, tmp_path).predict(X), found)


def test_close_quantiles_never_cross():
    levels = np.linspace(0.48, 0.52, 5)
    model = quick(dk.DeepTLFRegressor, loss="quantile", quantiles=levels).fit(*skewed(200))
    assert (np.diff(model.predict(skewed(500, seed=1)[0])) >= 0).all()


@pytest.mark.parametrize(("levels", "shape"), [(0.8, (200,)), ([0.8], (200, 1))])
def test_one_level(levels, shape, tmp_path):
    X, y = skewed(200)
    model = quick(dk.NeuroTreeRegressor, loss="quantile", quantiles=levels).fit(X, y, offset=y / 2)
    found = reloaded(model, tmp_path).predict(X, y / 2)
    assert found.shape == shape and 0.65 < (y <= found.ravel()).mean() < 0.95


def test_a_heavy_tail_is_served_in_float64_though_its_median_deviation_is_small():
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = quick(dk.NeuroTreeRegressor, loss="quantile").fit(
        X, np.where(X[:, 0] > 1, 5000, X[:, 1])
    )
    served = model.predict(X)
    exact = model.module_(model.to_tensor(X)).detach().sort(1).values
    assert_allclose(served, exact, rtol=1e-10, atol=1e-10)


def test_quantiles_in_a_stream(tmp_path):
    X, y = skewed(3000)
    X.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    model = quick(dk.DeepTLFRegressor, loss="quantile").fit_dataset(tmp_path / "rows.parquet", "y")
    assert_allclose((y[:, None] <= model.predict(X)).mean(0), [0.1, 0.5, 0.9], atol=0.04)


@pytest.mark.parametrize("levels", [0, 1, (), (0.5, 0.1), (0.5, 0.5), "0.5", None, (np.nan,), 50])
def test_bad_levels(levels):
    with pytest.raises(ValueError, match="quantiles must be a number between 0 and 1"):
        quick(dk.HybridRegressor, loss="quantile", quantiles=levels).fit(*table(30))


def test_levels_without_the_loss_are_pointed_out():
    with pytest.warns(UserWarning, match="quantiles has no effect without loss='quantile'"):
        quick(dk.NeuroTreeRegressor, quantiles=0.9).fit(*table(30))


def test_several_targets_are_refused():
    with pytest.raises(ValueError, match="takes one target, but y has 2"):
        quick(dk.HybridRegressor, loss="quantile").fit(table(30)[0], np.ones((30, 2)))
