"""`TreeModel`'s Shapley values beside each library's own, shap's and Woodelf's, on one thread.

    python -m benchmarks.explanations DATA [--only xgboost ...] [--trees 500] [--rows 2048]

It needs no PyTorch. XGBoost is the rival from 3.3 on, which needs Python 3.12: earlier releases are
several times slower. `pip install woodelf-explainer` adds Woodelf. Each rival must give our values.
The exit status is 1 if a target is missed.
"""

import argparse
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from deeptlf_runtime import TreeModel, _native

from .datasets import load

Call = Callable[[], np.ndarray]


class Race(NamedTuple):
    work: str
    rows: int
    ours: Call
    rival: str
    theirs: Call
    target: float | None = None  # the least speed-up
    wrong_rows: int = 0  # how many the rival may get wrong


def seconds(race: Race, budget: float = 2.0) -> tuple[float, float]:
    """The shortest time of each whole call, ours first, in turns of about a quarter of `budget`."""
    best, spent, results = [np.inf, np.inf], [0.0, 0.0], [np.empty(0), np.empty(0)]
    for turn in range(1, 5):
        for side, call in enumerate((race.ours, race.theirs)):
            # A slow call runs first and last, unless it is so slow that once is enough.
            while spent[side] <= budget * turn / 4 or (
                turn == 4 and spent[side] == best[side] < 15
            ):
                start = time.perf_counter()
                results[side] = call()
                taken = time.perf_counter() - start
                best[side], spent[side] = min(best[side], taken), spent[side] + taken
    agree = np.isclose(results[0], results[1], rtol=0, atol=2e-4 * np.abs(results[1]).max())
    if (wrong := np.sum(~agree.reshape(len(agree), -1).all(1))) > race.wrong_rows:
        raise AssertionError(f"{race.rival} gives other values in {wrong:,} rows")
    return best[0], best[1]


def against_xgboost(booster: Any, x: Any, pairs: bool = False) -> Race:
    """`make demo` times this too. The booster is left on one thread."""
    import xgboost

    booster.set_param({"nthread": 1})
    model, option = TreeModel.from_model(booster), "pred_interactions" if pairs else "pred_contribs"
    return Race(
        "pairs" if pairs else "contributions",
        len(x),
        lambda: model.interactions(x, progress=False) if pairs else _values(model, x),
        f"XGBoost {xgboost.__version__}",
        lambda: booster.predict(
            xgboost.DMatrix(x, nthread=1, enable_categorical=True), **{option: True}
        ),
    )


def _values(model: TreeModel, x: Any, background: Any = None) -> np.ndarray:
    return model.contributions(x, background, progress=False)


def _xgboost(x: np.ndarray, y: np.ndarray, trees: int, depth: int) -> Any:
    import xgboost

    options = {"max_depth": depth, "eta": 0.1, "objective": "binary:logistic"}
    return xgboost.train(options, xgboost.DMatrix(x, y), trees)


def _depth_6(x: np.ndarray, y: np.ndarray, trees: int, rows: int) -> Iterator[Race]:
    import shap

    booster, wide = _xgboost(x, y, trees, 6), _native.instruction_set() == "avx512"
    yield against_xgboost(booster, x[:rows])._replace(target=50 if wide else 30)
    yield against_xgboost(booster, x[:1])._replace(target=5)
    yield against_xgboost(booster, x[: rows // 4], pairs=True)._replace(target=20)

    model, explainer = TreeModel.from_model(booster), shap.TreeExplainer(booster, x[-100:])

    def against_shap(some: np.ndarray, new: bool) -> Race:
        """The model remembers the last background, unless its order changes."""
        backgrounds = itertools.cycle([x[-100:], x[-100:][::-1]][: 1 + new])
        return Race(
            "a new background of 100 rows" if new else "the same background again",
            len(some),
            lambda: _values(model, some, next(backgrounds))[:, :-1],
            f"shap {shap.__version__}",
            lambda: explainer.shap_values(some, check_additivity=False),
        )

    yield against_shap(x[:rows], new=True)._replace(target=100)
    yield against_shap(x[:1], new=True)
    yield against_shap(x[:1], new=False)
    if not find_spec("woodelf"):
        print("Woodelf is not installed")
        return
    from woodelf import WoodelfExplainer

    table = pd.DataFrame(x).add_prefix("f")
    woodelf, tables = WoodelfExplainer(booster, table), itertools.cycle([table, table[::-1]])
    yield Race(
        "the whole table as background",
        len(x),
        lambda: _values(model, table, next(tables))[:, :-1],
        "Woodelf",
        lambda: woodelf.shap_values(table, verbose=False),
        target=10,
        wrong_rows=len(x) // 200,  # it sends a value one float32 below a threshold to the right
    )


def _depth_10(x: np.ndarray, y: np.ndarray, trees: int, rows: int) -> Iterator[Race]:
    target = 30 if _native.instruction_set() == "avx512" else 20
    yield against_xgboost(_xgboost(x, y, trees, 10), x[:rows])._replace(target=target)


def _lightgbm(x: np.ndarray, y: np.ndarray, trees: int, rows: int) -> Iterator[Race]:
    import lightgbm

    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(x, y), trees)

    def theirs(some: np.ndarray) -> Any:
        return booster.predict(some, pred_contrib=True, num_threads=1)

    return _batch_and_row(booster, x[:rows], f"LightGBM {lightgbm.__version__}", theirs)


def _catboost(x: np.ndarray, y: np.ndarray, trees: int, rows: int) -> Iterator[Race]:
    import catboost

    booster = catboost.CatBoostClassifier(trees, verbose=False, allow_writing_files=False).fit(x, y)

    def theirs(some: np.ndarray) -> Any:
        pool = catboost.Pool(some, thread_count=1)
        return booster.get_feature_importance(pool, "ShapValues", thread_count=1)

    return _batch_and_row(booster, x[:rows], f"CatBoost {catboost.__version__}", theirs)


def _batch_and_row(booster: Any, x: np.ndarray, rival: str, theirs: Any) -> Iterator[Race]:
    model = TreeModel.from_model(booster)
    for some in (x, x[:1]):
        ours = functools.partial(_values, model, some)
        yield Race("contributions", len(some), ours, rival, functools.partial(theirs, some))


MODELS = {
    "xgboost": ("XGBoost, depth 6", _depth_6),
    "deep": ("XGBoost, depth 10", _depth_10),
    "lightgbm": ("LightGBM, 31 leaves", _lightgbm),
    "catboost": ("CatBoost, depth 6", _catboost),
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the folder of tables, with higgs among them")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each side of a comparison")
    options = parser.parse_args(arguments)
    data = load(options.data, "higgs")
    x, y = np.ascontiguousarray(data.X.to_numpy(np.float32)), data.y.to_numpy()

    print(f"{options.trees} trees on HIGGS, {_native.instruction_set()}, one thread\n")
    print("| Model | Work | Rows | µs a row | Rival | Its µs a row | Speed-up | Target |")
    print("|---|---|--:|--:|---|--:|--:|---|")
    missed = False
    for name in options.only:
        title, races = MODELS[name]
        for race in races(x, y, options.trees, options.rows):
            ours, theirs = (1e6 * each / race.rows for each in seconds(race, options.seconds))
            short = theirs / ours < (race.target or 0)
            verdict = f"{race.target}: {'MISSED' if short else 'met'}" if race.target else ""
            print(
                f"| {title} | {race.work} | {race.rows:,} | {ours:,.1f} | {race.rival} "
                f"| {theirs:,.0f} | {theirs / ours:,.1f} | {verdict} |",
                flush=True,
            )
            missed |= short
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
