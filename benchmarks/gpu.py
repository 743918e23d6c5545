"""What is timed on a GPU, by `tools.gpu_check` and by `benchmarks.kernels --device cuda`.

After the two largest come the shapes of the default estimators on a table of 28 numbers: batches of
512 rows on 20,000, and of 4,096 on a million; and 76 features, once 12 columns have their curves.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator

import deeptlf_kernels as dk

from . import workloads
from .workloads import Case, Table, Workload

FIT_ROWS, FIT_EPOCHS = 20_000, 10


def cases(device: str, data: str | None = None, tiny: bool = False) -> list[Case]:
    """`tiny` keeps the names, and cuts the rows and trees to what an interpreter can run."""

    def on_forest(
        make: Callable[..., Workload], trees: int, depth: int, rows: int, *outputs: int
    ) -> Callable[[], Workload]:
        def table() -> Table:
            if data:
                return workloads.fitted(data, "higgs", trees, depth, device)
            return workloads.generated(28, 3 if tiny else trees, depth, device)

        return lambda: make(table(), 20 if tiny else rows, *outputs)

    def neurotree(
        rows: int, features: int, trees: int, depth: int = 4, outputs: int = 1
    ) -> Callable[[], Workload]:
        rows, trees = (20, 1) if tiny else (rows, trees)
        return lambda: workloads.neurotree(rows, features, trees, depth, outputs, device)

    def leaf_weights() -> Workload:
        return workloads.leaf_weights(2 if tiny else 65_536, 64, 4, device)

    linear, soft, hard = workloads.tree_linear, workloads.soft_forest, workloads.hard_forest
    both, dense = ["eager", "compiled"], ["unpack, dense"]
    encode = on_forest(workloads.encode, 200, 4, 2**20)
    # The targets are for an H100.
    listed = [
        Case("encode 2^20 x 28, 3,000 nodes", encode, {"eager": 20}, both, most_seconds=0.6e-3),
        Case("neurotree 65,536 x 28", neurotree(65_536, 28, 64), {"eager": 8, "compiled": 3}, both),
        Case("neurotree 512 x 76, 128 trees", neurotree(512, 76, 128)),
        Case("neurotree 4,096 x 76, 128 trees", neurotree(4096, 76, 128)),
        Case("neurotree 4,096 x 76, 128 trees to 10", neurotree(4096, 76, 128, outputs=10)),
        Case("tree_linear 512 x 28 to 128", on_forest(linear, 200, 5, 512, 128), {}, dense),
        Case("tree_linear 4,096 x 28 to 128", on_forest(linear, 200, 5, 4096, 128), {}, dense),
        Case(
            "tree_linear 8,192 x 28 to 256",
            on_forest(linear, 200, 4, 8192, 256),
            {"unpack, dense": 1},
            dense,
        ),
        Case(
            "soft_forest forward 4,096, 1,000 trees",
            on_forest(workloads.soft_prediction, 1000, 6, 4096),
        ),
        Case("soft_forest 2,048 x 28", on_forest(soft, 200, 6, 2048, 1)),
        *(
            Case(
                f"hard_forest forward {rows:,}, 500 trees",
                on_forest(hard, 500, 6, rows),
                libraries=["FIL", "XGBoost"],
            )
            for rows in (2**16, 2**10)
        ),
        Case("hard_forest 4,096 x 28 to 64", on_forest(workloads.leaf_embedding, 200, 5, 4096, 64)),
        Case("leaf_index 65,536 x 28, 500 trees", on_forest(workloads.leaf_index, 500, 6, 2**16)),
        Case(
            "tree_shap 16,384 x 28, 500 trees",
            on_forest(workloads.tree_shap, 500, 6, 2**14),
            libraries=["XGBoost"],
        ),
        Case("neurotree 16,384 x 28, depth 6", neurotree(16_384, 28, 64, depth=6)),
        Case("unpack 65,536 rows", on_forest(workloads.unpack, 200, 4, 65_536)),
        Case("leaf_weights 65,536 rows", leaf_weights),
    ]
    return [replace(case, rivals=case.rivals or ["eager"]) for case in listed]


def fit(family: str, device: str, rows: int) -> dict[str, Any]:
    """The seconds for one network's epochs and for a prediction, and R2 on new rows.

    DeepTLF is given a forest of its default size from scikit-learn, and so needs no XGBoost.
    """
    rng = np.random.default_rng(0)
    X, new = rng.standard_normal((2, rows, 28), np.float32)
    y, truth = (x[:, 0] + np.sin(2 * x[:, 1]) + np.abs(x[:, 2]) for x in (X, new))
    options: dict[str, Any] = {"n_networks": 1, "patience": FIT_EPOCHS, "random_state": 0}
    if family == "DeepTLF":
        booster = HistGradientBoostingRegressor(
            max_iter=200, max_depth=5, early_stopping=False, random_state=0
        )
        options["estimator"] = FrozenEstimator(booster.fit(X, y))
    model = getattr(dk, f"{family}Regressor")(device=device, **options)
    # A first fit compiles the kernels and imports the optimizer.
    model.set_params(max_epochs=1).fit(X, y).predict(new)
    start = time.perf_counter()
    model.set_params(max_epochs=FIT_EPOCHS).fit(X, y)
    fitted = time.perf_counter()
    score = model.score(new, truth)
    seconds = {"fit": fitted - start, "predict": time.perf_counter() - fitted}
    if not score > 0.5:
        raise AssertionError(f"the model has not learnt: R2 is {score:.3f}")
    return {"rows": rows, "epochs": FIT_EPOCHS, "r2": score} | seconds
