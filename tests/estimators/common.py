"""Small tables and quick models."""

from pathlib import Path

import numpy as np
import pandas as pd

from deeptlf_kernels import (
    DeepTLFClassifier,
    DeepTLFRegressor,
    HybridClassifier,
    HybridRegressor,
    NeuroTreeClassifier,
    NeuroTreeRegressor,
    load,
)

STREAMING_CLASSIFIERS = [DeepTLFClassifier, NeuroTreeClassifier]
STREAMING_REGRESSORS = [DeepTLFRegressor, NeuroTreeRegressor]
CLASSIFIERS = [*STREAMING_CLASSIFIERS, HybridClassifier]
REGRESSORS = [*STREAMING_REGRESSORS, HybridRegressor]
ESTIMATORS = [*CLASSIFIERS, *REGRESSORS]
# Files that earlier releases wrote, with what they predicted. Add to them; never replace one.
FIXTURES = Path(__file__).parent / "fixtures"


def quick(kind, **settings):
    small = {"n_networks": 1, "max_epochs": 3, "n_trees": 8, "depth": 3, "learning_rate": 0.02}
    if kind in (DeepTLFClassifier, DeepTLFRegressor):
        small |= {"hidden_sizes": (16,), "learning_rate": 0.01}
    if kind in (HybridClassifier, HybridRegressor):
        small = {"n_networks": 1, "max_epochs": 3}
    return kind(**{**small, "random_state": 0, "device": "cpu", **settings})


def table(n=200, seed=0):
    """A mixed table, and a signal of about unit variance that depends on most of its columns."""
    rng = np.random.default_rng(seed)
    size, count = rng.normal(size=n), rng.integers(0, 6, n)
    town, colour = rng.integers(0, 12, n), rng.choice(["red", "green", "blü"], n)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(n) < 0.05, np.nan, size),
            "count": count,
            "colour": colour,
            "town": [f"town {k}" for k in town],
            "open": rng.random(n) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 90, n), unit="D"),
        }
    )
    return X, 0.7 * size + 0.2 * (count - 2.5) + 0.8 * (colour == "red") + 0.8 * (town % 2) - 0.65


def problem(kind, n=200, seed=0):
    X, signal = table(n, seed)
    return X, np.where(signal > 0, "yes", "no") if hasattr(kind, "predict_proba") else signal


def scores(model, X, **options):
    return getattr(model, "predict_proba", model.predict)(X, **options)


def fixture_rows(rows, model, file_name):
    """The columns that a fixture reads. CatBoost, whose columns are "derived", takes no gap."""
    X = pd.DataFrame(rows)[model.feature_names_in_]
    return X.fillna({"colour": "", "town": ""}) if "derived" in file_name else X


def reloaded(model, folder):
    model.save(folder / "model.safetensors")
    return load(folder / "model.safetensors", device="cpu")
