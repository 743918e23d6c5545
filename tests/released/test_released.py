"""What users stored with a release still opens, and answers as it did."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone

import deeptlf_kernels as dk
from tests.estimators.common import problem

from .answers import ROWS, X, answers, modules, rows_for

HERE = Path(__file__).parent
MODULES = ["TreeLinear", "FrozenTreeLinear", "NeuroTree", "SoftForest"]


def stored(*patterns):
    files = sorted(file for pattern in patterns for file in HERE.glob(f"???????/{pattern}"))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda f: f"{f.parent.name}/{f.stem}")


def unpickle(file):
    return pickle.loads(file.read_bytes())


def expected_of(file):
    return json.loads(file.with_name("expected.json").read_bytes())[file.stem]


def check(file, found):
    """`found` is what was stored, or else its answers by method."""
    found = found if isinstance(found, dict) else answers(found, file.stem)
    expected = expected_of(file)
    for method, values in found.items():
        np.testing.assert_allclose(values, expected[method], rtol=1e-5, atol=1e-6, err_msg=method)


@stored("*.pickle")
def test_a_pickle_answers_the_same_and_pickles_again(file):
    thing = unpickle(file)
    check(file, thing)
    check(file, pickle.loads(again := pickle.dumps(thing)))
    assert b"released" not in again


@stored("*.safetensors")
def test_a_model_file_answers_the_same_and_saves_again(file, tmp_path):
    check(file, model := dk.load(file, "cpu"))
    model.save(tmp_path / "model")
    check(file, dk.load(tmp_path / "model", "cpu"))


@stored("*Classifier.pickle", "*Regressor.pickle")
def test_a_pickled_estimator_saves_and_fits_again(file, tmp_path):
    model = unpickle(file)
    assert type(model) is getattr(dk, file.stem)
    soft_booster = file.parent.name == "8702b4f" and "Hybrid" in file.stem
    assert model._fitted.committee and (model._fitted.program or soft_booster)
    model.save(tmp_path / "model")
    check(file, dk.load(tmp_path / "model", "cpu"))
    table, y = problem(type(model), 60)
    assert clone(model).get_params() == model.get_params()
    assert len(model.fit(table, y).predict(table)) == 60


@stored("encoder*.pickle")
def test_a_pickled_encoder_names_its_bits(file):
    encoder = unpickle(file)
    assert len(encoder.get_feature_names_out()) == encoder.forest_.n_nodes > 0


@stored("HardForest-xgboost.pickle", "HardForest-lightgbm.pickle", "HardForest-forest.pickle")
def test_a_pickled_booster_has_no_cover_and_explains_against_a_background(file):
    module = unpickle(file)
    rows = rows_for(module, file.stem)
    with pytest.raises(ValueError, match="pass background="):
        module.contributions(rows)
    total = module.contributions(rows, background=rows).sum(-1).reshape(len(rows), -1)
    np.testing.assert_allclose(total, module.predict_margin(rows), atol=1e-5)


@stored("Forest.pt")
def test_a_forest_loads_with_weights_only(file):
    check(file, torch.load(file, weights_only=True))


@stored(*(f"{name}.pt" for name in MODULES))
def test_a_state_dict_fills_a_new_module(file):
    module = modules(unpickle(file.with_name("Forest.pickle")))[file.stem]
    module.load_state_dict(torch.load(file, weights_only=True))
    check(file, module)


@stored("HardForest*.pt", "SoftForest-*.pt")
def test_a_state_dict_alone_gives_a_boosters_module(file):
    module = getattr(dk, file.stem.split("-")[0]).from_state_dict(torch.load(file))
    x = torch.tensor(expected_of(file).get("to_tensor", X.tolist()), dtype=torch.float64)
    check(file, {"forward": module(x).tolist()})


@stored("HybridRegressor.pt", "monotonic.pt")
def test_a_state_dict_fills_an_estimators_module(file):
    model = unpickle(file.with_suffix(".pickle"))
    for parameter in model.module_.parameters():
        torch.nn.init.zeros_(parameter)
    model.module_.load_state_dict(torch.load(file, weights_only=True))
    check(file, model)


@stored("*.module")
def test_an_estimators_module_that_was_saved_whole_runs(file):
    x = unpickle(file.with_suffix(".pickle")).to_tensor(ROWS)
    check(file, {"module_": torch.load(file, weights_only=False)(x).tolist()})


@stored(*(f"{name}.pt2" for name in (*MODULES, "HardForest")))
def test_an_exported_module_runs(file):
    check(file, torch.export.load(file).module())


@stored("HybridRegressor.pt2")
def test_an_exported_estimator_runs(file):
    x = unpickle(file.with_suffix(".pickle")).to_tensor(ROWS)
    check(file, {"module_": torch.export.load(file).module()(x).tolist()})


@stored("operators.pt2")
def test_an_exported_program_takes_a_forest(file):
    forest = unpickle(file.with_name("Forest.pickle"))
    check(file, {"forward": torch.export.load(file).module()(X, forest).tolist()})
