"""How the modules train and combine, on one thread: `python -m benchmarks.modules DATA`."""

import argparse
import copy
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import xgboost
from sklearn.preprocessing import QuantileTransformer
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

import deeptlf_kernels as dk

from . import datasets, measure

Rows = tuple[Tensor, Tensor]
Model = Callable[[Tensor], Tensor]
MEMBERS, BATCH = 8, 128


def split(x: np.ndarray, y: np.ndarray) -> tuple[Rows, Rows]:
    """Three quarters to train on and one held out, with normal columns and a standard y."""
    order = np.random.default_rng(0).permutation(len(x))
    train, test = np.split(order, [len(x) * 3 // 4])
    normal = QuantileTransformer(n_quantiles=100, output_distribution="normal", random_state=0)
    rows = torch.from_numpy(normal.fit(x[train]).transform(x)).float()
    target = torch.from_numpy((y - y[train].mean()) / y[train].std()).float()[:, None]
    return (rows[train], target[train]), (rows[test], target[test])


def generated() -> tuple[Rows, Rows]:
    *x, noise = np.random.default_rng(0).normal(size=(9, 12_000))
    return split(np.column_stack(x), np.sin(2 * x[0]) + x[1] * x[2] + abs(x[3]) + noise / 10)


def train(module: nn.Module, rows: Rows, rate: float, steps: int, **options: bool) -> nn.Module:
    (x, y), optimizer = rows, torch.optim.Adam(module.parameters(), rate)
    for batch in torch.randint(len(x), (steps, BATCH)):
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x[batch], **options), y[batch]).backward()
        optimizer.step()
    return module


@torch.no_grad()
def r2(model: Model, rows: Rows) -> float:
    x, y = rows
    return float(1 - nn.functional.mse_loss(model(x), y) / y.var())


def boosted(rows: Rows) -> xgboost.XGBRegressor:
    return xgboost.XGBRegressor(n_estimators=50, max_depth=4, n_jobs=1).fit(*rows)


def scores(rows: Rows, held_out: Rows, steps: int) -> Iterator[tuple[str, float]]:
    width = rows[0].shape[1]
    networks: dict[str, Callable[[], nn.Module]] = {
        "MLP, two hidden layers of 64": lambda: nn.Sequential(
            nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
        ),
        "One `NeuroTree`": lambda: dk.NeuroTree(width, 1),
        "Four of width 16": lambda: nn.Sequential(
            *(dk.NeuroTree(*sizes) for sizes in pairwise([width, 16, 16, 16, 1]))
        ),
    }
    for name, make in networks.items():
        for rate in (1e-3, 1e-2):
            torch.manual_seed(0)
            yield f"{name}, lr {rate}", r2(train(make(), rows, rate, steps), held_out)
    soft = dk.SoftForest.from_model(boosted(rows), rows[0])
    yield "XGBoost, 50 trees of depth 4", r2(soft.harden(), held_out)
    yield "Its `SoftForest`, lr 0.001", r2(train(soft, rows, 1e-3, steps), held_out)
    yield "Hardened at once", r2(soft.harden(), held_out)
    train(soft, rows, 1e-3, steps, hard=True)
    yield "Hardened after as many steps with `hard=True`", r2(soft.harden(), held_out)


def side_by_side(module: nn.Module, x: Tensor, budget: float) -> list[float]:
    """The time of a loop over that of `vmap`, for `x[MEMBERS, B, F]`: over rows, over members."""
    members = [copy.deepcopy(module) for _ in x]
    stacked, base = stack_module_state(members), copy.deepcopy(module).to("meta")
    ensemble = vmap(lambda tensors: functional_call(base, tensors, x[0]))
    forms: dict[str, Callable[[], Tensor]] = {
        "rows, loop": lambda: torch.stack([module(rows) for rows in x]),
        "rows": lambda: vmap(module)(x),
        "members, loop": lambda: torch.stack([member(x[0]) for member in members]),
        "members": lambda: ensemble(stacked),
    }
    leaves = [*nn.ModuleList([module, *members]).parameters(), *stacked[0].values()]

    def both_passes(form: Callable[[], Tensor]) -> None:
        if (out := form()).requires_grad:
            torch.autograd.grad(out.sum(), leaves, allow_unused=True)

    times = measure.seconds({n: partial(both_passes, f) for n, f in forms.items()}, "cpu", budget)
    return [times[f"{name}, loop"] / times[name] for name in ("rows", "members")]


def softened(classes: int) -> tuple[int, int]:
    """The bytes of a `SoftForest`, and the peak of making it and of one training step."""
    x = torch.randn(2048, 8)
    y = (x[:, 0] + torch.randn(len(x))).argsort().argsort() * classes // len(x)
    booster = xgboost.XGBClassifier(n_estimators=20, max_depth=4, min_child_weight=0, n_jobs=1).fit(
        x, y
    )

    def step() -> dk.SoftForest:
        soft = dk.SoftForest.from_model(booster, x)
        nn.functional.cross_entropy(soft(x[:BATCH]), y[:BATCH]).backward()
        return soft

    return len(pickle.dumps(step())), measure.peak_bytes(step, "cpu")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the folder of tables; without it, one is made up")
    parser.add_argument("--steps", type=int, default=2000, help="of training; 0 skips it")
    parser.add_argument("--seconds", type=float, default=1.0, help="to time each call for")
    parser.add_argument("--classes", type=int, nargs="*", default=[25, 100])
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    tables = {"generated": generated()}
    if args.data:
        table = datasets.load(args.data, "california")
        tables["california"] = split(table.X.to_numpy(float), table.y.to_numpy(float))

    if args.steps:
        print(f"| Held-out R² | {' | '.join(tables)} |\n|---|{'--:|' * len(tables)}")
        for row in zip(*(scores(*rows, args.steps) for rows in tables.values()), strict=True):
            print(f"| {row[0][0]} | {' | '.join(f'{score:.3f}' for _, score in row)} |", flush=True)

    rows = tables["generated"][0]
    booster = boosted(rows)
    layer = dk.TreeLinear(dk.Forest.from_model(booster), 32)
    modules = {
        "nn.Linear": nn.Linear(8, 32),
        "TreeLinear": layer,
        "TreeLinear.freeze()": layer.freeze(),
        "NeuroTree": dk.NeuroTree(8, 1),
        "SoftForest": dk.SoftForest.from_model(booster, rows[0]),
        "HardForest": dk.HardForest.from_model(booster),
    }
    print(f"\n{measure.hardware('cpu')}, {dk.cpu_backend()}\n")
    print("| Loop over `vmap` | Rows, 128 | Members, 128 | Rows, 1,024 | Members, 1,024 |")
    print("|---|--:|--:|--:|--:|")
    for name, module in modules.items():
        inputs = (rows[0][: MEMBERS * batch].view(MEMBERS, batch, -1) for batch in (BATCH, 1024))
        ratios = [ratio for x in inputs for ratio in side_by_side(module, x, args.seconds)]
        print(f"| `{name}` | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")

    print("\n| Classes | `SoftForest`, MB | Peak, MB |\n|--:|--:|--:|")
    for classes in args.classes:
        print("| {} | {:.1f} | {:.0f} |".format(classes, *np.divide(softened(classes), 2**20)))


if __name__ == "__main__":
    main()
