"""The experiments of both publications, drawn on one figure.

    python -m benchmarks.experiments --data DIR [--out DIR]

docs/experiments.md describes them, and docs/accuracy.md describes DIR.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from sklearn.frozen import FrozenEstimator
from sklearn.manifold import TSNE
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale
from xgboost import XGBClassifier

import deeptlf_kernels as dk

from .datasets import Numbers, load
from .kernels import write

# For each model, its test ROC AUC.
Scores = dict[str, float]


class Trial(NamedTuple):
    """One random split of a table, with categories as codes. Only `x` and `y` are corrupted."""

    x: np.ndarray
    y: np.ndarray
    valid: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    seed: int

    def booster(self, trees: int = 100, rate: float = 0.1) -> XGBClassifier:
        model = XGBClassifier(n_estimators=trees, max_depth=4, learning_rate=rate)
        return model.fit(self.x, self.y)

    def fit(self, family: Any, *args: Any, **settings: Any) -> Any:
        model = family(*args, n_networks=1, random_state=self.seed, **settings)
        return model.fit(self.x, self.y, eval_set=self.valid)

    def deeptlf(self, forest: Any, **settings: Any) -> Any:
        return self.fit(dk.DeepTLFClassifier, forest, use_columns=False, **settings)

    def mlp(self, **settings: Any) -> Any:
        return self.fit(dk.DeepTLFClassifier, n_trees=0, **settings)

    def auc(self, model: Any) -> float:
        return float(roc_auc_score(self.test[1], model.predict_proba(self.test[0])[:, 1]))

    def pair(self, **settings: Any) -> Scores:
        """A booster, and a network on that booster's bits."""
        booster = self.booster(**settings)
        network = self.deeptlf(FrozenEstimator(booster))
        return {"XGBoost": self.auc(booster), "DeepTLF": self.auc(network)}

    def trio(self) -> Scores:
        return self.pair() | {"MLP": self.auc(self.mlp())}

    def chosen(self, shape: tuple[int, ...], share: float) -> np.ndarray:
        return np.random.default_rng(self.seed).random(shape) < share


