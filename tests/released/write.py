"""Writes what users store, with its predictions: python -m tests.released.write FOLDER

Run it once for each release, with that release installed, and name the folder after its commit.
Never replace what it wrote. Other libraries' objects are taken out of a pickle where it works
without them, so that it opens beside any of their releases.
"""

import contextlib
import json
import pickle
import sys
import tempfile
from fractions import Fraction
from functools import partial
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import torch
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator

import deeptlf_kernels as dk
from tests.estimators.common import FIXTURES, problem, quick, table
from tests.estimators.write_fixtures import small_hybrid

from .answers import LABELLED, ROWS, Operators, X, answers, modules, rows_for

FRAME, Y = table()
FEW = FRAME[LABELLED].replace("blü", "blue").astype({"colour": "category", "town": "category"})
CLASSES = np.digitize(Y, [-0.5, 0.5])


def boosters():
    """One of each library, fitted on a frame with labels where it takes them."""
    trees = xgboost.XGBClassifier(n_estimators=2, max_depth=3, enable_categorical=True)
    yield "xgboost", trees.fit(FEW, CLASSES)
    small = {"num_leaves": 5, "min_data_per_group": 3, "cat_smooth": 1, "verbose": -1}
    yield "lightgbm", lightgbm.train(small, lightgbm.Dataset(FEW, Y), 4)
    yield "lightgbm-sklearn", lightgbm.LGBMClassifier(n_estimators=4, **small).fit(FEW, Y > 0)
    quiet = {"one_hot_max_size": 4, "verbose": 0, "allow_writing_files": False}
    trees = catboost.CatBoostClassifier(8, depth=3, cat_features=["colour", "town"], **quiet)
    yield "catboost", trees.fit(FEW, Y > 0)
    yield "histogram", HistGradientBoostingClassifier(max_iter=3, max_depth=3).fit(FEW, Y > 0)
    trees = RandomForestClassifier(3, max_depth=3, random_state=0)
    yield "forest", trees.fit(FEW[["size", "count"]], CLASSES)


def estimators(fitted_boosters):
    for task in ("Classifier", "Regressor"):
        for kind in (getattr(dk, family + task) for family in ("DeepTLF", "NeuroTree")):
            yield kind.__name__, quick(kind).fit(*problem(kind))
    yield "HybridClassifier", small_hybrid(dk.HybridClassifier, FRAME, CLASSES)
    yield "HybridRegressor", small_hybrid(dk.HybridRegressor, FRAME, Y)
    yield "version-1", dk.load(FIXTURES / "v1-HybridRegressor.safetensors", "cpu")
    small = partial(quick, dk.NeuroTreeRegressor, n_trees=2)
    exposure = FRAME["count"] / 10
    yield "offset", small(loss="poisson").fit(FRAME, abs(Y), offset=exposure)
    yield "quantiles", small(loss="quantile").fit(FRAME, 50 + 20 * Y)
    yield "monotonic", small(monotonic_cst={"size": 1, "count": -1}).fit(FRAME, Y)
    yield "gaussian", small(loss="gaussian", n_layers=2, hidden_size=3).fit(FRAME, 7 + 3 * Y)
    huber = partial(torch.nn.functional.huber_loss, reduction="none")
    yield "own-loss", small(loss=huber).fit(FRAME, Y)
    thirds = [Fraction(int(k), 3) for k in CLASSES]
    yield "fractions", quick(dk.NeuroTreeClassifier, n_trees=2).fit(FRAME, thirds)
    labels = np.c_[Y > 0, FRAME.day.dt.day_of_week > 4]
    yield "multilabel", quick(dk.NeuroTreeClassifier, n_trees=2).fit(FRAME, labels)
    tuned = small().fit(FRAME, 7 + 3 * Y)
    for parameter in tuned.module_.parameters():
        parameter.data += 0.01
    tuned.module_ = torch.nn.Sequential(tuned.module_, torch.nn.ELU())
    yield "altered", tuned
    for library in ("catboost", "lightgbm", "xgboost"):
        model = quick(dk.DeepTLFRegressor, estimator=FrozenEstimator(fitted_boosters[library]))
        yield f"frozen-{library}", model.fit(FEW, Y).set_params(estimator=None)


def encoders(fitted_boosters):
    default = dk.TreeDrivenEncoder(n_rounds=3).fit(FRAME[:40], Y[:40] > 0)
    default.estimator_ = None
    yield "encoder", default
    yield "encoder-from-model", dk.TreeDrivenEncoder.from_model(fitted_boosters["lightgbm"], True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for library, name in [("xgboost", "m.ubj"), ("lightgbm", "m.txt"), ("catboost", "m.cbm")]:
            fitted_boosters[library].save_model(name)
            yield f"encoder-from-file-{library}", dk.TreeDrivenEncoder.from_file(name)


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
    forest, fitted_boosters = dk.Forest.from_model(booster), dict(boosters())
    exported = modules(forest) | {
        "HardForest": dk.HardForest.from_model(booster),
        "SoftForest": dk.SoftForest.from_model(booster, x),
    }
    trained = exported | {
        f"HardForest-{name}": dk.HardForest.from_model(each)
        for name, each in fitted_boosters.items()
    }
    trained["SoftForest-xgboost"] = dk.SoftForest.from_model(fitted_boosters["xgboost"], FEW)
    for name in ("SoftForest", "SoftForest-xgboost"):
        for parameter in trained[name].parameters():
            torch.nn.init.normal_(parameter, std=0.05)

    models = dict(estimators(fitted_boosters))
    for name in models.keys() - {"fractions", "altered", "version-1"}:
        models[name].save(folder / f"{name}.safetensors")
    things = {"Forest": forest, **trained, **models, **dict(encoders(fitted_boosters))}
    # Each has predicted by the time it is pickled, so that whatever it keeps of that is there too.
    expected = {name: answers(thing, name) for name, thing in things.items()}
    for name, model in models.items():
        expected[name]["module_"] = model.module_(model.to_tensor(rows_for(model, name))).tolist()
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
    torch.save(forest, folder / "Forest.pt")
    for name, module in trained.items():
        torch.save(module.state_dict(), folder / f"{name}.pt")
    for name, module in exported.items():
        export(module, (X,), folder / f"{name}.pt2")
    for name in ("HybridRegressor", "monotonic"):
        torch.save(models[name].module_.state_dict(), folder / f"{name}.pt")
        torch.save(models[name].module_, folder / f"{name}.module")
    hybrid = models["HybridRegressor"]
    export(hybrid.module_, (hybrid.to_tensor(ROWS),), folder / "HybridRegressor.pt2")
    export(Operators(), (X, forest), folder / "operators.pt2")
    expected["operators"] = {"forward": Operators()(X, forest).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
