"""What one row of a data frame costs to read, beside XGBoost: `python -m benchmarks.reading`.

XGBoost's figure is `inplace_predict` with a single split, so it is nearly all reading.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xgboost

import deeptlf_kernels as dk

from . import measure
from .kernels import arguments, start

# Columns of numbers, columns of categories, and the labels of each.
SHAPES = [(3, 0, 0), (30, 0, 0), (1000, 0, 0), (0, 3, 100), (0, 3, 30_000), (100, 100, 10)]


def generated(n_numbers: int, n_categories: int, n_labels: int) -> pd.DataFrame:
    rng, rows = np.random.default_rng(0), max(2 * n_labels, 50)
    numbers = {f"n{j}": rng.normal(size=rows) for j in range(n_numbers)}
    labels = [f"label {k % n_labels}" for k in range(rows)] if n_labels else []
    categories = {f"c{j}": pd.Categorical(rng.permutation(labels)) for j in range(n_categories)}
    return pd.DataFrame(numbers | categories)


def readers(X: pd.DataFrame, threads: int) -> dict[str, Any]:
    y = np.arange(len(X)) % 7
    matrix = xgboost.DMatrix(X, y, enable_categorical=True)
    booster = xgboost.train({"max_depth": 1, "nthread": threads}, matrix, 1)
    estimator = dk.DeepTLFRegressor(
        n_networks=1, max_epochs=1, n_trees=0, hidden_sizes=(8,), device="cpu"
    )
    return {
        "XGBoost": booster.inplace_predict,
        "An estimator's to_tensor": estimator.fit(X, y).to_tensor,
        "HardForest.predict": dk.HardForest.from_model(booster).predict,
    }


def main(argv: Sequence[str] | None = None) -> None:
    args = arguments(__doc__, seconds=0.2).parse_args(argv)
    start(args)
    for shape in SHAPES:
        X = generated(*shape)
        ways = {
            name: partial(read, X[:1].copy()) for name, read in readers(X, args.threads).items()
        }
        times = measure.seconds(ways, "cpu", args.seconds)
        if shape == SHAPES[0]:
            print("| Numbers | Categories | Labels of each |", ", µs | ".join(ways) + ", µs |")
            print("|--:" * (3 + len(ways)) + "|")
        figures = [*shape, *(1e6 * times[name] for name in ways)]
        print("|", " | ".join(f"{figure:,.0f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
