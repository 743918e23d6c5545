"""What a pricing or credit team checks: the figures of docs/pricing.md.

    python -m benchmarks.sign_off --data DIR [CHECK ...] [--models NAME ...]

Each check trains on three quarters of a table, with default settings unless it is their subject.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier, XGBRegressor

import deeptlf_kernels as dk

from .datasets import load
from .kernels import write

FAMILIES = ("DeepTLF", "NeuroTree", "Hybrid")
CONSTRAINTS = {
    "california": {"MedInc": 1},
    "credit_default": {"LIMIT_BAL": -1, "PAY_0": 1, "PAY_AMT1": -1},
}
Figures = Iterator[tuple[str, Any]]


def parts(data: Path, name: str) -> list[Any]:
    table = load(data, name)
    return train_test_split(table.X, table.y, random_state=0)


def fit(family: str, X: Any, y: Any, **settings: Any) -> Any:
    classifies = y.nunique() == 2
    if family != "XGBoost":
        kind = getattr(dk, family + ("Classifier" if classifies else "Regressor"))
        return kind(random_state=0, **settings).fit(X, y)
    X, X_valid, y, y_valid = train_test_split(X, y, test_size=0.2, random_state=0)
    return (XGBClassifier if classifies else XGBRegressor)(
        n_estimators=3000,
        learning_rate=0.03,
        subsample=0.8,
        colsample_bytree=0.8,
        early_stopping_rounds=50,
        monotone_constraints=settings["monotonic_cst"],
    ).fit(X, y, eval_set=[(X_valid, y_valid)], verbose=False)


def loss(model: Any, X: Any, y: Any) -> float:
    if hasattr(model, "predict_proba"):
        return float(log_loss(y, model.predict_proba(X)))
    return float(mean_squared_error(y, model.predict(X)))


def balance(data: Path, family: str) -> Figures:
    """Predicted over observed defaults on the training rows, thinned to 5% of them."""
    X, _, y, _ = parts(data, "credit_default")
    kept = (y == 0) | ((y == 1).cumsum() <= (y == 0).sum() / 19)
    X, y = X[kept], y[kept]
    yield "credit_default", float(fit(family, X, y).predict_proba(X)[:, 1].sum() / y.sum())


def constraint(data: Path, family: str) -> Figures:
    """The test loss without the constraints, and with them."""
    for name, signs in CONSTRAINTS.items():
        X, X_test, y, y_test = parts(data, name)
        models = (fit(family, X, y, monotonic_cst=each) for each in (None, signs))
        yield name, [loss(model, X_test, y_test) for model in models]


def quantiles(data: Path, family: str) -> Figures:
    """The share of test rows at or below the 10%, 50% and 90% quantiles."""
    X, X_test, y, y_test = parts(data, "california")
    predicted = fit(family, X, y, loss="quantile").predict(X_test)
    yield "california", (y_test.to_numpy()[:, None] <= predicted).mean(0).tolist()


def time_limit(data: Path, family: str) -> Figures:
    """The seconds that a fit took, and its test loss."""
    X, X_test, y, y_test = parts(data, "adult")
    for limit in (3, 10):
        start = time.perf_counter()
        model = fit(family, X, y, time_limit=limit)
        yield f"adult, {limit} s", [time.perf_counter() - start, loss(model, X_test, y_test)]


def explain(data: Path, family: str) -> Figures:
    """The seconds for 100 rows of 25 columns, with the import of shap if it is the first."""
    X, X_test, y, _ = parts(data, "higgs")
    model = fit(family, X.iloc[:, :25], y)
    start = time.perf_counter()
    model.explain(X_test.iloc[:100, :25], X.iloc[:, :25])
    yield "higgs", time.perf_counter() - start


CHECKS: dict[str, Callable[[Path, str], Figures]] = {
    check.__name__: check for check in (balance, constraint, quantiles, time_limit, explain)
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", help=f"by default all of {', '.join(CHECKS)}")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--out", type=Path, default=Path("build"))
    args = parser.parse_args(argv)
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")
    report = {}
    for check in args.checks or CHECKS:
        for family in ["XGBoost"] * (check == "constraint") + list(args.models):
            for case, figures in CHECKS[check](args.data, family):
                report[name := f"{check}, {family}, {case}"] = figures
                print(name, np.round(figures, 4), flush=True)
    write(args.out / "sign_off.json", report)


if __name__ == "__main__":
    main()
