import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.model_selection import learning_curve
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor

from deeptlf_kernels import (
    DeepTLFClassifier,
    DeepTLFRegressor,
    HybridRegressor,
    NeuroTreeClassifier,
    NeuroTreeRegressor,
    load,
)

from .common import ESTIMATORS, FIXTURES, fixture_rows, problem, quick, reloaded, scores, table

ROWS, SIGNAL = table(1000, seed=2)
SHIFTED = (ROWS.town == "town 3").to_numpy()


def noisy(n, seed, shift=0):
    X, signal = table(n, seed)
    noise = np.random.default_rng(seed + 100).normal(0, 0.3, n)
    return X, signal + noise + shift * (X.town == "town 3").to_numpy()


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def squared(prediction, y):
    return (prediction - y).square()


@pytest.fixture(scope="module")
def fitted():
    return quick(DeepTLFRegressor, max_epochs=12).fit(*noisy(2000, 0))


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize(
    "kind, settings",
    [
        (DeepTLFRegressor, {"monotonic_cst": {"size": 1}}),
        (NeuroTreeRegressor, {"loss": "absolute_error"}),
        (NeuroTreeRegressor, {"loss": "quantile"}),
        (NeuroTreeRegressor, {"loss": "gaussian"}),
        (NeuroTreeRegressor, {"loss": squared}),
        (HybridRegressor, {}),
        (HybridRegressor, {"members": ["booster"]}),
    ],
)
def test_one_call_takes_up_a_shift_in_one_label(kind, settings):
    model = quick(kind, max_epochs=8, **settings).fit(*noisy(1500, 0))
    before = model.predict(ROWS)
    moved = model.partial_fit(*noisy(1000, 1, shift=1.5)).predict(ROWS) - before
    assert_allclose(moved[SHIFTED].mean(0), 1.5, atol=0.25)
    assert rms(moved[~SHIFTED]) < 0.15


def test_a_shift_in_the_odds_of_one_class():
    def rows(n, seed, shift):
        X, signal = table(n, seed)
        logits = np.c_[signal, -signal, shift * (X.town == "town 3")]
        return X, (logits + np.random.default_rng(seed + 100).gumbel(size=(n, 3))).argmax(1)

    model = quick(DeepTLFClassifier, max_epochs=6).fit(*rows(2000, 0, 0))
    before = model.predict_proba(ROWS)
    after = model.partial_fit(*rows(1000, 1, 3)).predict_proba(ROWS)
    assert before[SHIFTED, 2].mean() < 0.4 and after[SHIFTED, 2].mean() > 0.75
    truth = softmax(np.c_[SIGNAL, -SIGNAL, 0 * SIGNAL], axis=1)
    assert rms((after - truth)[~SHIFTED]) < rms((before - truth)[~SHIFTED]) + 0.01


@pytest.mark.parametrize("where", ["town == 'town 3'", "size > 0.3"])
def test_what_the_new_rows_say_nothing_about_is_kept(model, where):
    X, y = noisy(6000, 1)
    known, inside, before = X.eval(where).to_numpy(), ROWS.eval(where), model.predict(ROWS)
    moved = model.partial_fit(X[known], y[known] + 2).predict(ROWS) - before
    assert moved[inside].mean() == pytest.approx(2, abs=0.1)
    assert rms(moved[~inside]) < 0.12


def test_a_shift_in_later_dates_leaves_the_earlier_ones(model):
    X, y = noisy(500, 1)
    before, day = model.predict(ROWS), pd.Timedelta(days=100)
    model.partial_fit(X.assign(day=X.day + day), y + 1)
    assert rms(model.predict(ROWS) - before) < 0.12
    later = model.predict(ROWS.assign(day=ROWS.day + 2 * day))
    assert np.mean(later - SIGNAL) == pytest.approx(1, abs=0.1)


def test_networks_learn_what_no_sum_of_amounts_can():
    def rows(n, seed):
        x = np.random.default_rng(seed).normal(size=(n, 2))
        return x, x[:, 0] * x[:, 1]

    x, y = rows(500, 0)
    model = quick(DeepTLFRegressor, max_epochs=10).fit(x, x[:, 0])
    for seed in (1, 2, 3):
        model.partial_fit(*rows(2000, seed))
    assert model.score(x, y) > 0.7
    assert {entry.get("update") for entry in model.history_} == {None, 1, 2, 3}


def test_new_labels_do_no_harm(model):
    X, y = noisy(1000, 1, shift=3)
    before = model.predict(ROWS)
    model.partial_fit(X.replace({"town": {"town 3": "new town"}}), y)
    assert rms(model.predict(ROWS) - before) < 0.12


def test_single_rows_move_it_a_little_and_the_right_way(model):
    X, y = noisy(30, 1)
    before = model.predict(ROWS)
    model.partial_fit(X[:1], y[:1] + 3)
    assert 0 < np.mean(model.predict(ROWS) - before) < 0.1
    for k in range(1, 30):
        model.partial_fit(X[k : k + 1], y[k : k + 1])
    assert rms(model.predict(ROWS) - before) < 0.1
    assert len(model.module_.members) == 2


