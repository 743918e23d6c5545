"""`HardForest` has `TreeModel`'s methods, on the weights that the module holds now."""

import pickle

import numpy as np
import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_runtime import TreeModel
from tests.runtime.shops import LIBRARIES, TOWNS, assert_close, fitted, table, unfitted

X, y = table()


@pytest.mark.parametrize("library", LIBRARIES)
def test_it_gives_what_tree_model_gives(library, device):
    model, module = TreeModel.from_model(fitted(library)), dk.HardForest.from_model(fitted(library))
    module.predict(X)
    module = pickle.loads(pickle.dumps(module)).to(device)
    for rows in (X, X.iloc[3].to_dict()):
        for method in ("predict", "predict_margin", "predict_leaves"):
            np.testing.assert_array_equal(*(getattr(m, method)(rows) for m in (module, model)))
        np.testing.assert_array_equal(module.predict(rows, 1.5), model.predict(rows, 1.5))
    assert (module.categories_, module.objective_) == (model.categories_, model.objective_)
    assert_close(module(module.to_tensor(X)).cpu().numpy(), model.predict_margin(X))


def test_predict_follows_the_modules_weights_and_forest():
    module = dk.HardForest.from_model(fitted("lightgbm"))
    before = module.predict(X)
    module.share_memory().leaves.mul_(2)
    assert_close(module.predict(X), 2 * before)
    state = module.state_dict()
    state["trees.default_left"] = ~state["trees.default_left"]
    module.load_state_dict(state)
    with pytest.raises(ValueError, match="another model's state_dict"):
        module.predict(X)


def test_predict_refuses_the_buffers_of_another_forest():
    module = dk.HardForest.from_model(fitted("lightgbm"))
    module.predict(X)
    module.trees.mark.neg_()
    with pytest.raises(RuntimeError, match="rank 0"):
        module.predict(X)


def test_every_class_takes_categories():
    codes, labels = X[["staff"]].assign(town=X.town.cat.codes), X[["staff", "town"]]
    booster, given = unfitted("xgboost").fit(codes, y), {"categories": {"town": TOWNS}}
    expected = torch.tensor(codes.to_numpy(np.float32))
    soft = dk.SoftForest.from_model(booster, labels, **given)
    for reader in (
        dk.HardForest.from_model(booster, **given),
        dk.HardForest.from_model(booster).set_categories(**given),
        soft,
        soft.harden(),
        dk.TreeDrivenEncoder.from_model(booster, **given),
    ):
        assert reader.to_tensor(labels).equal(expected)
        with pytest.raises(ValueError, match="Nice"):
            reader.to_tensor({"staff": 1, "town": "Nice"})
    lenient = dk.TreeDrivenEncoder.from_model(booster, unseen="missing", **given)
    assert lenient.to_tensor({"staff": 1, "town": "Nice"})[0, 1].isnan()
