"""`make demo`: the estimators and `HardForest` beside XGBoost, and the kernels beside PyTorch."""

import time

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

import deeptlf_kernels as dk
from deeptlf_kernels.estimators import settings

from . import boosters, measure, workloads


def show(name: str, ours: float, theirs: float) -> None:
    print(f"{name:22}{1e3 * ours:9.3f} ms{1e3 * theirs:9.3f} ms{theirs / ours:9.1f}x", flush=True)


def main() -> None:
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    print(f"Handwritten digits: {len(X_train):,} rows to train on, {len(X_test)} held out\n")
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
    print(f"\nThat XGBoost model as a PyTorch module, with the same result ({where})\n")
    print(f"{'':22}{'HardForest':>12}{'XGBoost':>12}{'speed-up':>10}")
    for rows in (16_384, 1):
        batches = boosters.batchings(X.astype(np.float32), rows)[f"{rows:,}"]
        times = boosters.compare("xgboost", booster, batches, {}, 0.3)
        show(f"{rows:,} rows" if rows > 1 else "one row", *times.values())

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