def test_rare_events_with_offsets_and_weights():
    def policies(n, seed, factor=1):
        X, rng = table(n, seed)[0], np.random.default_rng(seed + 100)
        X["exposure"] = np.log(rng.uniform(0.5, 2, n))
        return X, rng.poisson(0.1 * np.exp(X.exposure) * np.where(X.open, factor, 1))

    model = quick(NeuroTreeRegressor, loss="poisson", offset_column="exposure")
    before = model.fit(*policies(3000, 0)).predict(ROWS, offset=0)
    X, y = policies(4000, 1, factor=3)
    model.partial_fit(X[y == 0][:20], y[y == 0][:20])
    assert_allclose(model.predict(ROWS, offset=0), before, rtol=0.03)

    weight = np.arange(4000) % 2 * 1e6
    model.partial_fit(X, np.where(weight, y, 50), sample_weight=weight)
    rates = pd.Series(model.predict(ROWS, offset=0)).groupby(ROWS.open).mean()
    assert_allclose(rates, [0.1, 0.3], rtol=0.2)


def test_balanced_classes_stay_balanced_in_small_calls(tmp_path):
    X, y = table(1000)[0], np.arange(1000) % 10 == 0
    model = reloaded(quick(NeuroTreeClassifier, class_weight="balanced").fit(X, y), tmp_path)
    before = model.decision_function(X)
    up, down = (
        np.mean(copy.deepcopy(model).partial_fit(X[:1], [c]).decision_function(X) - before)
        for c in (True, False)
    )
    assert 6 < up / -down < 13


@pytest.mark.parametrize("kind", [DeepTLFRegressor, HybridRegressor])
def test_constraints_hold_against_the_new_rows(kind):
    model = quick(kind, monotonic_cst={"size": 1}).fit(*noisy(300, 0))
    X, y = noisy(500, 1)
    model.partial_fit(X, -3 * y)
    curves = [model.predict(ROWS[:50].assign(size=size)) for size in np.linspace(-4, 4, 30)]
    assert np.diff(curves, axis=0).min() > -1e-5


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_loaded_model_goes_on_alike_and_every_way_to_predict_agrees(kind, tmp_path):
    model, (X, y) = quick(kind).partial_fit(*problem(kind)), problem(kind, 300, 1)
    assert_array_equal(scores(model, X), scores(quick(kind).fit(*problem(kind)), X))
    before, twins = scores(model, X), [reloaded(model, tmp_path), pickle.loads(pickle.dumps(model))]
    after = scores(model.partial_fit(X, y[::-1]), X)
    assert abs(after - before).max() > 0.01
    for twin in twins:
        assert_array_equal(scores(twin.partial_fit(X, y[::-1]), X), after)
    assert_array_equal(scores(reloaded(model, tmp_path), X), after)
    assert "shift" in model.summary() and "shift" not in getattr(model, "weights_", ())
    model.module_.eval()
    assert_allclose(scores(model, X), after, atol=1e-4)


def test_explanations_and_onnx_follow_an_update(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("shap")
    expected = model.partial_fit(*noisy(500, 1, shift=3)).predict(ROWS)
    reasons = model.explain(ROWS[SHIFTED][:1], ROWS[:20])
    assert_allclose(reasons.values.sum() + reasons.base_values, expected[SHIFTED][0], atol=1e-4)
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_allclose(session.run(None, {"x": model.to_tensor(ROWS).numpy()})[0], expected, atol=1e-4)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_call_that_ends_early_leaves_the_model_as_it_was(model, error):
    def callback(entry):
        if entry["epoch"] == 2:
            raise error

    before, history = model.partial_fit(*noisy(50, 2)).predict(ROWS), [*model.history_]
    with pytest.raises(error):
        model.set_params(callback=callback).partial_fit(*noisy(500, 1, shift=3))
    assert_array_equal(model.predict(ROWS), before)
    assert_allclose(model.module_(model.to_tensor(ROWS)).detach()[:, 0], before, atol=1e-4)
    assert model.history_ == history


def test_eval_metric_chooses_the_epoch(model):
    X, y = noisy(1000, 1)
    y += X["size"].fillna(0)
    by_loss = copy.deepcopy(model).partial_fit(X, y)
    model.set_params(eval_metric=lambda model, X, y: -model.score(X, y)).partial_fit(X, y)
    assert model.score(X, y) < by_loss.score(X, y) - 0.02
    assert model.history_[-1]["valid_score"] < 0


def test_classes():
    X, signal = table(900)
    y = np.select([signal < -0.5, signal < 0.5], ["low", "middle"], "high")
    first, model = y != "high", quick(DeepTLFClassifier, max_epochs=8)
    with pytest.raises(ValueError, match=r"class high.*Call fit again"):
        copy.copy(model).partial_fit(X[first], y[first]).partial_fit(X, y)
    model.partial_fit(X[first], y[first], classes=["low", "middle", "high"])
    assert model.classes_.tolist() == ["high", "low", "middle"]
    assert "high" not in model.predict(X)
    with pytest.raises(ValueError, match="classes must be those of the fit"):
        model.partial_fit(X[first], y[first], classes=["low", "middle"])
    model.partial_fit(X, y, classes=["high", "middle", "low"])
    assert model.predict_proba(X)[:, 0].mean() == pytest.approx(np.mean(~first), abs=0.05)
    assert model.score(X, y) > 0.7


def test_what_cannot_go_on_is_refused(model, tmp_path):
    X, y = noisy(200, 1)
    with pytest.raises(ValueError, match="town"):
        model.partial_fit(X.drop(columns="town"), y)
    with pytest.raises(ValueError, match="target"):
        model.partial_fit(X, np.c_[y, y])
    with pytest.raises(ValueError, match="fitted with the loss"):
        copy.copy(model).set_params(loss="gaussian").partial_fit(X, y)
    with pytest.raises(ValueError, match="reads no column"):
        quick(NeuroTreeRegressor).partial_fit([[1.0]], [1]).partial_fit([[2.0]], [2])
    model.module_.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="has a hook"):
        model.partial_fit(X, y)

    model = reloaded(quick(NeuroTreeRegressor, loss=squared).fit(X, y, offset=y / 2), tmp_path)
    with pytest.raises(ValueError, match=r"squared.*set_params\(loss="):
        model.partial_fit(X, y, offset=y / 2)
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.set_params(loss=squared).partial_fit(X, y)


