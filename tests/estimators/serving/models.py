"""Small fitted models that between them take every step of a program, and hard rows for them."""

import functools
from unittest import mock

import numpy as np
import torch
from lightgbm import LGBMRegressor
from sklearn.frozen import FrozenEstimator

import deeptlf_kernels as dk
from deeptlf_kernels.estimators.fitting import committee
from deeptlf_kernels.estimators.serving.builder import Builder
from deeptlf_kernels.estimators.serving.lowering import lower
from tests.estimators.common import quick, table

X, Y = table(150)
CLASSES = np.digitize(Y, [-0.5, 0.5])
NUMBERS = X[["size", "count"]].assign(town=X.town.astype("category"))
SIGNS = {"size": 1, "count": -1}


def frozen():
    booster = LGBMRegressor(n_estimators=5, min_child_samples=3, min_data_per_group=3, verbose=-1)
    return FrozenEstimator(booster.fit(NUMBERS, Y))


FITS = {
    "deeptlf": lambda: (dk.DeepTLFRegressor, X, Y, {"hidden_sizes": (70, 33), "n_networks": 2}),
    "swish": lambda: (dk.DeepTLFClassifier, X, CLASSES, {"activation": "swish", "n_trees": 0}),
    "linear": lambda: (dk.DeepTLFRegressor, X, Y, {"hidden_sizes": (), "n_networks": 2}),
    "bits alone": lambda: (dk.DeepTLFRegressor, X, Y, {"use_columns": False}),
    "float64 rows": lambda: (dk.DeepTLFRegressor, NUMBERS, Y, {"estimator": frozen()}),
    "neurotree": lambda: (dk.NeuroTreeClassifier, X, np.arange(150) % 19, {"n_trees": 21}),
    "stumps": lambda: (dk.NeuroTreeRegressor, X, Y, {"depth": 1, "loss": "gaussian"}),
    "stacked": lambda: (dk.NeuroTreeRegressor, X, Y, {"n_layers": 3, "oblivious": True}),
    "no features": lambda: (dk.NeuroTreeRegressor, np.ones((150, 2)), Y, {}),
    "hybrid": lambda: (dk.HybridClassifier, X, CLASSES, {}),
    "bare booster": lambda: (dk.HybridRegressor, np.ones((150, 1)), Y, {"members": ["booster"]}),
    "monotone": lambda: (dk.HybridRegressor, X, Y, {"monotonic_cst": SIGNS}),
    "quantiles": lambda: (dk.HybridRegressor, X, Y, {"loss": "quantile"}),
    "labels": lambda: (dk.HybridClassifier, NUMBERS[["size"]], Y[:, None] > [-1, 0, 1], {}),
}


@functools.cache
def fitted(name):
    """With every family in the blend, and no weight left at its first value."""
    kind, features, y, settings = FITS[name]()
    with mock.patch.object(committee, "blend", lambda _, o, __: np.full(o.shape[2], 0.3)):
        model = quick(kind, max_epochs=1, **settings).fit(features, y)
    generator = torch.Generator().manual_seed(0)
    for weight in model.module_.parameters():
        weight.data += 0.03 * torch.randn(weight.shape, generator=generator)
    return model.prepare(), model.to_tensor(features)


def runs_a_program(model):
    return model._fitted.program is not None


def rows(x, count):
    """Cells of x, with gaps, unknown codes, values between them and far outliers."""
    rng = np.random.default_rng(count)
    cells = x.numpy()[rng.integers(len(x), size=(count, x.shape[1])), np.arange(x.shape[1])]
    odd = rng.choice([np.nan, np.inf, -np.inf, 3e38, -1e30, -1, 0.5, 1e-42, 12, 99], cells.shape)
    return np.where(rng.random(cells.shape) < 0.1, odd, cells).astype(cells.dtype)


def lowered(name, dtype):
    """The module, its table, and a builder with its steps."""
    model, x = fitted(name)
    builder = Builder(x.shape[1], model._fitted.target.n_outputs, dtype)
    with torch.no_grad():
        lower(builder, model._fitted.committee)
    return model._fitted.committee, x, builder


def assert_matches(found, module, x, dtype):
    with torch.no_grad():
        expected = module(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(found, expected, 0, 1e-5 if dtype == torch.float32 else 1e-11)