def trials(directory: Path, name: str, rows: int, count: int) -> list[Trial]:
    data = load(directory, name)
    x, y = Numbers(data.X).transform(data.X), np.unique(data.y, return_inverse=True)[1]
    rows = min(rows, len(x) // 2)

    def trial(seed: int) -> Trial:
        order = np.random.default_rng(seed).permutation(len(x))
        train, valid, test, _ = np.split(order, [rows, rows + rows // 4, rows + rows // 4 + 20_000])
        return Trial(x[train], y[train], (x[valid], y[valid]), (x[test], y[test]), seed)

    return [trial(seed) for seed in range(count)]


def noisy_labels(trial: Trial, share: float) -> Scores:
    shuffled = np.random.default_rng(trial.seed + 1).permutation(trial.y)
    return trial._replace(y=np.where(trial.chosen(trial.y.shape, share), shuffled, trial.y)).trio()


def noisy_data(trial: Trial, share: float) -> Scores:
    shuffled = np.random.default_rng(trial.seed + 1).permuted(trial.x, axis=0)
    return trial._replace(x=np.where(trial.chosen(trial.x.shape, share), shuffled, trial.x)).trio()


def missing_values(trial: Trial, share: float) -> Scores:
    return trial._replace(x=np.where(trial.chosen(trial.x.shape, share), np.nan, trial.x)).trio()


def random_splits(trial: Trial, trees: int) -> Scores:
    """As many tests as the booster has, each on a random column at one of its own values."""
    learned, rng = dk.Forest.from_model(trial.booster(trees)), np.random.default_rng(trial.seed)
    cells = np.argwhere(~np.isnan(trial.x))
    row, column = rng.choice(cells, learned.unique().n_nodes).T
    random = dk.Forest.from_arrays(
        column, trial.x[row, column], np.ones(len(row), bool), n_features=trial.x.shape[1]
    )
    forests = {"learned splits": learned, "random splits": random}
    return {name: trial.auc(trial.deeptlf(forest)) for name, forest in forests.items()}


SERIES: dict[str, tuple[Callable[[Trial, Any], Scores], list[float]]] = {
    "share of labels shuffled": (noisy_labels, [0, 0.25, 0.5, 0.75]),
    "share of cells shuffled": (noisy_data, [0, 0.25, 0.5, 0.75]),
    "share of cells missing": (missing_values, [0, 0.25, 0.5, 0.75]),
    "number of trees": (lambda trial, trees: trial.pair(trees=trees), [1, 5, 25, 100, 400]),
    "booster's learning rate": (lambda trial, rate: trial.pair(rate=rate), [0.003, 0.03, 0.3, 1]),
    "trees' worth of splits": (random_splits, [1, 5, 25, 100]),
}


def draw_series(axes: Axes, name: str, runs: list[Trial]) -> dict[str, list[list[float]]]:
    """The scores are [level][trial]. The band runs from the worst trial to the best."""
    experiment, levels = SERIES[name]
    scores = [[experiment(trial, level) for trial in runs] for level in levels]
    curves = {model: [[s[model] for s in level] for level in scores] for model in scores[0][0]}
    for model, curve in curves.items():
        axes.plot(levels, np.mean(curve, 1), "o-", label=model)
        axes.fill_between(levels, np.min(curve, 1), np.max(curve, 1), alpha=0.15)
    axes.set(xlabel=name, ylabel="test ROC AUC", xscale="log" if levels[0] else "linear")
    axes.legend()
    return curves


def draw_agreement(axes: Axes, series: Iterable[dict[str, Any]]) -> float:
    pairs = np.concatenate([np.reshape([s["XGBoost"], s["DeepTLF"]], (2, -1)) for s in series], 1)
    axes.scatter(pairs[0], pairs[1], s=12)
    axes.axline((pairs.mean(),) * 2, slope=1, color="black", linewidth=0.8)
    axes.set(xlabel="booster's test ROC AUC", ylabel="DeepTLF's, on that booster's bits")
    return float(np.corrcoef(pairs)[0, 1])


def draw_validation(axes: Axes, trial: Trial) -> dict[str, list[float]]:
    settings = {"max_epochs": 15, "patience": 15}
    booster = FrozenEstimator(trial.booster())
    models = {"DeepTLF": trial.deeptlf(booster, **settings), "MLP": trial.mlp(**settings)}
    curves = {k: [float(np.mean(e["valid_loss"])) for e in m.history_] for k, m in models.items()}
    for colour, (name, curve) in enumerate(curves.items(), 1):
        axes.plot(range(1, len(curve) + 1), curve, f"C{colour}o-", label=name)
    axes.set(xlabel="epoch", ylabel="validation log loss")
    axes.legend()
    return curves


def draw_tsne(panels: Iterable[Axes], trial: Trial) -> Scores:
    """Each map is scored by how well a point's 25 neighbours on it tell its class."""
    x, y = (array[:2000] for array in trial.test)
    bits = dk.TreeDrivenEncoder.from_model(trial.booster()).transform(x)
    scores = {}
    for axes, (name, values) in zip(panels, [("columns", scale(x)), ("bits", bits)], strict=True):
        points = TSNE(random_state=0, max_iter=500).fit_transform(values.astype(np.float32))
        axes.scatter(points[:, 0], points[:, 1], c=y, s=4, cmap="coolwarm")
        axes.set(xlabel=f"t-SNE of the {name} (credit_default)", xticks=[], yticks=[])
        neighbours = KNeighborsClassifier(25)
        scores[name] = float(cross_val_score(neighbours, points, y, scoring="roc_auc").mean())
    return scores


def draw_blend(scatter: Axes, curve: Axes, trial: Trial) -> dict[str, Any]:
    (x, y), shares = trial.test, np.linspace(0, 1, 11)
    booster = XGBClassifier(
        n_estimators=3000,
        learning_rate=0.03,
        subsample=0.8,
        colsample_bytree=0.8,
        early_stopping_rounds=50,
    ).fit(trial.x, trial.y, eval_set=[trial.valid], verbose=False)
    hard, soft = (m.predict_proba(x)[:, 1] for m in (booster, trial.fit(dk.NeuroTreeClassifier)))
    losses = [float(log_loss(y, share * soft + (1 - share) * hard)) for share in shares]
    scatter.scatter(hard[:2000], soft[:2000], s=4)
    scatter.set(xlabel="XGBoost's probability (higgs)", ylabel="NeuroTree's")
    curve.plot(shares, losses, "o-")
    curve.set(xlabel="NeuroTree's share of a blend with XGBoost (higgs)", ylabel="test log loss")
    return {"correlation": float(np.corrcoef(hard, soft)[0, 1]), "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=10_000, help="the most to train on")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build"))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "column .* holds numbers as text")
    churn, credit, higgs = (
        trials(args.data, name, args.rows, args.trials)
        for name in ("cell2cell", "credit_default", "higgs")
    )

    figure, grid = plt.subplots(4, 3, figsize=(13, 14), layout="constrained")
    panels, report = iter(grid.flat), dict[str, Any]()
    for name in SERIES:
        report[name] = draw_series(next(panels), name, churn)
        print(name, {k: np.mean(v, 1).round(3).tolist() for k, v in report[name].items()})
    tuned = [report["number of trees"], report["booster's learning rate"]]
    report["correlation of scores"] = draw_agreement(next(panels), tuned)
    report["validation"] = draw_validation(next(panels), churn[0])
    report["t-SNE"] = draw_tsne([next(panels), next(panels)], credit[0])
    report["blend"] = draw_blend(next(panels), next(panels), higgs[0])
    figure.suptitle(f"cell2cell unless named; {len(churn[0].x):,} training rows")
    write(args.out / "experiments.json", report)
    figure.savefig(args.out / "experiments.png", dpi=75)


if __name__ == "__main__":
    main()