def test_it_goes_on_from_a_module_that_was_trained_by_hand(model):
    before, module = model.predict(ROWS), model.module_
    with torch.no_grad():
        module.members[0].layers[-1].bias += 5
    X, y = noisy(1, 1)
    assert np.mean(model.partial_fit(X, y).predict(ROWS) - before) > 3
    assert len(module.members) == 1


def test_a_file_needs_no_ensemble(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 3))
    booster = FrozenEstimator(HistGradientBoostingRegressor(max_iter=5).fit(x, x[:, 0]))
    model = quick(DeepTLFRegressor, estimator=booster, use_columns=False).fit(x, x[:, 0])
    model = reloaded(model, tmp_path).partial_fit(x, x[:, 0] + 2)
    assert model.predict(x).mean() == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_files_of_every_format_go_on(path, tmp_path):
    model = load(path, device="cpu")
    rows = json.loads((FIXTURES / "expected.json").read_text("utf-8"))["rows"]
    X = pd.concat([fixture_rows(rows, model, path.name)[:3]] * 70)
    if "own" in path.name:
        model.set_params(loss=squared)
    offset = {} if model.offset_column else {"offset": 0}
    before = scores(model, X, **offset)
    if not hasattr(model, "classes_"):
        y = (before[:, 0] if model.loss == "quantile" else before) + 1
        goal = y.reshape(len(y), *[-1] * (before.ndim - 1))
    elif (y := model.predict(X)).ndim == 2:
        y = goal = 1 - y
    else:
        goal = np.eye(before.shape[1])[before.argmin(1)]
        y = model.classes_[goal.argmax(1)]
    after = scores(reloaded(model.partial_fit(X, y, **offset), tmp_path), X, **offset)
    assert rms(after - goal) < 0.8 * rms(before - goal)


def test_scikit_learn_s_own_users_of_partial_fit():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y, regressor = np.digitize(x[:, 0], [-0.5, 0.5]), quick(NeuroTreeRegressor, max_epochs=8)
    several, rest = MultiOutputRegressor(regressor), OneVsRestClassifier(quick(DeepTLFClassifier))
    for rows in (np.flatnonzero(y < 2), np.arange(400), np.arange(400)):
        several.partial_fit(x[rows], x[rows])
        rest.partial_fit(x[rows], y[rows], classes=[0, 1, 2])
    assert several.score(x, x) > 0.8 and rest.score(x, y) > 0.7
    options = {"train_sizes": [50, 200], "cv": 2, "exploit_incremental_learning": True}
    first, second = learning_curve(regressor, x, x[:, 0], **options)[2].mean(1)
    assert second > first


@pytest.mark.parametrize("column", ["note", "shop"])
def test_rows_that_the_fit_had_do_not_give_away_their_y(column):
    rng = np.random.default_rng(0)
    shop, words = rng.integers(500, size=4000), rng.integers(3000, size=(4000, 10))
    X = pd.DataFrame({"size": rng.normal(size=4000), "shop": [f"#{k}" for k in shop]})
    X["note"] = [" ".join(f"w{k}" for k in row) for row in words]
    effect = 0.7 * rng.normal(size=500)[shop] + (words < 100).sum(1)
    X, y = X[["size", column]], X["size"] + effect + rng.logistic(size=4000) > 0
    model = DeepTLFClassifier(n_networks=1, n_trees=20, random_state=0).fit(X[:2000], y[:2000])
    before = log_loss(y[2000:], model.predict_proba(X[2000:]))
    model.partial_fit(X[:2000], y[:2000])
    assert log_loss(y[2000:], model.predict_proba(X[2000:])) < before + 0.01
