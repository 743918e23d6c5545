"""Contributions and interactions against each library's own, and against the definition."""

import _thread
import os
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import shap
import xgboost
from sklearn import ensemble

from deeptlf_runtime import TreeModel, explanations, long_calls, matrix
from deeptlf_runtime.importers import import_model
from tests import shapley

RNG = np.random.default_rng(0)
WHOLE = RNG.normal(size=(300, 5)).round(2)
TOWN, JOB = RNG.integers(6, size=(2, 300))
Y = WHOLE[:, 0] * WHOLE[:, 1] + np.abs(WHOLE[:, 2]) + (TOWN % 2 == JOB % 2) + TOWN % 3
CLASSES, SEVERAL = np.digitize(Y, [1.5, 3]), np.c_[Y, WHOLE[:, 3]]
WEIGHT = RNG.uniform(0.1, 3, 300)
GAPS = np.where(RNG.random(WHOLE.shape) < 0.1, np.nan, WHOLE)
TEXT = pd.DataFrame(
    {"a": GAPS[:, 0], "town": [f"t{k}" for k in TOWN], "b": GAPS[:, 1], "c": GAPS[:, 2]}
    | {"job": [f"j{k}" for k in JOB]}
)
FRAME = TEXT.astype({"town": "category", "job": "category"})


def close(actual, expected, tolerance=None):
    tolerance = tolerance or (3e-5 if actual.dtype == np.float32 else 1e-10)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_adds_up(model, X, values):
    close(values.sum(-1).reshape(len(values), -1), model.predict_margin(X))


def by_definition(model, X, background):
    """Through `predict_margin` on mixed rows of the user's own table."""

    def margin(whose):
        both = pd.concat([X, background])
        cells = {name: both[name].array[whose[:, j]] for j, name in enumerate(both)}
        return model.predict_margin(pd.DataFrame(cells))

    own, others = np.split(np.arange(len(X) + len(background)).repeat(5), [5 * len(X)])
    rows = own.reshape(-1, 5), others.reshape(-1, 5)
    return shapley.values(shapley.worth_by_background(margin, *rows, np.arange(5), 5))


def worth_by_cover(booster, X):
    """For a model of numbers, whose rows have no gaps."""
    imported = import_model(booster)
    trees, margin = imported.trees, imported.margin
    right = X.astype(np.float32)[:, trees.feature] >= trees.threshold
    n = X.shape[1]
    arrays = right, margin.leaf_values, imported.cover, np.arange(n)
    return shapley.worth_by_cover(trees, *arrays, n) + margin.base


def train_xgboost(X=GAPS, y=Y, rounds=6, **options):
    rows = xgboost.DMatrix(X, y, weight=WEIGHT, enable_categorical=True)
    return xgboost.train({"nthread": 1, "max_depth": 5} | options, rows, rounds)


XGBOOST = {
    "gaps": {},
    "categories": {"X": FRAME, "y": Y > 2, "objective": "binary:logistic"},
    "classes": {"y": CLASSES, "objective": "multi:softprob", "num_class": 3},
    "targets": {"y": SEVERAL},
    "dart": {"booster": "dart", "rate_drop": 0.5},
    "forest": {"num_parallel_tree": 3, "subsample": 0.6, "max_depth": 12},
    "pruned": {"tree_method": "exact", "gamma": 5},
    "no splits": {"gamma": 1e9},
    "sparse": {"X": scipy.sparse.csr_matrix(np.where(WHOLE > 0, WHOLE, 0))},
}


@pytest.mark.parametrize("case", XGBOOST)
def test_xgboost(case):
    booster, X = train_xgboost(**XGBOOST[case]), XGBOOST[case].get("X", GAPS)[:70]
    model, rows = TreeModel.from_model(booster), xgboost.DMatrix(X, enable_categorical=True)
    values = model.contributions(X)
    close(values, booster.predict(rows, pred_contribs=True))
    close(model.interactions(X), booster.predict(rows, pred_interactions=True))
    assert_adds_up(model, X, values)


