"""`TreeModel` against each library's own `predict`, from every kind of input."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from deeptlf_runtime import TreeModel, _native, matrix
from tests.runtime.shops import BOOSTERS, LIBRARIES, TOWNS, assert_close, fitted, table, unfitted

X, y = table()
RECORD = {"floor area": 0.5, "town": "Rome", "staff": 3, "chain": 104}
every_library = pytest.mark.parametrize("library", LIBRARIES)


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request):
    usual = _native.instruction_set()
    _native.use_instruction_set(request.param)
    yield
    _native.use_instruction_set(usual)


def containers(frame):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    yield frame
    yield frame.iloc[:, ::-1].assign(note="free text", when=date(2020, 1, 1))
    yield frame.assign(town=frame.town.cat.reorder_categories(TOWNS[::-1]))
    yield frame.assign(town=frame.town.astype(str), chain=frame.chain.astype(int))
    yield frame.astype(object)
    yield frame.astype({"staff": "Int8", "floor area": "Float64", "town": "string"})
    yield pl.from_pandas(frame)
    yield pl.DataFrame(records)
    yield pa.table(frame)
    yield pa.concat_tables([pa.table(frame[:70]), pa.table(frame[70:])])
    yield pa.table(pl.concat([pl.from_pandas(frame[:70]), pl.from_pandas(frame[70:])]))
    for spare in ([None], ["x" * n for n in range(100)]):  # too awkward for Arrow to merge
        halves = [(frame[:70], TOWNS + spare), (frame[70:], TOWNS + [s and s + "y" for s in spare])]
        towns = [pa.DictionaryArray.from_arrays(h.town.cat.codes.values, own) for h, own in halves]
        yield pa.table(frame).set_column(1, "town", pa.chunked_array(towns))
    yield pa.RecordBatch.from_pylist(records)
    yield records
    yield tuple(records)
    yield [dict(reversed(r.items())) | {"id": [i]} for i, r in enumerate(records)]
    yield [r | {"staff": np.int16(r["staff"]), "town": np.str_(r["town"])} for r in records]
    yield [r | {"staff": Decimal(r["staff"])} for r in records]


@every_library
@pytest.mark.parametrize("cells_at_once", [matrix.CELLS_AT_ONCE, 5000])
def test_every_container_gives_the_librarys_prediction(library, cells_at_once, monkeypatch):
    model = TreeModel.from_model(fitted(library))
    expected = model.predict(X)
    assert_close(expected, fitted(library).predict(X))
    monkeypatch.setattr(matrix, "CELLS_AT_ONCE", cells_at_once)
    for rows in containers(X):
        np.testing.assert_array_equal(model.predict(rows), expected)
    np.testing.assert_array_equal(model.predict(X.iloc[7].to_dict()), expected[7:8])
    assert model.predict(X[:0]).shape == model.predict([]).shape == (0,)
    assert model.predict_leaves([]).shape == (0, 12)


def test_a_list_of_rows_keeps_its_precision():
    seconds = 1e9 + np.arange(400.0)[:, None]
    booster = unfitted("lightgbm").fit(seconds, y).booster_
    model, expected = TreeModel.from_model(booster), booster.predict(seconds)
    assert_close(model.predict(seconds.tolist()), expected)
    assert_close(model.predict([*seconds.tolist(), [None]])[:-1], expected)


@pytest.mark.parametrize(("rows", "hint"), [(X.iloc[0], "to_dict"), (X.to_dict("list"), "frame")])
def test_what_is_nearly_a_table_is_told_how_to_become_one(rows, hint):
    with pytest.raises((TypeError, ValueError), match=hint):
        TreeModel.from_model(fitted("xgboost")).predict(rows)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("n_labels", [6, 108, 110, 112, 300])
def test_a_row_does_not_depend_on_its_batch(library, n_labels, instruction_set):
    """A small set of categories is tested by a shuffle, and a large one by loads."""
    rng = np.random.default_rng(0)
    codes, numbers = rng.permutation(2100) % n_labels, rng.normal(size=2100)
    frame = pd.DataFrame({"code": pd.Categorical(codes), "number": numbers})
    booster = unfitted(library).fit(frame, rng.normal(size=n_labels)[codes] + numbers)
    model, rows = TreeModel.from_model(booster), np.column_stack([codes, numbers])
    rows[::9, 0], frame.loc[::9, "code"] = np.nan, np.nan
    whole = model.predict(frame)
    assert_close(whole, booster.predict(frame))
    for size in (1, 2, 7, 8, 16, 33, 64, 100, 129, 256, 257, 600):
        np.testing.assert_array_equal(model.predict(rows[-size:]), whole[-size:])
        np.testing.assert_array_equal(model.predict(np.asfortranarray(rows[:size])), whole[:size])


def test_catboosts_statistics_do_not_depend_on_the_batch():
    many, _ = table(20_000, seed=1)
    many["town"] = np.where(many.index % 3, many.town.astype(str), many.index.astype(str))
    model = TreeModel.from_model(fitted("catboost"), n_jobs=2)
    whole = model.predict(many)
    assert_close(whole, fitted("catboost").predict(many))
    for size in (1, 5, 300):
        np.testing.assert_array_equal(model.predict(many[:size]), whole[:size])


@pytest.mark.parametrize("library", BOOSTERS)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_base_margin_is_the_librarys_offset(library, n_classes, monkeypatch):
    labels = np.argsort(np.argsort(y)) * n_classes // len(y)
    booster = unfitted(library, "Classifier").fit(X, labels)
    shape = (len(X), 3) if n_classes == 3 else (len(X),)
    offset = np.random.default_rng(0).normal(size=shape)
    if library == "xgboost":
        expected = booster.predict(X, output_margin=True, base_margin=offset)
    elif library == "lightgbm":
        expected = booster.predict(X, raw_score=True) + offset
    else:
        pool = pytest.importorskip("catboost").Pool
        rows = pool(X, cat_features=["town", "chain"], baseline=offset.reshape(len(X), -1))
        expected = booster.predict(rows, prediction_type="RawFormulaVal")
    model, expected = TreeModel.from_model(booster), expected.reshape(len(X), -1)
    assert_close(model.predict_margin(X, offset), expected)
    assert_close(model.predict_margin(X.iloc[0].to_dict(), offset[:1].tolist()), expected[:1])
    assert_close(model.predict_margin(X, 0.5), model.predict_margin(X, np.full(shape, 0.5)))
    odds = np.exp(expected)
    chance = odds / odds.sum(1, keepdims=True) if n_classes == 3 else (odds / (1 + odds))[:, 0]
    monkeypatch.setattr(matrix, "CELLS_AT_ONCE", 5000)
    assert_close(model.predict(X, offset), chance)
    assert model.classes_.tolist() == list(range(n_classes))
    with pytest.raises(ValueError, match="shape"):  # the libraries flatten in different orders
        model.predict(X, np.zeros(3 * len(X)))


@pytest.mark.parametrize(
    ("offset", "message"),
    [([1, 2], "shape"), (np.nan, "gap"), ([None], "gap"), (["high"], "numbers")],
)
def test_a_bad_base_margin_is_refused(offset, message):
    with pytest.raises(ValueError, match=f"base_margin .*{message}"):
        TreeModel.from_model(fitted("xgboost")).predict(RECORD, offset)


@every_library
@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("staff", "many", "'many'"),
        ("staff", [1, 2], r"\[1, 2\]"),
        ("staff", date(2020, 1, 2), "2020"),
        ("staff", np.datetime64("2020-01-02", "ns"), "2020"),
        ("staff", 10**400, "10000"),
        ("town", {"name": "Rome"}, "Rome"),
        ("town", 1.5, "1.5"),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_bad_record_names_the_key_and_the_value(library, key, value, shown):
    model = TreeModel.from_model(fitted(library))
    for records in (RECORD | {key: value}, [RECORD, RECORD | {key: value}]):
        with pytest.raises((ValueError, TypeError), match=f"{key}.*{shown}"):
            model.predict(records)


@every_library
def test_an_absent_or_repeated_column_is_named(library):
    model, short = TreeModel.from_model(fitted(library)), dict(list(RECORD.items())[:3])
    for rows in (short, [RECORD, short], X.drop(columns="chain"), pd.concat([X, X.chain], axis=1)):
        with pytest.raises(ValueError, match="chain"):
            model.predict(rows)


def test_a_model_without_names_refuses_records():
    model = TreeModel.from_model(unfitted("xgboost").fit(np.eye(4), y[:4]))
    assert model.feature_names_in_ is model.categories_ is model.classes_ is None
    with pytest.raises(ValueError, match="no column names"):
        model.predict(RECORD)


def test_what_the_model_records():
    model = TreeModel.from_model(fitted("lightgbm"))
    assert model.feature_names_in_.tolist() == ["floor_area", "town", "staff", "chain"]
    assert (model.n_features_in_, model.objective_) == (4, "regression")
    assert model.categories_ == {"town": TOWNS, "chain": list(range(101, 113))}
    leaves = fitted("lightgbm").predict(X, pred_leaf=True)
    np.testing.assert_array_equal(model.predict_leaves(X), leaves)


def peak(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_sparse_matrix_is_never_dense(library):
    rng = np.random.default_rng(0)
    cells = np.repeat(np.arange(5000), 10), (rng.zipf(1.3, 50_000) * 7919) % 50_000
    words = scipy.sparse.csr_matrix((np.ones(50_000), cells), (5000, 50_000))
    booster = unfitted(library, max_depth=2).fit(words[:100], words[:100, 7919].toarray()[:, 0])
    model = TreeModel.from_model(booster)
    found, n_bytes = peak(lambda: model.predict(words))
    assert_close(found, booster.predict(words))
    assert np.ptp(found) > 0 and n_bytes < 100 * words.nnz
    np.testing.assert_array_equal(model.predict(words.tocsc()), found)


def test_the_workspace_does_not_grow_with_rows(monkeypatch):
    monkeypatch.setattr(matrix, "CELLS_AT_ONCE", 1 << 15)
    model, rows = TreeModel.from_model(fitted("lightgbm")), X.iloc[np.arange(200_000) % len(X)]
    found, n_bytes = peak(lambda: model.predict(rows))
    assert n_bytes < 1.4 * found.nbytes


@every_library
def test_threads_and_copies_give_the_same(library):
    model, many = TreeModel.from_model(fitted(library)), pd.concat([X] * 100)
    expected = model.predict(many)
    model.n_jobs = 3
    copies = [model, model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda each: each.predict(many), copies):
            np.testing.assert_array_equal(found, expected)
    assert copies[2].n_jobs == 3


@pytest.mark.parametrize("n_jobs", [0, 1.5, True, "all"])
def test_bad_n_jobs(n_jobs):
    with pytest.raises(ValueError, match="n_jobs"):
        TreeModel.from_model(fitted("xgboost"), n_jobs=n_jobs)
