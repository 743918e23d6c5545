"""`predict` on a frame with categories and on one record, beside the model's own library.

    python -m benchmarks.raw_rows DATA [--tables adult bank_marketing] [--only xgboost ...]

Each time is the whole call on one thread, from what the caller holds to probabilities. A library
takes no record, so it is given that row as a ready frame.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

import deeptlf_kernels as dk
from deeptlf_runtime import TreeModel

from . import measure
from .boosters import FRESH_ROWS, shown
from .datasets import load

LIBRARIES = {"xgboost": "XGBoost", "lightgbm": "LightGBM", "catboost": "CatBoost"}
Predict = Callable[[Any], Any]


def with_categories(X: pd.DataFrame) -> pd.DataFrame:
    """CatBoost takes no gap among labels, so for all three a gap is a label."""
    text = X.select_dtypes(exclude=["number", "bool"])
    return X.assign(
        **{name: X[name].astype(object).fillna("?").astype("category") for name in text}
    )


def fit(library: str, X: pd.DataFrame, y: np.ndarray, n_trees: int = 300) -> tuple[Any, Predict]:
    """A model with default settings, and its library's quickest call for probabilities."""
    if library == "xgboost":
        from xgboost import XGBClassifier

        model = XGBClassifier(n_estimators=n_trees, enable_categorical=True).fit(X, y)
        return model, model.set_params(n_jobs=1).get_booster().inplace_predict
    if library == "lightgbm":
        from lightgbm import LGBMClassifier

        model = LGBMClassifier(n_estimators=n_trees, verbose=-1).fit(X, y)
        return model, functools.partial(model.booster_.predict, num_threads=1)
    from catboost import CatBoostClassifier

    labelled = list(X.select_dtypes("category"))
    quiet = {"verbose": False, "allow_writing_files": False}
    model = CatBoostClassifier(n_trees, cat_features=labelled, **quiet).fit(X, y)
    return model, lambda rows: model.predict_proba(rows, thread_count=1)[:, 1]


def inputs(X: pd.DataFrame, rows: int) -> dict[str, tuple[list[Any], list[pd.DataFrame]]]:
    """By name, what our calls are given in turn, and what the library's are."""
    frame, few = X.iloc[np.arange(rows) % len(X)].reset_index(drop=True), X[:FRESH_ROWS]
    singles = [few.iloc[[i]] for i in range(len(few))]
    return {
        f"pandas, {rows:,} rows": ([frame], [frame]),
        "one record": (few.to_dict("records"), singles),
    }


def other_frames(frame: pd.DataFrame) -> dict[str, tuple[list[Any], list[pd.DataFrame]]]:
    import polars
    import pyarrow

    return {
        f"Polars, {len(frame):,} rows": ([polars.from_pandas(frame)], [frame]),
        f"Arrow, {len(frame):,} rows": ([pyarrow.table(frame)], [frame]),
        "pandas, one row": ([frame[:1]], [frame[:1]]),
    }


def compare(
    model: Any, own: Predict, ours: list[Any], theirs: list[Any], budget: float
) -> dict[str, float]:
    """Seconds a call for "TreeModel", "HardForest" and "library", which must agree."""
    predictors: dict[str, tuple[Any, list[Any]]] = {
        "TreeModel": (TreeModel.from_model(model).predict, ours),
        "HardForest": (dk.HardForest.from_model(model).predict, ours),
        "library": (own, theirs),
    }

    def in_turn(predict: Predict, batches: list[Any]) -> list[np.ndarray]:
        return [predict(batch) for batch in batches]

    calls = {name: functools.partial(in_turn, *pair) for name, pair in predictors.items()}
    *found, expected = (np.concatenate(call()) for call in calls.values())
    for result in found:
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-7)
    return {name: time / len(ours) for name, time in measure.seconds(calls, "cpu", budget).items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of the benchmark tables")
    parser.add_argument("--tables", nargs="+", default=["adult", "bank_marketing"])
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--budget", type=float, default=0.5, help="seconds for each figure")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    print(f"{measure.hardware('cpu')}, {dk.cpu_backend()}, one thread\n")
    print("| Model | Table | Input | Library | TreeModel | HardForest |\n|---|---|---|--:|--:|--:|")
    for library in args.only:
        for table in args.tables:
            data = load(args.data, table)
            X = with_categories(data.X)
            model, own = fit(library, X, np.unique(data.y, return_inverse=True)[1])
            cases = inputs(X, args.rows)
            cases |= other_frames(next(iter(cases.values()))[0][0])
            for name, (ours, theirs) in cases.items():
                *times, its = compare(model, own, ours, theirs, args.budget).values()
                cells = [shown(its), *(f"{shown(time)} ({its / time:.1f}x)" for time in times)]
                print(f"| {' | '.join([LIBRARIES[library], table, name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
