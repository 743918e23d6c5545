"""`predict` on an array, beside each booster's own library and the other predictors that install.

    python -m benchmarks.boosters DATA [--threads 1] [--rows 16384 1] [--only xgboost ...]

All are given the same float32 rows and the same threads, and must give the library's prediction.
`pip install '.[rivals]'` adds oneDAL, ONNX Runtime, TL2cgen, pylignum and lleaves.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import deeptlf_kernels as dk
from deeptlf_runtime import TreeModel

from . import measure
from .datasets import load

Predict = Callable[[np.ndarray], Any]

# TL2cgen writes each node as a line of C, and more than this many take a compiler too long.
MOST_COMPILED_NODES = 100_000
FRESH_ROWS = 128


class Case(NamedTuple):
    title: str
    library: str
    table: str
    options: dict[str, Any]


CASES = {
    "xgboost": Case("XGBoost, 500 trees of depth 6", "xgboost", "higgs", {"n_estimators": 500}),
    "classes": Case(
        "XGBoost, 7 classes, 100 rounds", "xgboost", "covertype", {"n_estimators": 100}
    ),
    "lightgbm": Case(
        "LightGBM, 500 trees of 31 leaves", "lightgbm", "higgs", {"n_estimators": 500}
    ),
    "catboost": Case("CatBoost, 500 symmetric trees", "catboost", "higgs", {"n_estimators": 500}),
    "sklearn": Case(
        "scikit-learn, 50 unpruned trees", "sklearn", "california", {"n_estimators": 50}
    ),
}


def fit(case: Case, x: np.ndarray, y: np.ndarray) -> Any:
    if case.library == "xgboost":
        from xgboost import XGBClassifier

        return XGBClassifier(max_depth=6, learning_rate=0.1, **case.options).fit(x, y)
    if case.library == "lightgbm":
        from lightgbm import LGBMClassifier

        return LGBMClassifier(num_leaves=31, verbose=-1, **case.options).fit(x, y)
    if case.library == "catboost":
        from catboost import CatBoostClassifier

        quiet = {"verbose": False, "allow_writing_files": False}
        return CatBoostClassifier(depth=6, **quiet, **case.options).fit(x, y)
    from sklearn.ensemble import RandomForestRegressor

    return RandomForestRegressor(random_state=0, n_jobs=-1, **case.options).fit(x, y)


def own(library: str, model: Any, x: np.ndarray, threads: int) -> measure.Call:
    """The library's quickest call for its prediction of `x`."""
    if library == "xgboost":
        booster = model.get_booster()
        booster.set_param({"nthread": threads})
        return functools.partial(booster.inplace_predict, x)
    if library == "lightgbm":
        return functools.partial(model.booster_.predict, x, num_threads=threads)
    if library == "catboost":
        # It reads columns faster than rows, and rearranging them is left out of its time.
        columns = np.asfortranarray(x)
        return functools.partial(model.predict_proba, columns, thread_count=threads)
    return functools.partial(model.set_params(n_jobs=threads).predict, x)


def onedal(library: str, model: Any, x: np.ndarray, threads: int) -> Predict:
    import daal4py

    daal4py.daalinit(threads)
    if library == "sklearn":
        import treelite

        return daal4py.mb.convert_model(treelite.sklearn.import_model(model)).predict
    return daal4py.mb.convert_model(model).predict_proba


def onnx_runtime(library: str, model: Any, x: np.ndarray, threads: int) -> Predict:
    import onnxmltools
    import onnxruntime
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("x", FloatTensorType([None, x.shape[1]]))]
    if library == "catboost":
        from catboost.utils import convert_to_onnx_object

        graph = convert_to_onnx_object(model)
        # Its last node makes a dict of each row's probabilities.
        scores = graph.graph.node.pop().input[0]
        graph.graph.output.pop()
        graph.graph.output.add().name = scores
    elif library == "lightgbm":
        graph = onnxmltools.convert_lightgbm(model, initial_types=types, zipmap=False)
    elif library == "xgboost":
        graph = onnxmltools.convert_xgboost(model, initial_types=types)
    else:
        import skl2onnx

        graph = skl2onnx.to_onnx(model, x[:1])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    name, output = session.get_inputs()[0].name, [session.get_outputs()[-1].name]
    return lambda rows: session.run(output, {name: rows})[0]


def tl2cgen(library: str, model: Any, x: np.ndarray, threads: int) -> Predict | None:
    import tl2cgen
    import treelite

    if library == "catboost" or dk.Forest.from_model(model).n_nodes > MOST_COMPILED_NODES:
        return None
    if library == "xgboost":
        trees = treelite.frontend.from_xgboost(model.get_booster())
    elif library == "lightgbm":
        trees = treelite.frontend.from_lightgbm(model.booster_)
    else:
        trees = treelite.sklearn.import_model(model)
    with tempfile.TemporaryDirectory() as folder:
        path, options = Path(folder, "model.so"), {"parallel_comp": os.cpu_count(), "quantize": 1}
        tl2cgen.export_lib(trees, "gcc", path, options)
        predictor = tl2cgen.Predictor(path, nthread=threads)
    dtype = predictor.threshold_type
    return lambda rows: predictor.predict(tl2cgen.DMatrix(np.asarray(rows, dtype)))


