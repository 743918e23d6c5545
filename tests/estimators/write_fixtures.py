"""Adds the saved models of a new format version: python -m tests.estimators.write_fixtures"""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator

from deeptlf_kernels import DeepTLFRegressor, HybridClassifier, HybridRegressor, NeuroTreeRegressor
from deeptlf_kernels.estimators import hybrid
from deeptlf_kernels.fitting import soft_booster
from deeptlf_kernels.storage.model_file import FORMAT_VERSION

from .common import CLASSIFIERS, FIXTURES, REGRESSORS, problem, quick, scores, table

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
    small = {
        family: {name: sizes.get(name, value) for name, value in architecture.items()}
        for family, architecture in hybrid._ARCHITECTURES.items()
    }
    with (
        mock.patch.multiple(
            hybrid,
            _ARCHITECTURES=small,
            blend=lambda *_: np.array([0.4, 0.3, 0.2, 0.1]),
        ),
        mock.patch.object(hybrid.DeepTLFModel, "n_trees", 6),
        mock.patch.object(soft_booster, "_MAX_TREES", 12),
    ):
        return quick(kind).fit(X, y)


def models():
    for kind in (*CLASSIFIERS, *REGRESSORS):
        yield kind.__name__, quick(kind, n_networks=2).fit(*problem(kind))
    X, y = table()
    yield "HybridClassifier", small_hybrid(HybridClassifier, X, np.digitize(y, [-0.5, 0.5]))
    yield "HybridRegressor", small_hybrid(HybridRegressor, X, y)
    stacked = quick(NeuroTreeRegressor, n_layers=2, hidden_size=3, oblivious=True, loss="gaussian")
    yield "stacked", stacked.fit(X, pd.DataFrame({"y": y, "z": -y}))
    X = X[["size", "count", "town"]].astype({"town": "category"})
    booster = FrozenEstimator(HistGradientBoostingRegressor(max_iter=4, max_depth=3).fit(X, y))
    yield "frozen", quick(DeepTLFRegressor, estimator=booster, loss="poisson").fit(X, abs(y))


def write(folder: Path):
    file = folder / "expected.json"
    predictions = json.loads(file.read_bytes())["predictions"] if file.exists() else {}
    for name, model in models():
        if (file_name := f"v{FORMAT_VERSION}-{name}.safetensors") not in predictions:
            model.save(folder / file_name)
            rows = pd.DataFrame(ROWS)[model.feature_names_in_]
            predictions[file_name] = scores(model, rows).tolist()
    file.write_text(json.dumps({"rows": ROWS, "predictions": predictions}, indent=1) + "\n")


if __name__ == "__main__":
    write(FIXTURES)