def test_xgboosts_vector_leaves():
    booster = train_xgboost(WHOLE, SEVERAL, multi_strategy="multi_output_tree")
    model, worth = TreeModel.from_model(booster), worth_by_cover(booster, WHOLE[:9])
    close(model.contributions(WHOLE[:9]), shapley.values(worth))
    close(model.interactions(WHOLE[:9]), shapley.pairs(worth))


LIGHTGBM = {
    "gaps": {},
    "zero as missing": {"X": WHOLE.round(), "zero_as_missing": True},
    "categories": {"X": FRAME, "min_data_per_group": 5, "cat_smooth": 1},
    "classes": {"y": CLASSES, "objective": "multiclass", "num_class": 3},
    "dart": {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0},
    "rf": {"boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1},
    "no splits": {"min_gain_to_split": 1e9},
}


def train_lightgbm(X=GAPS, y=Y, **options):
    options = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 3} | options
    return lightgbm.train(options, lightgbm.Dataset(X, y, weight=WEIGHT), 6)


@pytest.mark.parametrize("case", LIGHTGBM)
def test_lightgbm(case):
    booster, X = train_lightgbm(**LIGHTGBM[case]), LIGHTGBM[case].get("X", GAPS)
    model = TreeModel.from_model(booster)
    values = model.contributions(X)
    close(values.reshape(len(X), -1), booster.predict(X, pred_contrib=True))
    close(model.interactions(X).sum(-1), values)
    assert_adds_up(model, X, values)


CATBOOST = {
    "gaps and empty leaves": {"depth": 7},
    "classes": {"y": CLASSES, "loss_function": "MultiClass"},
    "targets": {"y": SEVERAL, "loss_function": "MultiRMSE"},
    "one-hot": {"X": TEXT, "one_hot_max_size": 9},
    "statistics": {"X": TEXT, "max_ctr_complexity": 1},
    "combinations": {"X": TEXT, "max_ctr_complexity": 4, "depth": 6, "iterations": 25},
}


def train_catboost(X=GAPS, y=Y, **options):
    quiet = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
    pool = catboost.Pool(X, y, cat_features=["town", "job"] if X is TEXT else None, weight=WEIGHT)
    return catboost.CatBoost({"iterations": 8, "depth": 4} | quiet | options).fit(pool), pool


@pytest.mark.parametrize("case", CATBOOST)
def test_catboost(case):
    (booster, pool), X = train_catboost(**CATBOOST[case]), CATBOOST[case].get("X", GAPS)[:40]
    model, rows = TreeModel.from_model(booster), pool.slice(np.arange(40))
    values, pairs = model.contributions(X), model.interactions(X)
    close(values, booster.get_feature_importance(rows, "ShapValues", thread_count=1))
    theirs = booster.get_feature_importance(rows, "ShapInteractionValues", thread_count=1)
    theirs = theirs[..., :-1, :-1]
    if case == "combinations":  # its diagonal does not make the lines add up
        rest = values[:, :-1] - theirs.sum(2)
        assert np.abs(rest).max() > 0.01
        theirs += rest[:, None] * np.eye(5)
    close(pairs[..., :-1, :-1], theirs)
    close(pairs.sum(-1), values)
    assert_adds_up(model, X, values)


@pytest.mark.parametrize(
    "options",
    [
        {"grow_policy": "Depthwise"},
        {"grow_policy": "Lossguide"},
        {"monotone_constraints": [1, 0, -1, 0, 0], "depth": 7},
    ],
    ids=str,
)
def test_catboost_where_its_own_values_are_no_reference(options):
    booster, X = train_catboost(WHOLE, **options)[0], 2 * WHOLE[:9]
    model, worth = TreeModel.from_model(booster), worth_by_cover(booster, X)
    close(model.contributions(X), shapley.values(worth)[:, 0])
    close(model.interactions(X), shapley.pairs(worth)[:, 0])


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (ensemble.RandomForestRegressor(3, random_state=0), Y),
        (ensemble.RandomForestRegressor(3, random_state=0), SEVERAL),
        (ensemble.ExtraTreesClassifier(3, random_state=0), CLASSES),
        (ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0), Y > 2),
        (ensemble.HistGradientBoostingRegressor(max_iter=5), Y),
        (ensemble.HistGradientBoostingClassifier(max_iter=5), CLASSES),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scikit_learn_as_shap_reads_it(estimator, y):
    X = WHOLE[:40] + 0.003
    model = TreeModel.from_model(estimator.fit(WHOLE, y, sample_weight=WEIGHT))
    ours, theirs = model.explain(X), shap.TreeExplainer(estimator)(X)
    close(ours.values, theirs.values)
    assert_adds_up(model, X, model.contributions(X))