def pylignum(library: str, model: Any, x: np.ndarray, threads: int) -> Predict | None:
    import lignum

    if library == "sklearn":
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.txt" if library == "lightgbm" else "model.json"))
        saver = model.booster_ if library == "lightgbm" else model
        saver.save_model(path, **({"format": "json"} if library == "catboost" else {}))
        return functools.partial(lignum.load(path).predict, n_jobs=threads)


def lleaves(library: str, model: Any, x: np.ndarray, threads: int) -> Predict | None:
    import lleaves

    if library != "lightgbm":
        return None
    with tempfile.TemporaryDirectory() as folder:
        model.booster_.save_model(path := str(Path(folder, "model.txt")))
        compiled = lleaves.Model(path)
        compiled.compile()
    return functools.partial(compiled.predict, n_jobs=threads)


# The name, the module that it needs, and a predictor of probabilities or values.
RIVALS = [
    ("oneDAL", "daal4py", onedal),
    ("ONNX Runtime", "onnxmltools", onnx_runtime),
    ("TL2cgen", "tl2cgen", tl2cgen),
    ("pylignum", "lignum", pylignum),
    ("lleaves", "lleaves", lleaves),
]


def compare(
    library: str,
    model: Any,
    batches: Sequence[np.ndarray],
    rivals: dict[str, Predict],
    budget: float = 1.0,
) -> dict[str, float]:
    """Seconds a batch for "TreeModel", "HardForest", "library" and each rival, all checked."""
    threads, x = torch.get_num_threads(), np.concatenate(batches)
    ours: dict[str, Any] = {
        "TreeModel": TreeModel.from_model(model, n_jobs=threads),
        "HardForest": dk.HardForest.from_model(model),
    }
    expected = np.reshape(own(library, model, x, threads)(), (len(x), -1))  # type: ignore[call-overload]
    calls: dict[str, list[measure.Call]] = {}
    for name, served in ours.items():
        found = served.predict(x).reshape(len(x), -1)
        np.testing.assert_allclose(found, expected[:, -found.shape[1] :], rtol=1e-6, atol=1e-6)
        calls[name] = [functools.partial(served.predict, batch) for batch in batches]
    calls["library"] = [own(library, model, batch, threads) for batch in batches]
    for name, predict in rivals.items():
        last = [np.reshape(f(x), (len(x), -1))[:, -1] for f in (predict, ours["TreeModel"].predict)]
        # Some round the thresholds, and so send a few rows another way.
        if np.abs(last[0] - last[1]).mean() > 0.01 * np.abs(last[1]).mean() + 1e-6:
            raise AssertionError(f"{name} does not predict what {library} does")
        calls[name] = [functools.partial(predict, batch) for batch in batches]

    def in_turn(each: list[measure.Call]) -> measure.Call:
        return lambda: [call() for call in each]

    times = measure.seconds({name: in_turn(each) for name, each in calls.items()}, "cpu", budget)
    return {name: time / len(batches) for name, time in times.items()}


def batchings(x: np.ndarray, rows: int) -> dict[str, list[np.ndarray]]:
    """Batches of `rows` rows. A processor learns the branches of a few that are repeated."""
    count = -(-FRESH_ROWS // rows)
    batches = list(np.resize(x, (count, rows, x.shape[1])))
    repeated = {f"{rows:,}, repeated": batches[:1]} if count > 1 else {}
    return {f"{rows:,}": batches} | repeated


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of the benchmark tables")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="+", default=[16_384, 1])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--no-rivals", action="store_true")
    parser.add_argument("--budget", type=float, default=2.0, help="seconds for each figure")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    rivals = [rival for rival in RIVALS if find_spec(rival[1]) and not args.no_rivals]
    names = ["HardForest", "library", *(name for name, *_ in rivals)]
    print(f"{measure.hardware('cpu')}, {dk.cpu_backend()}, {args.threads} threads\n")
    print(f"| Model | Table | Rows | TreeModel | {' | '.join(names)} |")
    print("|---|---|" + "--:|" * (2 + len(names)))
    for case in (CASES[name] for name in args.only):
        data = load(args.data, case.table)
        x = np.ascontiguousarray(data.X.to_numpy(np.float32))
        y = data.y if data.task == "regression" else np.unique(data.y, return_inverse=True)[1]
        model = fit(case, x, y)
        built = {name: make(case.library, model, x, args.threads) for name, _, make in rivals}
        predictors = {name: predict for name, predict in built.items() if predict}
        for rows, batches in (pair for n in args.rows for pair in batchings(x, n).items()):
            times = compare(case.library, model, batches, predictors, args.budget)
            ours = times["TreeModel"]
            cells = [
                f"{shown(times[name])} ({times[name] / ours:.1f}x)" if name in times else ""
                for name in names
            ]
            row = [case.title, case.table, rows, shown(ours), *cells]
            print(f"| {' | '.join(row)} |", flush=True)


def shown(seconds: float) -> str:
    value, unit = (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


if __name__ == "__main__":
    main()
