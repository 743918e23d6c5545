import json
import os
import pickle
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import xgboost as xgb
from catboost import CatBoostRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

from deeptlf_kernels import DeepTLFClassifier, DeepTLFRegressor, NeuroTreeRegressor, load
from deeptlf_kernels.estimators import limits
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
    assert_allclose(scores(model, X, offset=0), EXPECTED["predictions"][name], rtol=0, atol=1e-6)


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("v3-*")), ids=lambda f: f.stem)
def test_the_layout_has_not_changed_within_a_version(file, path):
    load(file, "cpu").save(path)
    (_, document, tensors), (_, before, tensors_before) = map(model_file.read, (path, file))
    assert document | {"params": None} == before | {"params": None}
    torch.testing.assert_close(tensors, tensors_before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in EXPECTED["predictions"] if name < "v3"])
def test_an_old_file_is_saved_in_todays_form(name, path):
    (old := load(FIXTURES / name, "cpu")).save(path)
    version, document, _ = model_file.read(path)
    assert version == 3 and "labels" not in document
    assert not any(f'"{key}":' in json.dumps(document) for key in ("decimal", "library", "base64"))
    X = fixture_rows(EXPECTED["rows"], old, name)
    assert_array_equal(scores(load(path, "cpu"), X, offset=0), scores(old, X, offset=0))


def test_an_old_column_keeps_its_decimal_comma(path, monkeypatch):
    version, document, tensors = model_file.read(path)
    document["columns"]["columns"][0]["decimal"] = ","
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", version)
        model_file.write(path, document, tensors)
    rows = table(2)[0].assign(size=["1,250", "-0,5"])
    assert load(path, "cpu").to_tensor(rows)[:, 0].tolist() == [1.25, -0.5]


def test_catboosts_tables_do_not_count_as_the_document(path, monkeypatch):
    rng = np.random.default_rng(0)
    X = table(6000)[0][["size"]].assign(id=rng.integers(3000, size=6000))
    options = {"model_size_reg": 0, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
    booster = CatBoostRegressor(5, depth=3, cat_features=["id"], **options).fit(X, X.id % 2)
    model = quick(DeepTLFRegressor, estimator=FrozenEstimator(booster), new_rows=True)
    model.fit(X[:100], X.id[:100] % 2)
    monkeypatch.setattr(limits, "MAX_DOCUMENT_BYTES", 20_000)
    model.save(path)
    assert model_file.read(path)[2]["derived.keys"].nbytes > 20_000
    assert_array_equal(load(path, "cpu").predict(X), model.predict(X))


def test_parameters_of_another_release_do_not_stop_a_load(path):
    load(path, "cpu").save(path)
    _, document, tensors = model_file.read(path)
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
    "change",
    [
        {"estimator": "os.system"},
        {"architectures": []},
        {"columns": {}},
        {"params": 3},
        {"row_shape": [-1, -1]},
        {"classes": {}},
        {"spread": "wide"},
    ],
)
def test_a_document_that_makes_no_sense_is_refused(path, change):
    load(path, "cpu").save(path)
    _, document, tensors = model_file.read(path)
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


def test_the_next_save_removes_what_a_killed_one_left_but_not_a_living_ones(path, monkeypatch):
    before, model, usual = path.read_bytes(), load(path, "cpu"), os.fsync
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL))
        if not (pid := os.fork()):
            try:
                model.save(path)
            finally:
                os._exit(0)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    assert path.read_bytes() == before and len(os.listdir(path.parent)) == 2

    def save_meanwhile(_):
        monkeypatch.setattr(os, "fsync", usual)
        model.save(path.with_name("second"))

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    model.save(path.with_name("first"))
    assert sorted(os.listdir(path.parent)) == ["first", path.name, "second"]
