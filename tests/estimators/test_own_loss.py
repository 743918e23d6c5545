import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import r2_score

import deeptlf_kernels as dk

from .common import REGRESSORS, quick, reloaded, table


def shy(prediction, y):
    """Least where the prediction is 300 below y, which only holds in the units of y."""
    return (prediction + 300 - y) ** 2


@pytest.mark.parametrize("kind", REGRESSORS)
def test_it_is_lowered_in_the_units_of_y(kind, tmp_path):
    X, signal = table(600)
    y = 5000 + 100 * signal
    model = quick(kind, loss=shy, max_epochs=10).fit(X, y)
    assert r2_score(y - 300, model.predict(X)) > 0.8
    assert_array_equal(reloaded(model, tmp_path).predict(X), model.predict(X))


def test_history_holds_its_values_with_an_offset_and_several_targets():
    X, signal = table(300)
    offset = np.random.default_rng(0).normal(0, 500, (300, 2))
    y = np.outer(signal, [100, -30]) + offset
    model = quick(dk.DeepTLFRegressor, loss=lambda p, y: (p - y).abs().sum(1))
    model.fit(X, y, offset=offset, eval_set=(X, y), eval_offset=offset)
    best = min(entry["valid_loss"] for entry in model.history_)
    assert_allclose(best, abs(model.predict(X, offset) - y).sum(1).mean(), rtol=1e-4)


def test_the_booster_follows_a_loss_that_has_no_curvature():
    X, signal = table(1000)
    y = signal + np.random.default_rng(1).normal(size=1000)

    def pinball(prediction, y):
        return torch.maximum(0.9 * (y - prediction), 0.1 * (prediction - y))

    found = quick(dk.HybridRegressor, loss=pinball, members=["booster"]).fit(X, y).predict(X)
    assert 0.85 < (y < found).mean() < 0.96 and np.corrcoef(found, signal)[0, 1] > 0.8


def test_in_a_stream(tmp_path):
    X, signal = table(600)
    X.assign(y=100 * signal).to_parquet(tmp_path / "rows.parquet")
    model = quick(dk.DeepTLFRegressor, loss=shy, max_epochs=10)
    model.fit_dataset(tmp_path / "rows.parquet", "y")
    assert r2_score(100 * signal - 300, model.predict(X)) > 0.8


def test_a_checkpoint_tells_one_lambda_from_another(tmp_path):
    X, signal = table(100)
    X.assign(y=signal).to_parquet(tmp_path / "rows.parquet")

    def fit(gap):
        model = quick(dk.NeuroTreeRegressor, loss=lambda p, y: (p - y - gap) ** 2)
        return model.fit_dataset(tmp_path / "rows.parquet", "y", checkpoint_dir=tmp_path).predict(X)

    assert_array_equal(fit(0), fit(0))
    with pytest.raises(ValueError, match=r"made with other data .*loss"):
        fit(1)


def test_a_loss_in_numpy_is_told_to_use_torch():
    with pytest.raises(RuntimeError, match="must use torch operations"):
        quick(dk.NeuroTreeRegressor, loss=lambda p, y: np.abs(p - y)).fit(*table(30))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (torch.nn.MSELoss(), "a value for each row.*reduction='none'"),
        (torch.nn.MSELoss, "got the class MSELoss itself"),
        (lambda p, y: 1.0, "but returned float"),
        (lambda p, y: (p > y).float(), "must have a gradient"),
        (lambda p, y: p * torch.nan, "not finite"),
        ("own", "loss, if not a function, must be one of"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises(ValueError, match=message):
        quick(dk.NeuroTreeRegressor, loss=loss).fit(*table(30))
