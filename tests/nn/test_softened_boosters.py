import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

import deeptlf_kernels as dk

xgb = pytest.importorskip("xgboost")
lgb = pytest.importorskip("lightgbm")
catboost = pytest.importorskip("catboost")


def table(rows, seed, units=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 5))
    X[:, 3] = rng.integers(3, size=rows)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + X[:, 3] + 0.2 * rng.normal(size=rows)
    X[rng.random(rows) < 0.1, 1] = np.nan
    return (X * units).astype(np.float32), y


@pytest.mark.parametrize(
    "model",
    [
        xgb.XGBRegressor(n_estimators=10, n_jobs=1),
        lgb.LGBMRegressor(n_estimators=10, n_jobs=1, verbose=-1, zero_as_missing=True),
        catboost.CatBoostRegressor(10, thread_count=1, verbose=0, allow_writing_files=False),
        HistGradientBoostingRegressor(max_iter=10),
        RandomForestRegressor(3, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_hard_gates_give_the_models_prediction(model):
    X, y = table(500, 0)
    soft, test = dk.SoftForest.from_model(model.fit(X, y), X), table(300, 1)[0]
    hard = soft(torch.from_numpy(test), hard=True).detach()
    np.testing.assert_allclose(hard[:, 0], model.predict(test), atol=1e-4)


def test_multiclass_margins():
    X, y = table(500, 0)
    model = xgb.XGBClassifier(n_estimators=5, n_jobs=1).fit(X, np.digitize(y, [0, 2]))
    hard = dk.SoftForest.from_model(model, X)(torch.from_numpy(X), hard=True).detach()
    np.testing.assert_allclose(hard, model.predict(X, output_margin=True), atol=1e-4)


@pytest.mark.parametrize(("units", "scale"), [(1.0, 1.0), ([1e-6, 1e7, 1, 1e3, 1e-3], 1e5)])
def test_plain_adam_beats_the_booster_in_any_units(units, scale):
    (X, y), (X_test, y_test) = table(2000, 0, units), table(2000, 1, units)
    model = xgb.XGBRegressor(n_estimators=20, max_depth=4, n_jobs=1).fit(X, scale * y)
    booster_loss = np.mean((model.predict(X_test) / scale - y_test) ** 2)
    soft = dk.SoftForest.from_model(model, X)

    def loss(X, y):
        return (soft(torch.from_numpy(X))[:, 0] - torch.from_numpy(scale * y)).square().mean()

    assert loss(X_test, y_test) / scale**2 < 1.25 * booster_loss
    optimizer = torch.optim.Adam(soft.parameters(), lr=1e-3)
    for _ in range(300):
        optimizer.zero_grad()
        loss(X, y).backward()
        optimizer.step()
    assert loss(X_test, y_test) / scale**2 < 0.9 * booster_loss


def test_gradients_reach_a_network_below():
    X, y = table(500, 0)
    soft = dk.SoftForest.from_model(xgb.XGBRegressor(n_estimators=5, n_jobs=1).fit(X, y), X)
    x = torch.from_numpy(X).requires_grad_()
    soft(x).sum().backward()
    assert x.grad.isfinite().all() and x.grad[:, 0].any()
    assert not x.grad[x.isnan()].any()


def test_linear_leaves_are_refused():
    X, y = table(500, 0)
    model = lgb.LGBMRegressor(n_estimators=3, n_jobs=1, verbose=-1, linear_tree=True).fit(X, y)
    with pytest.raises(ValueError, match="linear"):
        dk.SoftForest.from_model(model, X)
