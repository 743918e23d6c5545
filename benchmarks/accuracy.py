"""Accuracy and time of the estimators and their rivals, as docs/accuracy.md shows them.

    python -m benchmarks.accuracy --data DIR [--page docs/accuracy.md]

Each fit has one thread, and is saved as it ends. A second run does only what is missing.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import metrics
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold
from threadpoolctl import threadpool_limits

from benchmarks import accuracy_report
from benchmarks.accuracy_models import MODELS, VARIANTS
from benchmarks.accuracy_report import BLEND
from benchmarks.accuracy_rivals import (
    BOOSTERS,
    OPTIONAL,
    RIVALS,
    Bag,
    Predictor,
    Problem,
    blend,
    installed,
)
from benchmarks.datasets import WITH_TEXT, Dataset, catalogue, load
from benchmarks.measure import hardware, peak_bytes

FITS = RIVALS | OPTIONAL | MODELS | VARIANTS
RESULTS = Path(__file__).parent / "results" / "accuracy.json"
FOLDS = 5
# One fold of these says too little. Of the others, only the first is run unless more are asked for.
_SMALL = ("boston", "titanic", "lambdarank")


class Job(NamedTuple):
    table: str
    model: str
    fold: int

    def __str__(self) -> str:
        return f"{self.table}/{self.model}/{self.fold}"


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
    fit: Callable[[Problem], Predictor], data: Dataset, train: np.ndarray, test: np.ndarray
) -> dict[str, float]:
    """Fit to some rows and score on others, on one thread."""
    X = data.X.drop(columns=data.text)
    classify = data.task in ("binary", "multiclass")
    y = np.unique(data.y, return_inverse=True)[1] if classify else np.asarray(data.y, float)
    exposure = None if data.exposure is None else np.asarray(data.exposure)
    problem = Problem(
        X.iloc[train], y[train], classify, None if exposure is None else exposure[train]
    )
    result: dict[str, float] = {}

    def timed(step: str, call: Callable[[Any], Any], argument: Any) -> Any:
        values, start = [], time.process_time()
        result[f"{step}_gb"] = peak_bytes(lambda: values.append(call(argument)), "cpu") / 1e9
        result[f"{step}_s"] = time.process_time() - start
        return values[0]

    def scores(prediction: np.ndarray) -> dict[str, float]:
        truth = y[test]
        if classify:
            loss = {"loss": metrics.log_loss(truth, prediction, labels=np.unique(y))}
            if data.task == "binary":
                loss["auc"] = metrics.roc_auc_score(truth, prediction[:, 1])
            return loss
        if exposure is not None:
            expected = np.maximum(prediction * exposure[test], 1e-9)
            deviance = metrics.mean_poisson_deviance(truth, expected)
            return {"loss": deviance, "gini": gini(truth, prediction, exposure[test])}
        loss = {"loss": metrics.mean_squared_error(truth, prediction)}
        if data.group is None:
            return loss | {"gini": gini(truth, prediction, np.ones(len(truth)))}
        return loss | {"ndcg": ndcg(truth, prediction, np.asarray(data.group)[test])}

    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        found = scores(timed("predict", timed("fit", fit, problem), X.iloc[test]))
    return {name: round(float(value), 7) for name, value in (result | found).items()}


def workers(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _warm_up)


def _warm_up() -> None:
    """Imports are no part of a fit's time."""
    for library in filter(find_spec, ["lightgbm", "catboost", "pytabkit", "pytorch_optimizer"]):
        import_module(library)
    torch.set_num_threads(1)
    x = np.arange(40.0)
    MODELS["hybrid"](Problem(x[:, None], x, False, None), n_networks=1, max_epochs=1)


def _run(directory: Path, job: Job) -> dict[Job, dict[str, Any]]:
    data = load(directory, job.table)
    train, test = split(data, job.fold)
    score = partial(evaluate, data=data, train=train, test=test)
    results = (
        _bagged(score, job.table) if job.model == BLEND else {job.model: score(FITS[job.model])}
    )
    machine = {"machine": f"{hardware('cpu')}, {torch.backends.cpu.get_cpu_capability()}"}
    return {job._replace(model=model): result | machine for model, result in results.items()}


def _bagged(score: Callable[..., dict[str, float]], table: str) -> dict[str, dict[str, float]]:
    """Each booster's bag and their blend, from one fit of each."""
    bags: list[Bag] = []

    def fit(name: str, problem: Problem) -> Bag:
        bags.append(Bag(BOOSTERS[name], problem))
        return bags[-1]

    results = {f"{n}_bagged": score(partial(fit, n)) for n in accuracy_report.boosters_for(table)}
    blended = score(partial(blend, bags))
    blended["fit_s"] += sum(result["fit_s"] for result in results.values())
    return results | {BLEND: blended}


def jobs(tables: Sequence[str], models: Sequence[str] | None, folds: int | None) -> Iterator[Job]:
    for table in tables:
        for model in models or filter(installed, accuracy_report.models_for(table)):
            for fold in range(folds or (FOLDS if table in _SMALL else 1)):
                yield Job(table, model, fold)


def record(directory: Path, wanted: Sequence[Job], path: Path, processes: int) -> None:
    results = read(path)
    with workers(processes) as pool:
        started = {
            pool.submit(_run, directory, job): job for job in wanted if str(job) not in results
        }
        try:
            for future in as_completed(started):
                for job, result in future.result().items():
                    results[str(job)] = result
                    print(f"{job}: {result['loss']:.5g} in {result['fit_s']:.1f} s", flush=True)
                _write(path, results)
        finally:
            pool.shutdown(cancel_futures=True)


def read(path: Path) -> dict[str, dict[str, Any]]:
    return json.loads(path.read_text()) if path.exists() else {}


def _write(path: Path, results: dict[str, dict[str, Any]]) -> None:
    lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(results.items()))
    partial = path.with_suffix(".partial")
    partial.write_text("{\n" + lines + "\n}\n")
    partial.replace(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="the folder of tables; omit to only report")
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--models", nargs="+", choices=[*FITS, BLEND])
    parser.add_argument("--folds", type=int, choices=range(1, FOLDS + 1))
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--threads", type=int, choices=[1], help="of a fit; see --processes")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the plot goes beside it")
    parser.add_argument("--page", type=Path, help="a page whose marked tables are rewritten")
    args = parser.parse_args(arguments)

    if args.data:
        # The longest fits come first, so that the processes end together.
        usual = [name for name in accuracy_report.TABLES[::-1] if name in catalogue(args.data)]
        usual += [name + WITH_TEXT for name in usual if "text" in catalogue(args.data)[name]]
        wanted = list(jobs(args.tables or usual, args.models, args.folds))
        record(args.data, wanted, args.results, args.processes)
    figures = accuracy_report.Figures(read(args.results))
    sections = accuracy_report.sections(figures)
    print("\n\n".join(sections.values()))
    accuracy_report.plot(figures, args.results.with_suffix(".png"))
    if args.page:
        accuracy_report.fill(args.page, sections)


if __name__ == "__main__":
    main()