def test_a_path_of_forty_columns():
    """Each column sets one row apart, and the last row's leaf is forty levels down."""
    X, y = np.eye(41, 40), 1.5 ** -np.arange(41.0)
    forest = ensemble.RandomForestRegressor(1, bootstrap=False).fit(X, 1e6 * y)
    assert forest.estimators_[0].get_depth() == 40
    model = TreeModel.from_model(forest)
    for background in (None, X):
        close(model.contributions(X, background).sum(1), forest.predict(X), 1e-8)


WITH_CATEGORIES = {
    "xgboost": lambda: train_xgboost(FRAME, booster="dart", rate_drop=0.5),
    "lightgbm": lambda: train_lightgbm(FRAME, CLASSES, objective="multiclass", num_class=3),
    "catboost, one-hot": lambda: train_catboost(**CATBOOST["one-hot"])[0],
    "catboost, statistics": lambda: train_catboost(**CATBOOST["statistics"])[0],
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(max_iter=5).fit(FRAME, Y),
}


@pytest.mark.parametrize("case", WITH_CATEGORIES)
def test_a_background_equals_the_definition(case, monkeypatch):
    model = TreeModel.from_model(WITH_CATEGORIES[case]())
    X, background = FRAME[:4], FRAME[170:]
    expected = by_definition(model, X, background).squeeze()
    close(model.contributions(X, background), expected)
    monkeypatch.setattr(explanations, "BACKGROUND_CELLS", 250)
    monkeypatch.setattr(matrix, "CELLS_AT_ONCE", 50)
    close(model.contributions(X, background), expected)


def test_a_background_of_unpruned_trees_equals_the_definition():
    X, forest = pd.DataFrame(GAPS), ensemble.RandomForestClassifier(3, random_state=0)
    model = TreeModel.from_model(forest.fit(GAPS, CLASSES))
    close(model.contributions(X[:4], X[170:]), by_definition(model, X[:4], X[170:]))


def test_catboosts_combinations_refuse_a_background_by_name():
    model = TreeModel.from_model(train_catboost(**CATBOOST["combinations"])[0])
    with pytest.raises(ValueError, match=r"combined columns .*'town'.*max_ctr_complexity=1"):
        model.contributions(TEXT, TEXT)


@pytest.fixture(scope="module")
def booster():
    return train_xgboost(FRAME, rounds=40)


def test_a_rows_values_are_the_same_in_any_batch_container_or_thread(booster, monkeypatch):
    model, records = TreeModel.from_model(booster), TEXT[TEXT.columns[::-1]].to_dict("records")
    calls = [model.contributions, model.interactions, lambda X: model.contributions(X, TEXT[:90])]
    wholes = [call(FRAME) for call in calls]
    monkeypatch.setattr(matrix, "CELLS_AT_ONCE", 1700)
    model.n_jobs = 3
    for call, whole in zip(calls, wholes, strict=True):
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(call, [records[7], TEXT[:0], records[:20], TEXT]))
        assert all(map(np.array_equal, parts, [whole[7:8], whole[:0], whole[:20], whole]))
    assert np.array_equal(pickle.loads(pickle.dumps(model)).contributions(FRAME), wholes[0])


