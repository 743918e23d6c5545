"""Adds the saved models of a new format version: python -m tests.estimators.write_fixtures"""

import json
from pathlib import Path

import pandas as pd
import xgboost as xgb
from sklearn.frozen import FrozenEstimator

from deeptlf_kernels import DeepTLFRegressor, NeuroTreeRegressor
from deeptlf_kernels.estimators.model_file import FORMAT_VERSION

from .common import ESTIMATORS, FIXTURES, problem, quick, scores, table

ROWS = {
    "size": [-1.25, 0.5, None, 40.0],
    "count": [0, 5, 2, None],
    "colour": ["red", "blü", None, "mauve"],
    "town": ["town 3", "town 10", "Atlantis", None],
    "open": [True, False, None, True],
    "day": ["2024-01-05", "2024-03-01", None, "2031-01-01"],
}


def models():
    for kind in ESTIMATORS:
        yield (
            kind.__name__,
            quick(kind, n_networks=2 - ("Hybrid" in kind.__name__)).fit(*problem(kind)),
        )
    X, y = table()
    stacked = quick(NeuroTreeRegressor, n_layers=2, hidden_size=3, oblivious=True, loss="gaussian")
    yield "stacked", stacked.fit(X, pd.DataFrame({"y": y, "z": -y}))
    X = X[["size", "count"]]
    booster = FrozenEstimator(xgb.XGBRegressor(n_estimators=4, max_depth=3).fit(X, y))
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
