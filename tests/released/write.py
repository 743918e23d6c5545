"""Writes what users store, with its predictions: python -m tests.released.write

Run it once for each release, with that release installed. Never replace what it wrote.
"""

import json
import pickle
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn.frozen import FrozenEstimator

import deeptlf_kernels as dk
from tests.estimators.common import FIXTURES, problem, quick, scores, table

ROWS = pd.DataFrame(json.loads((FIXTURES / "expected.json").read_bytes())["rows"])
X = torch.tensor([[-1.25, 0, 0.3], [0.5, 5, -2], [torch.nan, 2, 0], [40, torch.nan, 1]])


class Operators(torch.nn.Module):
    """Every operator, on a forest that is an argument of the program."""

    def forward(self, x, forest):
        bits = dk.unpack(dk.encode(x, forest), forest.n_nodes)
        return torch.cat([bits, dk.leaf_weights(x[:, None]).flatten(1)], dim=1)


def modules(forest):
    """An untrained module of each kind, as a user builds one to take a `state_dict`."""
    return {
        "TreeLinear": dk.TreeLinear(forest, 3),
        "FrozenTreeLinear": dk.TreeLinear(forest, 3).freeze(),
        "NeuroTree": dk.NeuroTree(3, 2, n_trees=2, depth=2),
        "SoftForest": dk.SoftForest(forest, torch.zeros(forest.n_leaves, 1), torch.zeros(1)),
    }


def answers(thing):
    """What `thing` makes of the fixed rows, by method."""
    if isinstance(thing, dk.Forest):
        return {"encode": dk.encode(X, thing).tolist()}
    if isinstance(thing, torch.nn.Module):
        return {"forward": thing(X).tolist()}
    rows = ROWS[thing.feature_names_in_]
    if isinstance(thing, dk.TreeDrivenEncoder):
        if isinstance(thing.estimator_, lightgbm.LGBMModel):
            rows = rows.astype({"town": "category"})
        methods = ("transform", "apply", "predict_margin")
        return {name: getattr(thing, name)(rows).tolist() for name in methods}
    output = thing.module_(thing.to_tensor(rows))
    return {"scores": scores(thing, rows).tolist(), "module_": output.tolist()}


def estimators():
    for task in ("Classifier", "Regressor"):
        for kind in (getattr(dk, family + task) for family in ("DeepTLF", "NeuroTree")):
            yield kind.__name__, quick(kind).fit(*problem(kind))
        # No parameter makes a Hybrid as small as these.
        yield f"Hybrid{task}", dk.load(FIXTURES / f"v1-Hybrid{task}.safetensors", "cpu")
    frame, y = table()
    few = frame[["size", "count", "town"]].astype({"town": "category"})
    booster = lightgbm.LGBMRegressor(n_estimators=3, num_leaves=5, verbose=-1).fit(few, y)
    numeric = xgboost.XGBRegressor(n_estimators=3, max_depth=2).fit(few[["size", "count"]], y)
    frozen = quick(dk.DeepTLFRegressor, estimator=FrozenEstimator(numeric), loss="poisson")
    yield "frozen", frozen.fit(few[["size", "count"]], abs(y))
    yield "encoder", dk.TreeDrivenEncoder(n_rounds=3).fit(frame[:40], y[:40] > 0)
    yield "encoder-from-model", dk.TreeDrivenEncoder.from_model(booster, unique=True)


def export(module, arguments, path):
    program = torch.export.export(module, arguments)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, path)


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=(200, 3))
    booster = xgboost.XGBRegressor(n_estimators=4, max_depth=3).fit(x, x[:, 0] * x[:, 1] + x[:, 2])
    forest = dk.Forest.from_model(booster)
    trained = modules(forest) | {"SoftForest": dk.SoftForest.from_model(booster, x)}
    for parameter in trained["SoftForest"].parameters():
        torch.nn.init.normal_(parameter, std=0.05)

    things = {"Forest": forest, **trained, **dict(estimators())}
    expected = {name: answers(thing) for name, thing in things.items()}
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
    torch.save(forest, folder / "Forest.pt")
    for name, module in trained.items():
        torch.save(module.state_dict(), folder / f"{name}.pt")
        export(module, (X,), folder / f"{name}.pt2")
    hybrid = things["HybridRegressor"]
    torch.save(hybrid.module_.state_dict(), folder / "HybridRegressor.pt")
    export(hybrid.module_, (hybrid.to_tensor(ROWS),), folder / "HybridRegressor.pt2")
    export(Operators(), (X, forest), folder / "operators.pt2")
    expected["operators"] = {"forward": Operators()(X, forest).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(__file__).parent / dk.__version__)
