"""An estimator runs a program, except from a reading of `module_` to the next `prepare()`."""

import copy
import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import estimator_html_repr

import deeptlf_kernels as dk
from benchmarks.measure import peak_bytes
from deeptlf_kernels.estimators.networks import activations
from deeptlf_kernels.estimators.networks.committee import MarginModule
from tests.estimators.common import ESTIMATORS, problem, quick, reloaded, scores

from .models import CLASSES, X, Y, fitted, runs_a_program


@pytest.fixture
def model():
    return copy.deepcopy(fitted("deeptlf")[0]).prepare()


def by_module(model):
    with torch.no_grad():
        return model.module_(model.to_tensor(X))[:, 0].numpy()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_only_a_reading_of_the_module_stops_the_program(kind, tmp_path):
    table, y = problem(kind, 80)
    model = quick(kind, max_epochs=1).fit(table, y)
    first = scores(model, table)
    model.save(tmp_path / "model"), pickle.dumps(model), estimator_html_repr(model)
    model.score(table, y), getattr(model, "forest_", None), getattr(model, "weights_", None)
    assert "n_features_in_" in dict(inspect.getmembers(model))
    assert runs_a_program(model)
    module = model.module_
    assert not runs_a_program(model)
    assert_allclose(scores(model, table), first, atol=1e-5)
    assert runs_a_program(model.prepare())
    assert_array_equal(scores(model, table), first)
    assert model.module_ is module


@pytest.mark.parametrize(
    ("y", "settings", "margin"),
    [
        (Y > 1, {}, lambda m: m.decision_function(X)[:, None]),
        (CLASSES, {}, lambda m: m.decision_function(X)),
        (np.c_[1e9 + 300 * Y, Y], {"loss": "squared_error"}, lambda m: m.predict(X)),
        (50 * np.exp(Y), {"loss": "gamma"}, lambda m: np.log(m.predict(X))[:, None]),
    ],
    ids=["binary", "classes", "targets", "gamma"],
)
def test_the_module_gives_the_margin_in_either_mode(y, settings, margin):
    kind = dk.NeuroTreeRegressor if settings else dk.NeuroTreeClassifier
    model = quick(kind, **settings).fit(X, y)
    expected, x = margin(model), model.to_tensor(X)
    for module in (model.module_.train(), torch.export.export(model.module_.eval(), (x,)).module()):
        assert_allclose(module(x).detach(), expected, rtol=0, atol=1e-5)


def test_a_gaussians_module_also_gives_the_log_of_its_spread():
    model = quick(dk.NeuroTreeRegressor, loss="gaussian").fit(X, 500 + 40 * Y)
    mean, std = model.predict(X, return_std=True)
    output = model.module_(model.to_tensor(X)).detach()
    assert_allclose(output[:, 0], mean)
    assert_allclose(output[:, 1].exp() + 1e-3 * np.std(40 * Y), std)
    assert_allclose(model.predict(X, return_std=True), (mean, std))


def test_a_prediction_has_no_dropout_and_leaves_the_modes_as_they_were(model):
    before, module = model.predict(X), model.module_.train()
    module.members[1].eval()
    modes = [part.training for part in module.modules()]
    assert abs(by_module(model) - before).max() > 0.01
    assert_allclose(model.predict(X), before, atol=1e-5)
    assert_array_equal(model.prepare().predict(X), before)
    assert [part.training for part in module.modules()] == modes


def test_a_call_that_ends_gives_no_dropout_to_one_that_still_runs(model):
    before, module = model.predict(X), model.module_.train()
    inside, other_done = threading.Event(), threading.Event()
    both_inside = threading.Barrier(2, timeout=60)

    def pause(_, inputs):
        inside.set(), both_inside.wait()
        if len(inputs[0]) > 1:
            assert other_done.wait(60)

    module.register_forward_pre_hook(pause)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(lambda: (model.predict(X[:1]), other_done.set()))
        assert inside.wait(60)
        second = pool.submit(model.predict, X)
    assert first.result() and module.training
    assert_allclose(second.result(), before, atol=1e-5)


def fine_tune(model):
    model.module_(model.to_tensor(X)).sum().backward()
    torch.optim.SGD(model.module_.parameters(), lr=0.01).step()


def replace_forest(model):
    state = model.module_.state_dict()
    state["members.0.bits.forest.threshold"].add_(0.5)
    model.module_.load_state_dict(state)


class Doubled(MarginModule):
    def forward(self, x):
        return 2 * super().forward(x)


def plus_one(module, inputs, output):
    return output + 1


NEW_WEIGHTS = {
    "fine-tuning": fine_tune,
    "an array": lambda m: m.module_.members[1].bias.detach().numpy().fill(1),
    "a forest": replace_forest,
    "float32": lambda m: m.module_.float().weights.mul_(2),
    "frozen, in training": lambda m: m.module_.train().requires_grad_(False).weights.mul_(2),
}
ALTERATIONS = {
    "a hook": lambda m: m.module_.members[0].register_forward_hook(plus_one),
    "a layer": lambda m: m.module_.members[0].layers.append(torch.nn.Tanh()),
    "a member less": lambda m: m.module_.members.pop(0),
    "an activation": lambda m: setattr(m.module_.members[0], "activation", torch.tanh),
    "a class": lambda m: setattr(m.module_, "__class__", Doubled),
    "the module": lambda m: setattr(m, "module_", torch.nn.Sequential(m.module_, torch.nn.ELU())),
}


