"""An estimator is prepared once, and follows whatever is done to its `module_`."""

import copy
import gc
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import joblib
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional as F

import deeptlf_kernels as dk
from benchmarks.measure import peak_bytes
from deeptlf_kernels.estimators.networks.committee import Committee
from deeptlf_kernels.estimators.networks.features import Features
from deeptlf_kernels.estimators.serving import predictor
from tests.estimators.common import ESTIMATORS, FIXTURES, problem, quick, scores
from tests.released.test_released import stored, unpickle

from .models import X, Y, fitted


@pytest.fixture
def model():
    model = copy.deepcopy(fitted("deeptlf")[0])
    model.predict(X)
    return model


def is_settled(model):
    """Whether it runs a program without a look at its module."""
    return model._fitted.predictor.program is not None and not model._fitted.predictor._lent


def by_module(model):
    with torch.no_grad():
        return model._fitted.target.margin(model.module_(model.to_tensor(X)).double())[:, 0].numpy()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_fit_leaves_a_model_that_is_prepared_once(kind, tmp_path):
    table, y = problem(kind, 80)
    gc.disable()  # a cycle that held a network would make each prediction compare its weights
    try:
        model = quick(kind, max_epochs=1).fit(table, y)
        first = scores(model, table)
    finally:
        gc.enable()
    assert is_settled(model)
    program = model._fitted.predictor.program
    model.save(tmp_path / "model"), pickle.dumps(model), repr(model.module_)
    assert_array_equal(scores(model, table), first)
    assert is_settled(model) and model._fitted.predictor.program is program


@pytest.mark.parametrize("library", [joblib.dump, torch.save])
def test_a_copy_is_prepared_too(model, library):
    library(model, file := io.BytesIO())
    file.seek(0)
    twin = joblib.load(file) if library is joblib.dump else torch.load(file, weights_only=False)
    assert_array_equal(twin.predict(X), model.predict(X))
    assert is_settled(twin)


@stored("*Classifier.pickle", "*Regressor.pickle")
def test_a_released_model_gets_a_program(file):
    for model in (unpickle(file), dk.load(FIXTURES / f"v1-{file.stem}.safetensors", "cpu")):
        model.predict(X)
        assert is_settled(model)


def test_a_look_at_the_weights_does_not_slow_later_predictions(model):
    assert all(t.numpy().size == t.numel() for t in model.module_.state_dict().values())
    model.predict(X)
    assert is_settled(model)


def lend_array(module):
    module.weights = torch.from_numpy(array := np.ones(2))
    return partial(array.fill, 3)


# Each takes hold of something, and returns the change to make through it later.
HOLDS = {
    "module": lambda m: lambda: m.weights.mul_(2),
    "member": lambda m: partial(setattr, m.members[1], "activation", F.silu),
    "list": lambda m: partial(m.members.__setitem__, 0, copy.deepcopy(m.members[1])),
    "parameter": lambda m: partial(torch.nn.init.ones_, m.members[0].bias),
    "data": lambda m: m.members[0].bits.weight.data.neg_,
    "view": lambda m: m.members[0].column_weight.detach()[1:].zero_,
    "state_dict": lambda m: m.state_dict()["normalizer.scores"].neg_,
    "array": lambda m: partial(m.members[1].bias.detach().numpy().fill, 1),
    "a buffer's array": lambda m: partial(m.weights.numpy().fill, 3),
    "generator": lambda m: partial(list, map(torch.nn.init.zeros_, m.parameters())),
    "own array": lend_array,
}


@pytest.mark.parametrize("hold", HOLDS)
def test_a_late_change_through_anything_is_followed(model, hold):
    change = HOLDS[hold](model.module_)
    before = model.predict(X)
    program = model._fitted.predictor.program
    assert_array_equal(model.predict(X), before)
    assert model._fitted.predictor.program is program is not None
    change()
    del change
    after = model.predict(X)
    assert abs(after - before).max() > 0.01
    assert_allclose(after, by_module(model), atol=1e-4)


class Doubled(Committee):
    def forward(self, x):
        return 2 * super().forward(x)


def fine_tune(model):
    module = model.module_.requires_grad_()
    module(model.to_tensor(X)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.01).step()


def replace_forest(model):
    state = model.module_.state_dict()
    state["members.0.bits.forest.threshold"].add_(0.5)
    model.module_.load_state_dict(state)


CHANGES = {
    "fine-tuning": fine_tune,
    "a forest": replace_forest,
    "a hook": lambda m: m.module_.members[0].register_forward_hook(lambda _, __, out: out + 1),
    "a layer": lambda m: m.module_.members[0].layers.append(torch.nn.Tanh()),
    "an activation": lambda m: setattr(m.module_.members[0], "activation", torch.tanh),
    "a class": lambda m: setattr(m.module_, "__class__", Doubled),
    "the module": lambda m: setattr(m, "module_", torch.nn.Sequential(m.module_, torch.nn.ELU())),
    "float32": lambda m: m.module_.float().weights.mul_(2),
    "a weight past float32": lambda m: m.module_.members[0].layers[1].bias.data.fill_(1e300),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_even_where_no_step_can(model, change):
    before = model.predict(X)
    CHANGES[change](model)
    after = model.predict(X)
    assert abs(after - before).max() > 0.001
    assert_allclose(after, by_module(model), rtol=1e-5, atol=1e-4)


def test_a_forward_that_its_steps_do_not_match_is_run_as_it_is(model, monkeypatch):
    before, usual = model.predict(X), Features.forward
    monkeypatch.setattr(Features, "forward", lambda *inputs: -usual(*inputs))
    twin = copy.deepcopy(model)
    assert abs(twin.predict(X) - before).max() > 0.01
    assert_array_equal(twin.predict(X), by_module(twin))


def test_a_passing_change_leaves_no_trace(model):
    before = model.predict(X)
    with model.module_.register_forward_hook(lambda _, __, out: 0 * out):
        assert np.ptp(model.predict(X)) == 0
    assert_array_equal(model.predict(X), before)
    assert is_settled(model)


def test_threads_share_one_preparation(model):
    twin, calls, usual = copy.deepcopy(model), [], predictor.lower
    counted = mock.patch.object(predictor, "lower", lambda *a: calls.append(1) or usual(*a))
    with counted, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: twin.predict(X[k : k + 1]), range(20)))
    assert_array_equal(np.concatenate(found), model.predict(X[:20]))
    assert len(calls) == 1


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
    assert_allclose(np.exp(by_module(model)), model.predict(X), rtol=0, atol=1e-8)
    assert is_settled(model)


def test_a_target_in_large_units_keeps_its_decimals():
    model = quick(dk.NeuroTreeRegressor).fit(X, 1e6 * Y)
    assert_allclose(by_module(model), model.predict(X), rtol=0, atol=1e-6)
    assert is_settled(model)


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is read from /proc")
def test_labels_of_many_classes_take_no_room_for_each_row_and_class():
    x = np.random.default_rng(0).standard_normal((60_000, 2))
    model = quick(dk.DeepTLFClassifier, n_trees=0, max_epochs=1, validation_fraction=0)
    model.fit(x[:2000], np.arange(2000) % 1000)
    model.predict(x[:1])
    assert peak_bytes(lambda: model.predict(x), "cpu") < len(x) * 1000
    labels = model.predict(x)
    assert_array_equal(labels[-300:], model.predict_proba(x[-300:]).argmax(1))
