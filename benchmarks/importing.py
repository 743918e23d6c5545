"""Time `Forest.from_model` on random forests of growing size: `python -m benchmarks.importing`."""

import argparse
import copy
import time
import timeit
from functools import partial

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from deeptlf_kernels import Forest, TreeDrivenEncoder

N_TREES = 100
TARGET_SECONDS = 2.0


def fit_forest(n_nodes: int) -> tuple[RandomForestRegressor, np.ndarray]:
    """A fully grown tree on noise has one inner node fewer than it has rows."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(-(-n_nodes // N_TREES) + 100, 20))
    model = RandomForestRegressor(N_TREES, max_features=1, bootstrap=False, random_state=0)
    return model.fit(X, rng.normal(size=len(X))), rng.normal(size=(64, 20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000_000, help="inner nodes at full size")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    full, rows = fit_forest(args.nodes)
    print(f"{'trees':>5}  {'inner nodes':>11}  {'best s':>8}  {'ns a node':>9}")
    for n_trees in (N_TREES // 4, N_TREES // 2, N_TREES):
        model = copy.copy(full)
        model.estimators_ = full.estimators_[:n_trees]
        encoder = TreeDrivenEncoder.from_model(model)
        np.testing.assert_array_equal(encoder.apply(rows), model.apply(rows))
        timer = timeit.Timer(partial(Forest.from_model, model), timer=time.process_time)
        seconds, n_nodes = min(timer.repeat(args.repeats, 1)), encoder.forest_.n_nodes
        print(f"{n_trees:>5}  {n_nodes:>11,}  {seconds:>8.3f}  {1e9 * seconds / n_nodes:>9.0f}")
    if n_nodes >= 1_000_000:
        print(
            f"Target, under {TARGET_SECONDS} s: {'met' if seconds < TARGET_SECONDS else 'missed'}"
        )


if __name__ == "__main__":
    main()
