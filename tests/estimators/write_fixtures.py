"""Adds the models that a new format changes: python -m tests.estimators.write_fixtures NAME..."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator

from deeptlf_kernels import (
    DeepTLFRegressor,
    HybridClassifier,
    HybridRegressor,
    NeuroTreeClassifier,
    NeuroTreeRegressor,
)
from deeptlf_kernels.estimators import hybrid
from deeptlf_kernels.estimators.fitting import committee, hybrid_booster
from deeptlf_kernels.estimators.fitting.families import hybrid_families
from deeptlf_kernels.estimators.fitting.folds import Growth
from deeptlf_kernels.estimators.fitting.search import Search
from deeptlf_kernels.estimators.storage.model_file import FORMAT_VERSION

from .common import (
    FIXTURES,
    STREAMING_CLASSIFIERS,
    STREAMING_REGRESSORS,
    fixture_rows,
    problem,
    quick,
    scores,
    table,
)

ROWS = {
    "size": [-1.25, 0.5, None, 40.0],
    "count": [0, 5, 2, None],
    "colour": ["red", "blü", None, "mauve"],
    "town": ["town 3", "town 10", "Atlantis", None],
    "open": [True, False, None, True],
    "day": ["2024-01-05", "2024-03-01", None, "2031-01-01"],
}


def small_hybrid(kind, X, y):
    """One with a member of every family, at sizes that no parameter offers."""
    sizes = {"hidden_sizes": [8, 8], "n_trees": 4}

    def small(family):
        if not family.recipe:
            return family
        own = {name: size for name, size in sizes.items() if hasattr(family.architecture, name)}
        return replace(family, architecture=replace(family.architecture, **own), growth=Growth(6))

    with (
        mock.patch.object(hybrid, "hybrid_families", lambda *a: map(small, hybrid_families(*a))),
        mock.patch.object(
            committee, "blend", lambda _, out, __: np.linspace(0.3, 0.1, out.shape[2])
        ),
        mock.patch.object(hybrid_booster, "_MAX_TREES", 12),
    ):
        return quick(kind).fit(X, y)


def models():
    for kind in (*STREAMING_CLASSIFIERS, *STREAMING_REGRESSORS):
        yield kind.__name__, quick(kind, n_networks=2).fit(*problem(kind))
    X, y = table()
    yield "HybridClassifier", small_hybrid(HybridClassifier, X, np.digitize(y, [-0.5, 0.5]))
    yield "HybridRegressor", small_hybrid(HybridRegressor, X, y)
    labels = np.c_[y > 0, X.day.dt.day_of_week > 4]
    yield "multilabel-calendar", quick(NeuroTreeClassifier).fit(X, labels)
    own = quick(NeuroTreeRegressor, loss=lambda prediction, y: (prediction - y).abs() ** 1.5)
    yield "own-offset", own.fit(X, y, offset=X["count"] / 10)
    exposed = quick(NeuroTreeRegressor, loss="poisson", offset_column="count", n_trees=2)
    yield "offset-column", exposed.fit(X, abs(y))
    stacked = quick(NeuroTreeRegressor, n_layers=2, hidden_size=3, oblivious=True, loss="gaussian")
    yield "stacked", stacked.fit(X, pd.DataFrame({"y": y, "z": -y}))
    signs = {"size": 1, "count": -1}
    constrained = quick(NeuroTreeRegressor, loss="quantile", monotonic_cst=signs, n_trees=2)
    yield "constrained", constrained.fit(X, y, offset=y / 4)
    yield "multilabel", quick(NeuroTreeClassifier, n_trees=2).fit(X, y[:, None] > [0, 1])
    found = [(0, "/", 1), (0, "-", 1)], [(2, 3), (2, 3, 4)]
    with mock.patch.object(Search, "run", lambda *_: found):
        yield "combined", small_hybrid(HybridRegressor, X.astype({"open": "category"}), y)
    words = quick(NeuroTreeRegressor, n_trees=2, text_features=["colour", "town"])
    yield "words", words.fit(X, y)
    X = X[["size", "count", "town"]].astype({"town": "category"})
    booster = FrozenEstimator(HistGradientBoostingRegressor(max_iter=4, max_depth=3).fit(X, y))
    yield "frozen", quick(DeepTLFRegressor, estimator=booster, loss="poisson").fit(X, abs(y))
    X = table()[0][["size", "colour", "town"]]
    options = {"one_hot_max_size": 4, "verbose": 0, "allow_writing_files": False}
    booster = CatBoostRegressor(6, depth=3, cat_features=["colour", "town"], **options).fit(X, y)
    derived = quick(DeepTLFRegressor, estimator=FrozenEstimator(booster), new_rows=True)
    yield "derived", derived.fit(X, y)


def write(folder: Path, names):
    file = folder / "expected.json"
    predictions = json.loads(file.read_bytes())["predictions"] if file.exists() else {}
    for name, model in models():
        file_name = f"v{FORMAT_VERSION}-{name}.safetensors"
        if name in names and file_name not in predictions:
            model.save(folder / file_name)
            rows = fixture_rows(ROWS, model, name)
            predictions[file_name] = scores(model, rows, offset=0).tolist()
    file.write_text(json.dumps({"rows": ROWS, "predictions": predictions}, indent=1) + "\n")


if __name__ == "__main__":
    write(FIXTURES, sys.argv[1:])
