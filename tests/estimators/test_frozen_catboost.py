"""CatBoost's statistics of a label hold the targets of the rows that it was fitted on."""

import numpy as np
import pandas as pd
import pytest
import torch
from catboost import CatBoostClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

import deeptlf_kernels as dk

from .common import quick, reloaded

RNG = np.random.default_rng(0)
SHOP, A = RNG.integers(0, 500, 3000), RNG.normal(size=3000)
X = pd.DataFrame({"shop": SHOP.astype(str), "a": A, "kind": RNG.choice(["p", "q"], 3000)})
Y = RNG.logistic(size=3000) < A + 2 * RNG.normal(size=500)[SHOP] + 2 * (X.kind == "p") - 1
OWN, NEW, TEST = slice(1000), slice(1000, 2000), slice(2000, None)


@pytest.fixture(scope="module")
def frozen():
    options = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    model = CatBoostClassifier(40, cat_features=["shop", "kind"], depth=4, **options)
    return FrozenEstimator(model.fit(X[OWN], Y[OWN]))


def loss_on_test(model):
    return log_loss(Y[TEST], model.predict_proba(X[TEST]))


@pytest.mark.parametrize("unique", [True, False])
def test_neither_a_bit_nor_a_column_reads_a_statistic_of_the_target(frozen, unique, tmp_path):
    model = quick(dk.DeepTLFClassifier, estimator=frozen, unique=unique, max_epochs=10)
    model = reloaded(model.fit(X[OWN], Y[OWN]), tmp_path)
    assert min(entry["valid_loss"] for entry in model.history_) > 0.5
    assert loss_on_test(model) < 0.65  # a constant has 0.69

    names = model._fitted.reader.rules.tensor_names(list(X))
    statistics = [j for j, name in enumerate(names) if name.startswith("Borders")]
    x = model.to_tensor(X[TEST])
    other = x.index_fill(1, torch.tensor(statistics), 7)
    assert torch.equal(model.module_(x), model.module_(other))


def test_rows_that_are_new_to_catboost_gain_from_its_statistics(frozen):
    without, with_them = (
        quick(dk.DeepTLFClassifier, estimator=frozen, new_rows=new, max_epochs=10).fit(
            X[NEW], Y[NEW]
        )
        for new in (False, True)
    )
    assert loss_on_test(with_them) < loss_on_test(without) - 0.02


def test_a_model_whose_every_split_tests_a_statistic_leaves_no_bit():
    options = {"simple_ctr": ["Borders"], "verbose": 0, "allow_writing_files": False}
    booster = CatBoostClassifier(3, cat_features=["shop"], **options).fit(X[["shop"]], Y)
    model = quick(dk.DeepTLFClassifier, estimator=FrozenEstimator(booster)).fit(X[["shop"]], Y)
    assert model.forest_.n_nodes == 0
    np.testing.assert_allclose(model.predict_proba(X[:5])[:, 1], Y.mean(), atol=1e-3)
