"""Five-fold accuracy and time of the estimators and their rivals.

    python -m benchmarks.accuracy --data DIR

Each (table, model, fold) is saved as it ends, and a second run does only what is missing.
docs/accuracy.md describes DIR.
"""

from __future__ import annotations

import argparse
import itertools
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn import metrics
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold
from threadpoolctl import threadpool_limits

from benchmarks.accuracy_models import MODELS, VARIANTS
from benchmarks.accuracy_rivals import RIVALS, Predictor, Problem
from benchmarks.datasets import Dataset, load
from deeptlf_kernels import cpu_backend

TABLES = "boston titanic california avocado credit_default cell2cell higgs mslr lambdarank"
RESULTS = Path(__file__).parent / "results" / "accuracy.json"
FOLDS = 5


def gini(y: np.ndarray, prediction: np.ndarray, exposure: np.ndarray) -> float:
    """The Gini of the rows ordered by `prediction`, over that of the true order."""

    def area(score: np.ndarray) -> float:
        # Tied scores form one step, so that the order of the rows does not matter.
        step = np.unique(score, return_inverse=True)[1]
        up, along = (np.append(0, np.bincount(step, v).cumsum() / v.sum()) for v in (y, exposure))
        return 0.5 - float(np.trapezoid(up, along))

    return area(prediction) / area(y / exposure)


def ndcg(y: np.ndarray, prediction: np.ndarray, query: np.ndarray) -> float:
    """Mean NDCG@10 with gain 2^y - 1, over the queries that have something to rank."""
    masks = [query == q for q in np.unique(query)]
    ranked = [rows for rows in masks if rows.sum() > 1 and y[rows].any()]
    scores = [metrics.ndcg_score([2.0 ** y[r] - 1], [prediction[r]], k=10) for r in ranked]
    return float(np.mean(scores))


def split(data: Dataset, fold: int) -> tuple[np.ndarray, np.ndarray]:
    kind = {"ranking": GroupKFold, "regression": KFold}.get(data.task, StratifiedKFold)
    folds = kind(FOLDS, shuffle=True, random_state=0).split(data.X, data.y, data.group)
    return list(folds)[fold]


def evaluate(
    fit: Callable[[Problem], Predictor], data: Dataset, fold: int, threads: int
) -> dict[str, float]:
    train, test = split(data, fold)
    X = data.X.drop(columns=data.text)
    classify = data.task in ("binary", "multiclass")
    y = np.unique(data.y, return_inverse=True)[1] if classify else np.asarray(data.y, float)
    exposure = None if data.exposure is None else np.asarray(data.exposure)
    problem = Problem(
        X.iloc[train],
        y[train],
        classify,
        None if exposure is None else exposure[train],
        threads,
    )
    result: dict[str, float] = {"threads": threads}

    def timed(step: str, call: Callable[[Any], Any], argument: Any) -> Any:
        wall, cpu = time.perf_counter(), time.process_time()
        value = call(argument)
        result[f"{step}_wall_s"] = round(time.perf_counter() - wall, 3)
        result[f"{step}_cpu_s"] = round(time.process_time() - cpu, 3)
        return value

    def scores(prediction: np.ndarray) -> dict[str, float]:
        truth = y[test]
        if classify:
            return {"loss": metrics.log_loss(truth, prediction)}
        if exposure is not None:
            expected = np.maximum(prediction * exposure[test], 1e-9)
            deviance = metrics.mean_poisson_deviance(truth, expected)
            return {"loss": deviance, "gini": gini(truth, prediction, exposure[test])}
        loss = {"loss": metrics.mean_squared_error(truth, prediction)}
        if data.group is None:
            return loss | {"gini": gini(truth, prediction, np.ones(len(truth)))}
        return loss | {"ndcg": ndcg(truth, prediction, np.asarray(data.group)[test])}

    predictor = timed("fit", fit, problem)
    return result | scores(timed("predict", predictor, X.iloc[test]))


def read(path: Path) -> dict[str, dict[str, Any]]:
    return json.loads(path.read_text()) if path.exists() else {}


def record(path: Path, key: str, result: dict[str, float]) -> None:
    rounded = {name: round(float(value), 7) for name, value in result.items()}
    # Read again, so that two runs on different models can share the file.
    results = sorted({**read(path), key: {"backend": cpu_backend(), **rounded}}.items())
    lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in results)
    partial = path.with_suffix(".partial")
    partial.write_text("{\n" + lines + "\n}\n")
    partial.replace(path)


def report(
    results: dict[str, dict[str, Any]], tables: list[str], models: list[str], n_folds: int
) -> None:
    """Print a Markdown table for each measure. A cell with too few folds shows their count."""
    measures = {"loss": "#.4g", "gini": ".3f", "ndcg": ".3f"}
    measures |= {"fit_cpu_s": ".1f", "predict_cpu_s": ".2f"}
    print(f"Times are those recorded with {cpu_backend()}, as on this machine.")
    for measure, style in measures.items():
        cells = {}
        for table, model in itertools.product(tables, models):
            folds = [results.get(f"{table}/{model}/{fold}", {}) for fold in range(n_folds)]
            if measure.endswith("_s"):
                folds = [fold for fold in folds if fold.get("backend") == cpu_backend()]
            if values := [fold[measure] for fold in folds if measure in fold]:
                count = f" ({len(values)})" if len(values) < n_folds else ""
                cells[table, model] = format(np.mean(values), style) + count
        shown = [table for table in tables if any(key[0] == table for key in cells)]
        if shown:
            print(f"\n| {measure} | {' | '.join(shown)} |\n|---|{'---:|' * len(shown)}")
        for model in models:
            if any(key[1] == model for key in cells):
                print(f"| {model} | {' | '.join(cells.get((t, model), '') for t in shown)} |")


def main() -> None:
    fits = RIVALS | MODELS | VARIANTS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the folder of tables; omit to only report")
    parser.add_argument("--tables", nargs="+", default=TABLES.split())
    parser.add_argument("--models", nargs="+", default=[*RIVALS, *MODELS], choices=list(fits))
    parser.add_argument("--folds", type=int, default=FOLDS, choices=range(1, FOLDS + 1))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    warnings.filterwarnings("ignore", "column .* holds numbers as text")
    for table in args.tables if args.data else []:
        data = load(args.data, table)
        for model, fold in itertools.product(args.models, range(args.folds)):
            key = f"{table}/{model}/{fold}"
            if key not in read(args.results):
                with threadpool_limits(args.threads):
                    result = evaluate(fits[model], data, fold, args.threads)
                record(args.results, key, result)
                print(f"{key}: loss {result['loss']:.5g}, {result['fit_cpu_s']} s", flush=True)
    report(read(args.results), args.tables, args.models, args.folds)


if __name__ == "__main__":
    main()