def test_a_background_is_remembered_only_while_it_stays_the_same():
    model, background = TreeModel.from_model(train_xgboost()), GAPS[100:].astype(np.float32)
    first, *again = (model.contributions(GAPS[:2], background) for _ in range(3))
    assert all(np.array_equal(first, values) for values in again)
    background[:, 0] = 3
    expected = pickle.loads(pickle.dumps(model)).contributions(GAPS[:2], background)
    assert not np.allclose(first, expected)
    assert np.array_equal(model.contributions(GAPS[:2], background), expected)


def test_a_model_without_cover_asks_for_a_background(booster):
    model = TreeModel(replace(import_model(booster), cover=None))
    with pytest.raises(ValueError, match="pass background="):
        model.contributions(FRAME)
    assert_adds_up(model, FRAME, model.contributions(FRAME, FRAME))


@pytest.mark.parametrize(
    ("background", "message"), [(FRAME[:0], "no rows"), (FRAME[["a", "b"]], "lacks .*'town'")]
)
def test_an_error_says_that_it_is_the_backgrounds(booster, background, message):
    with pytest.raises(ValueError, match=f"in background: .*{message}"):
        TreeModel.from_model(booster).contributions(FRAME, background)


def many(rows):
    return np.broadcast_to(GAPS[:1], (rows, 5))


def test_a_result_too_large_is_refused_before_the_work():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with pytest.raises(MemoryError, match=r"needs .* GB.* rows at a time"):
        TreeModel.from_model(train_xgboost()).interactions(many(memory // (4 * 36) + 1))


def test_memory_beyond_the_result_does_not_grow_with_rows(monkeypatch):
    monkeypatch.setattr(matrix, "CELLS_AT_ONCE", 20_000)
    model, extra = TreeModel.from_model(train_catboost(**CATBOOST["combinations"])[0]), []
    for X in (pd.concat([FRAME] * 10), pd.concat([FRAME] * 100)):
        tracemalloc.start()
        extra += [-model.contributions(X).nbytes + tracemalloc.get_traced_memory()[1]]
        tracemalloc.stop()
    assert extra[1] < 1.5 * extra[0]


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("background", [None, GAPS], ids=["cover", "background"])
def test_a_long_call_shows_progress_and_stops_at_ctrl_c(n_jobs, background, monkeypatch, capsys):
    """All rows are one call of the kernel. Ctrl-C comes from a thread, which needs the GIL."""
    model = TreeModel.from_model(train_xgboost(rounds=60, max_depth=9, eta=0.01), n_jobs=n_jobs)
    before, shares, show = model.contributions(GAPS, background), [], long_calls.Progress.show

    def interrupting(bar, share):
        show(bar, share)
        shares.append(share)
        if len(shares) == 1:
            threading.Timer(0.01, _thread.interrupt_main).start()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(matrix, "CELLS_AT_ONCE", 2**30)
        patch.setattr(long_calls, "QUIET_SECONDS", 0)
        patch.setattr(long_calls.Progress, "show", interrupting)
        model.contributions(many(5_000_000), background)
    assert max(shares) < 1
    assert "contributions: " in capsys.readouterr().err
    assert np.array_equal(model.contributions(GAPS, background), before)
    assert not capsys.readouterr().err


def test_explain_has_the_tables_names_and_labels():
    X = FRAME.rename(columns={"town": "home town"})
    labels = np.array(["low", "mid", "top"])[CLASSES]
    model = TreeModel.from_model(lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(X, labels))
    found, values = model.explain(X[X.columns[::-1]].assign(other=1)), model.contributions(X)
    assert list(found.feature_names) == list(X)
    assert list(found.output_names) == ["low", "mid", "top"]
    assert list(found.data[:, 1]) == list(X["home town"])
    np.testing.assert_array_equal(found.data[:, 0].astype(float), X["a"])
    close(found[:, :, "mid"].values, values[:, 1, :-1])
    close(found.base_values, values[:, :, -1])


def test_only_explain_needs_shap(monkeypatch):
    monkeypatch.setitem(sys.modules, "shap", None)
    model = TreeModel.from_model(train_xgboost())
    assert model.contributions(GAPS).shape == (300, 6)
    with pytest.raises(ModuleNotFoundError, match="pip install shap"):
        model.explain(GAPS)
