import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from deeptlf_kernels import DeepTLFClassifier, DeepTLFRegressor, NeuroTreeRegressor, load
from deeptlf_kernels.estimators.storage import model_file

from .common import ESTIMATORS, FIXTURES, fixture_rows, problem, quick, scores, table

EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def path(tmp_path):
    copy = tmp_path / "model.safetensors"
    copy.write_bytes((FIXTURES / "v1-DeepTLFRegressor.safetensors").read_bytes())
    return copy


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_round_trip_is_exact(kind, path):
    X, y = problem(kind)
    model = quick(kind, n_networks=2, optimizer_params={"betas": (0.8, 0.99)}).fit(X, y)
    model.save(path)
    loaded = load(path, device="cpu")
    assert type(loaded) is kind
    assert loaded.get_params() == model.get_params()
    assert loaded.history_ == model.history_
    assert list(loaded.feature_names_in_) == list(X.columns)
    assert_array_equal(scores(loaded, X), scores(model, X))
    assert_array_equal(scores(clone(loaded).fit(X, y), X), scores(model, X))
    assert os.listdir(path.parent) == [path.name]


def test_the_fitted_model_is_saved_whatever_the_parameters_became(path):
    X, y = table()
    model = quick(NeuroTreeRegressor, loss="gaussian", n_layers=2).fit(X, np.c_[y, -y])
    model.set_params(loss="poisson", n_layers=1, depth=6).save(path)
    assert_array_equal(
        load(path, "cpu").predict(X, return_std=True), model.predict(X, return_std=True)
    )


def test_a_frozen_booster_is_saved_by_name(path):
    X, y = table()
    X = X[["size", "count"]]
    booster = xgb.train({"nthread": 1}, xgb.DMatrix(X, y), 3)
    model = quick(DeepTLFRegressor, estimator=booster).fit(X, y)
    model.save(path)
    loaded = load(path, "cpu")
    assert loaded.estimator == "xgboost.core.Booster"
    assert_array_equal(loaded.predict(X), model.predict(X))


def test_parameters_that_json_lacks(path):
    settings = {"class_weight": {np.int64(1): 2.0}, "categorical_features": np.array([1])}
    X, y = table()
    quick(DeepTLFClassifier, optimizer=torch.optim.NAdam, **settings).fit(X, (y > 0) * 1).save(path)
    loaded = load(path)
    assert (loaded.optimizer, loaded.class_weight) == ("NAdam", {1: 2.0})
    assert loaded.categorical_features == [1]


@pytest.mark.parametrize("name", EXPECTED["predictions"])
def test_files_of_earlier_releases_predict_the_same(name):
    model = load(FIXTURES / name, device="cpu")
    X = fixture_rows(EXPECTED["rows"], model, name)
    assert_allclose(scores(model, X), EXPECTED["predictions"][name], rtol=0, atol=1e-6)


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("v[12]-*")), ids=lambda f: f.stem)
def test_the_layout_has_not_changed_within_a_version(file, path):
    """Version 2 only added keys, for models that version 1 could not hold."""
    load(file, "cpu").save(path)
    (document, tensors), (before, tensors_before) = map(model_file.read, (path, file))
    assert document | {"params": None} == before | {"params": None}
    torch.testing.assert_close(tensors, tensors_before, rtol=0, atol=0, equal_nan=True)


def test_parameters_of_another_release_do_not_stop_a_load(path):
    document, tensors = model_file.read(path)
    model_file.write(path, document | {"params": {"depth": 2, "retired": {"new": 1}}}, tensors)
    assert load(path).get_params() == DeepTLFRegressor(depth=2).get_params()


def test_a_subclass_with_fewer_parameters_is_saved(path):
    class Small(NeuroTreeRegressor):
        def __init__(self, max_epochs=2):
            super().__init__(max_epochs=max_epochs, n_networks=1, n_trees=2, device="cpu")

    X, y = table()
    model = Small().fit(X, y)
    model.save(path)
    assert_array_equal(load(path, "cpu").predict(X), model.predict(X))


def test_loading_needs_no_tree_library(path):
    script = (
        "import sys; sys.modules.update(xgboost=None, lightgbm=None, catboost=None)\n"
        "import deeptlf_kernels\n"
        f"rows = list(zip(*{EXPECTED['rows']!a}.values()))\n"
        f"print(deeptlf_kernels.load({str(path)!r}, 'cpu').predict(rows).tolist())"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert_allclose(
        json.loads(output),
        EXPECTED["predictions"]["v1-DeepTLFRegressor.safetensors"],
        rtol=0,
        atol=1e-6,
    )


def test_damage_anywhere_is_refused(path):
    data = path.read_bytes()
    cut = [data[:n] for n in (0, 5, 100, len(data) // 2, len(data) - 1)]
    places = np.linspace(0, len(data) - 1, 80).astype(int)
    flipped = [data[:i] + bytes([data[i] ^ 4]) + data[i + 1 :] for i in places]
    for damaged in [*cut, *flipped, data + b"x", pickle.dumps(DeepTLFRegressor())]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model\.safetensors .*(damaged|not a)"):
            load(path)


def test_other_and_newer_files_are_refused(path):
    for metadata, message in [
        (None, "not a model saved by"),
        (
            {"format": model_file.FORMAT, "format_version": "999"},
            "version 999, which is newer.*upgrade",
        ),
    ]:
        safetensors.torch.save_file({"w": torch.zeros(1)}, path, metadata)
        with pytest.raises(ValueError, match=message):
            load(path)
    with pytest.raises(FileNotFoundError):
        load(path.with_name("absent"))


@pytest.mark.parametrize(
    "change", [{"estimator": "os.system"}, {"architectures": []}, {"columns": {}}, {"params": 3}]
)
def test_a_document_that_makes_no_sense_is_refused(path, change):
    document, tensors = model_file.read(path)
    model_file.write(path, document | change, tensors)
    with pytest.raises(ValueError, match="not a valid model"):
        load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    before, model = path.read_bytes(), quick(NeuroTreeRegressor)
    with pytest.raises(NotFittedError):
        model.save(path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        model.fit(*table(30)).save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]
