"""`partial_fit` beside XGBoost's continued training and fresh fits, on tables in date order.

    python -m benchmarks.updates --data DIR

A model is fitted on the first six tenths. Three times it is then given the next tenth, and scored
on the one after. `--validation` does the same within the first seven tenths, which are otherwise
never scored: choose settings with it.
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import deeptlf_kernels
from benchmarks.datasets import Dataset, Numbers, load

FAMILIES = ("DeepTLF", "NeuroTree", "Hybrid")


class XGBoost:
    """It stops on a fifth of each call's rows, and knows all the table's labels."""

    def __init__(self, data: Dataset) -> None:
        self.numbers = Numbers(data.X)
        self.booster: xgboost.Booster | None = None
        kinds = ["c" if n else "q" for n in self.numbers.n_labels] + ["q"] * len(self.numbers.dates)
        self.make = partial(
            xgboost.XGBRegressor if data.task == "regression" else xgboost.XGBClassifier,
            n_estimators=1000,
            learning_rate=0.05,
            subsample=0.8,
            colsample_bytree=0.8,
            early_stopping_rounds=30,
            feature_types=kinds,
            enable_categorical=True,
            n_jobs=1,
        )

    def partial_fit(self, X: pd.DataFrame, y: np.ndarray) -> Self:
        x, held, y, held_y = train_test_split(self.read(X), y, test_size=0.2, random_state=0)
        self.model = self.make()
        self.model.fit(x, y, eval_set=[(held, held_y)], xgb_model=self.booster, verbose=False)
        self.booster = self.model.get_booster()[: self.model.best_iteration + 1]
        return self

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        return getattr(self.model, "predict_proba", self.model.predict)(self.read(X))

    def read(self, X: pd.DataFrame) -> np.ndarray:
        days = [pd.to_datetime(X[name]).dt.day_of_year for name in self.numbers.dates]
        return np.column_stack([self.numbers.transform(X), *days])


def measure(make: Callable[[], Any], data: Dataset, share: float) -> Iterator[str]:
    """The cells of one model's row, on that first `share` of the table."""
    X, is_regression = data.X, data.task == "regression"
    y = data.y.to_numpy() if is_regression else np.unique(data.y, return_inverse=True)[1]
    ends = [int(share * len(y) * k / 10) for k in range(6, 11)]

    def timed(model: Any, rows: slice) -> tuple[Any, float]:
        start = time.process_time()
        return model.partial_fit(X[rows], y[rows]), time.process_time() - start

    def loss(model: Any, rows: slice) -> float:
        found = getattr(model, "predict_proba", model.predict)(X[rows])
        return (root_mean_squared_error if is_regression else log_loss)(y[rows], found)

    first, fit_seconds = timed(make(), slice(ends[0]))
    updated, found = copy.deepcopy(first), []
    for start, stop, end in zip(ends, ends[1:], ends[2:], strict=False):
        updated, seconds = timed(updated, slice(start, stop))
        fresh, fresh_seconds = timed(make(), slice(stop))
        losses = [loss(model, slice(stop, end)) for model in (first, updated, fresh)]
        found.append([*losses, fit_seconds, seconds, fresh_seconds])
    means = np.mean(found, axis=0)
    yield from (f"{value:.3f}" for value in means[:3])
    yield from (f"{value:.2f}" for value in means[3:])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tables", nargs="+", default=["bank_marketing", "avocado"])
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--networks", type=int, default=5)
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args(arguments)

    torch.set_num_threads(1)
    losses, seconds = "Not updated | Updated | Fresh fit", "First fit, s | Update, s | Fresh fit, s"
    print(f"| Table | Model | {losses} | {seconds} |")
    print("|---|---|" + "--:|" * 6)
    for name in args.tables:
        data = load(args.data, name)
        for date in Numbers(data.X).dates[:1]:
            data = data.take(data.X[date].argsort(kind="stable").to_numpy())
        makers: dict[str, Callable[[], Any]] = {"XGBoost": partial(XGBoost, data)}
        for family in args.models:
            task = "Regressor" if data.task == "regression" else "Classifier"
            kind = getattr(deeptlf_kernels, family + task)
            makers[family] = partial(kind, n_networks=args.networks, random_state=0, device="cpu")
        for model, make in makers.items():
            cells = measure(make, data, 0.7 if args.validation else 1)
            print(f"| {name} | {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
