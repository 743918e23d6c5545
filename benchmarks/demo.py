"""`make demo`: `TreeModel` and the estimators beside XGBoost, and the kernels beside PyTorch."""

import time

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

import deeptlf_kernels as dk
from deeptlf_kernels.estimators import settings

from . import explanations, measure, raw_rows, workloads


def show(name: str, ours: float, theirs: float) -> None:
    print(f"{name:22}{1e3 * ours:9.3f} ms{1e3 * theirs:9.3f} ms{theirs / ours:9.1f}x", flush=True)


def serve(X: np.ndarray, y: np.ndarray) -> None:
    frame = pd.DataFrame(X).add_prefix("pixel ")
    for name in frame.columns[3::8]:
        frame[name] = pd.cut(frame[name], 4, labels=["blank", "faint", "grey", "dark"])
    model, own = raw_rows.fit("xgboost", frame, y % 2)
    print("300 XGBoost trees tell odd digits from even, on 64 pixels of which 8 are labels.")
    print(f"From raw rows, with the same result ({dk.cpu_backend()}, one thread)\n")
    print(f"{'':22}{'TreeModel':>12}{'XGBoost':>12}{'speed-up':>10}")
    for name, (ours, theirs) in raw_rows.inputs(frame, 50_000).items():
        times = raw_rows.compare(model, own, ours, theirs, 0.3)
        show(name, times["TreeModel"], times["library"])
    race = explanations.against_xgboost(model.get_booster(), frame[:512])
    show("Shapley, 512 rows", *explanations.seconds(race, 0.5))
    print(f"\nThe rival is {race.rival}. Its Shapley values are much faster from 3.3 on.")


def main() -> None:
    X, y = load_digits(return_X_y=True)
    serve(X, y)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    print(f"\nAll ten digits: {len(X_train):,} rows to train on, {len(X_test)} held out\n")
    print(f"{'':22}{'accuracy':>9}{'log loss':>10}{'fit':>9}")
    booster = XGBClassifier(n_estimators=200, max_depth=4, learning_rate=0.1, random_state=0)
    families = (dk.DeepTLFClassifier, dk.NeuroTreeClassifier, dk.HybridClassifier)
    for model in (booster, *(family(random_state=0) for family in families)):
        start = time.perf_counter()
        model.fit(X_train, y_train)
        seconds = time.perf_counter() - start
        accuracy, loss = model.score(X_test, y_test), log_loss(y_test, model.predict_proba(X_test))
        print(f"{type(model).__name__:22}{accuracy:9.3f}{loss:10.3f}{seconds:7.1f} s", flush=True)

    where = f"{dk.cpu_backend()}, {torch.get_num_threads()} threads"
    device = settings.device("auto").type
    forest = dk.Forest.from_model(booster).to(device)
    table = workloads.Table(torch.tensor(X, dtype=torch.float32, device=device), forest)
    rows, features = X.shape
    where = where if device == "cpu" else device
    print(f"\nKernels on all {rows:,} rows and XGBoost's {forest.n_nodes:,} nodes ({where})\n")
    print(f"{'':22}{'kernel':>12}{'PyTorch':>12}{'speed-up':>10}")
    for name, workload in {
        "encode": workloads.encode(table, rows),
        "unpack": workloads.unpack(table, rows),
        "tree_linear *": workloads.tree_linear(table, rows, 128),
        "leaf_weights *": workloads.leaf_weights(rows, 64, 4, device),
        "neurotree *": workloads.neurotree(rows, features, 64, 4, 10, device),
        "soft_forest *": workloads.soft_forest(table, rows, 10),
    }.items():
        workload.calls = {form: workload.calls[form] for form in ("kernel", "eager")}
        workloads.check(workload)
        show(name, *measure.seconds(workload.calls, device, 0.3).values())
    print("\n* forward and backward")


if __name__ == "__main__":
    main()
