import pickle
import sys

import numpy as np
import pandas as pd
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
    soft, x = dk.SoftForest.from_model(model, X), torch.from_numpy(X)
    margin = model.predict(X, output_margin=True)
    np.testing.assert_allclose(soft(x, hard=True).detach(), margin, atol=1e-4)
    np.testing.assert_allclose(soft.harden().predict(X), model.predict_proba(X), atol=1e-5)
    forest = soft.forest.get()
    assert soft.leaf_shift.shape == soft.initial_leaves.shape == (forest.n_leaves, 1)
    plain = dk.soft_forest(x, forest, soft.threshold, soft.sharpness, soft.leaves) + soft.base
    torch.testing.assert_close(soft(x), plain)


def test_from_a_file_and_a_frame_without_the_library(tmp_path, monkeypatch):
    X, y = table(500, 0)
    frame = pd.DataFrame(X, columns=list("abcde"))
    frame["d"] = pd.Categorical.from_codes(X[:, 3].astype(int), ["low", "mid", "top"])
    model = xgb.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1).fit(frame, y > 1)
    model.save_model(tmp_path / "model.json")
    expected = model.predict_proba(frame, iteration_range=(0, 3))[:, 1]

    monkeypatch.setitem(sys.modules, "xgboost", None)
    soft = dk.SoftForest.from_file(tmp_path / "model.json", frame, n_rounds=3)
    soft = pickle.loads(pickle.dumps(soft))
    found = soft(soft.to_tensor(frame), hard=True).sigmoid().detach()[:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(soft.harden().predict(frame), expected, atol=1e-5)
    rules = pd.DataFrame(soft.rules())
    labelled = rules[rules.feature == "d"]
    assert len(labelled) and labelled.booster.str.contains("low|mid|top").all()
    assert labelled.width.isna().all() and (rules.booster == rules.trained).all()


def test_a_tiny_step_reroutes_no_tied_row():
    X = np.random.default_rng(0).integers(8, size=(500, 3)).astype(np.float32)
    model = xgb.XGBRegressor(n_estimators=5, n_jobs=1).fit(X, X[:, 0] * X[:, 1])
    soft = dk.SoftForest.from_model(model, X)
    for step in (1e-6, -1e-6, 1e-2, -1e-2):
        torch.nn.init.constant_(soft.threshold_shift, step)
        np.testing.assert_allclose(soft.harden().predict(X), model.predict(X), atol=1e-4)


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


def test_an_import_passes_options_to_the_constructor(tmp_path):
    x, path = torch.randn(50, 3), tmp_path / "model.ubj"
    xgb.XGBRegressor(n_estimators=2).fit(x, x[:, 0]).save_model(path)
    soft = dk.SoftForest.from_file(path, x, n_rounds=1, dtype=torch.float64)
    assert soft(x).dtype == torch.float64 and soft.forest.get().n_trees == 1
    assert dk.SoftForest.from_state_dict(soft.state_dict()).leaf_shift.dtype == torch.float64
    assert dk.HardForest.from_file(path, device="meta").leaves.is_meta
    with pytest.raises(TypeError, match="n_jobs"):
        dk.HardForest.from_file(path, n_jobs=2)