@pytest.mark.parametrize("change", NEW_WEIGHTS | ALTERATIONS)
def test_a_change_is_followed_and_kept(model, change, tmp_path):
    before = model.predict(X)
    (NEW_WEIGHTS | ALTERATIONS)[change](model)
    after = model.predict(X)
    assert abs(after - before).max() > 0.001
    twin = pickle.loads(pickle.dumps(model))
    assert_array_equal(twin.predict(X), after)
    pairs = zip(twin.module_.parameters(), model.module_.parameters(), strict=True)
    assert all(a.equal(b) and a.requires_grad == b.requires_grad for a, b in pairs)
    assert twin.module_.training == model.module_.training
    twin.module_.eval()
    assert_allclose(after, by_module(twin), atol=1e-12)

    assert runs_a_program(model.prepare()) == (change in NEW_WEIGHTS)
    assert_allclose(model.predict(X), after, atol=1e-4)
    if change in NEW_WEIGHTS:
        assert_array_equal(reloaded(model, tmp_path).predict(X), model.predict(X))
    else:
        with pytest.raises(ValueError, match=r"cannot hold.*pickle"):
            model.save(tmp_path / "model")


def test_a_change_after_prepare_counts_from_the_next_reading(model, tmp_path):
    module = model.module_
    before = model.prepare().predict(X)
    module.weights.mul_(2)
    assert_array_equal(model.predict(X), before)
    assert_array_equal(reloaded(model, tmp_path).predict(X), before)
    assert model.module_ is module and abs(model.predict(X) - before).max() > 0.1


def test_a_weight_that_float32_cannot_hold_runs_as_it_is(model):
    model.module_.members[0].layers[1].bias.data.fill_(1e300)
    assert np.isfinite(found := model.prepare().predict(X)).all() and abs(found).max() > 1e290


def test_what_cannot_be_the_module_is_refused(model):
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, got NoneType"):
        model.module_ = None
    model.module_ = torch.nn.Identity()
    with pytest.raises(ValueError, match=r"must return \[150, 1\], but gave \[150, 6\]"):
        model.predict(X)


@pytest.mark.parametrize(
    ("kind", "parameter", "rows"),
    [
        (dk.DeepTLFRegressor, "activation", activations.HIDDEN),
        (dk.NeuroTreeRegressor, "gate_activation", activations.GATE),
    ],
)
def test_a_new_activation_needs_only_its_row(kind, parameter, rows, monkeypatch, tmp_path):
    monkeypatch.setitem(rows, "sine", activations.Activation(torch.sin))
    model = quick(kind, max_epochs=15, **{parameter: "sine"}).fit(X, Y)
    assert model.score(X, Y) > 0.5
    assert_allclose(reloaded(model, tmp_path).predict(X), by_module(model), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "y", "settings"),
    [
        (dk.NeuroTreeClassifier, Y > 0, {}),
        (dk.NeuroTreeClassifier, np.arange(len(Y)) % 11, {}),
        (dk.DeepTLFClassifier, Y[:, None] > [-1, 0, 1], {}),
        (dk.DeepTLFRegressor, abs(Y), {"loss": "poisson"}),
    ],
    ids=["binary", "classes", "labels", "poisson"],
)
def test_not_a_bit_of_a_prediction_depends_on_its_batch(kind, y, settings):
    model = quick(kind, **settings).fit(X, y)
    alone = [scores(model, X[k : k + 1]) for k in range(len(X))]
    assert_array_equal(np.concatenate(alone), scores(model, X))


@pytest.mark.parametrize(("mean", "exposure"), [(5, 1), (0.1, 1e-4)])
def test_a_large_count_or_rate_keeps_its_decimals(mean, exposure):
    y, offset = np.exp(3 * Y), np.full(len(Y), np.log(exposure))
    model = quick(dk.DeepTLFRegressor, loss="poisson").fit(X, y * mean / y.mean(), offset=offset)
    assert runs_a_program(model)
    assert_allclose(model.predict(X, offset=0), np.exp(by_module(model)), rtol=0, atol=1e-8)


def test_a_target_in_large_units_keeps_its_decimals():
    model = quick(dk.NeuroTreeRegressor).fit(X, 1e6 * Y)
    assert runs_a_program(model)
    assert_allclose(model.predict(X), by_module(model), rtol=0, atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_labels_of_many_classes_take_no_room_for_each_row_and_class():
    x = np.random.default_rng(0).standard_normal((60_000, 2))
    model = quick(dk.DeepTLFClassifier, n_trees=0, max_epochs=1, validation_fraction=0)
    model.fit(x[:2000], np.arange(2000) % 1000)
    model.predict(x[:1])
    assert peak_bytes(lambda: model.predict(x), "cpu") < len(x) * 1000
    labels = model.predict(x)
    assert_array_equal(labels[-300:], model.predict_proba(x[-300:]).argmax(1))
