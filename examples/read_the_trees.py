"""Draws what a NeuroTree and a SoftForest have learned.

pip install . pandas matplotlib
python examples/read_the_trees.py
"""

from pathlib import Path

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from torch import Tensor, nn
from xgboost import XGBRegressor

import deeptlf_kernels as dk


def train(module: nn.Module, x: Tensor, y: Tensor, rate: float, steps: int) -> None:
    optimizer = torch.optim.Adam(module.parameters(), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), y).backward()
        optimizer.step()


def draw_rules(axes: Axes, rules: pd.DataFrame) -> None:
    """Each gate before and after training, with the width over which it opens."""
    place = range(len(rules))
    axes.plot(rules.threshold - rules["shift"], place, "kx", label="before")
    axes.errorbar(rules.threshold, place, xerr=rules.width, fmt="o", label="trained")
    axes.set_yticks(place, rules.booster + "  →  " + rules.trained)
    axes.legend()


def main(path: Path = Path("trees.png"), steps: int = 200) -> tuple[pd.Series, pd.DataFrame]:
    torch.manual_seed(0)
    X, target = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    y = torch.tensor(((target - target.mean()) / target.std()).to_numpy("float32"))[:, None]

    x = torch.tensor(((X - X.mean()) / X.std()).to_numpy("float32"))
    layer = dk.NeuroTree(x.shape[1], 1, n_trees=4, depth=2)
    train(layer, x, y, 1e-2, steps)
    weights = pd.Series(layer.feature_weights(x).numpy(), X.columns).sort_values()
    reached = layer.leaf_probabilities(x[layer(x)[:, 0].argsort()]).detach()

    booster = XGBRegressor(n_estimators=10, max_depth=2).fit(X, y.numpy())
    soft = dk.SoftForest.from_model(booster, X)
    train(soft, soft.to_tensor(X), y, 1e-3, steps)
    rules = pd.DataFrame(soft.rules())

    figure = Figure(figsize=(15, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    left.barh(weights.index, weights)
    left.set(title="NeuroTree: each feature's weight")
    figure.colorbar(middle.imshow(reached.flatten(1), aspect="auto", interpolation="nearest"))
    middle.set(title="NeuroTree: leaf probabilities", xlabel="4 trees of 4 leaves")
    middle.set(ylabel="patients, by prediction")
    draw_rules(right, rules[rules.feature == "bmi"].sort_values("threshold"))
    right.set(title="SoftForest: the tests on bmi", xlabel="body mass index")
    figure.savefig(path)
    print(f"wrote {path}")
    return weights, rules


if __name__ == "__main__":
    main()
