"""`HardForest` explains as `TreeModel` does, and follows its own leaves."""

import pickle

import numpy as np
import pytest
import torch

import deeptlf_kernels as dk
from deeptlf_kernels.nn import hard_forest
from deeptlf_runtime import TreeModel
from tests.runtime.test_explanations import (
    CATBOOST,
    FRAME,
    GAPS,
    WITH_CATEGORIES,
    assert_adds_up,
    close,
    train_catboost,
    train_xgboost,
)


@pytest.mark.parametrize("case", WITH_CATEGORIES)
def test_the_values_are_the_runtimes(device, case):
    booster = WITH_CATEGORIES[case]()
    module = pickle.loads(pickle.dumps(dk.HardForest.from_model(booster))).to(device)
    model = TreeModel.from_model(booster)
    close(module.contributions(FRAME), model.contributions(FRAME))
    close(module.interactions(FRAME), model.interactions(FRAME))
    close(module.explain(FRAME, FRAME).values, model.explain(FRAME, FRAME).values)


@pytest.mark.parametrize("case", ["combinations", "statistics", "classes"])
def test_the_operator_serves_a_module_on_a_gpu(device, case, monkeypatch):
    """Without one, the same steps run on the CPU."""
    module = dk.HardForest.from_model(train_catboost(**CATBOOST[case])[0])
    X = CATBOOST[case].get("X", GAPS)
    expected = module.contributions(X)
    monkeypatch.setattr(hard_forest, "_VISITS_AT_ONCE", 70 * module.leaves.numel())
    monkeypatch.setattr(module, "_by_cover", lambda *args: module._on_device(*args[:2]))
    close(module.to(device).contributions(X), expected)


def test_leaves_that_change_are_explained_as_they_are_now():
    module = dk.HardForest.from_model(train_xgboost(FRAME))
    before = module.contributions(FRAME)
    with torch.no_grad():
        module.leaves.data.mul_(2)
        module.base.add_(1)
    after = module.contributions(FRAME)
    np.testing.assert_array_equal(after[:, :-1], 2 * before[:, :-1])
    assert_adds_up(module, FRAME, after)
