import json
import pickle
import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from deeptlf_kernels import TreeDrivenEncoder, encode, unpack
from deeptlf_kernels.estimators import encoder as encoder_module
from deeptlf_runtime.importers import import_model
from deeptlf_runtime.matrix import to_matrix
from deeptlf_runtime.rules import restored
from tests.runtime.importers.probes import classes, plain_table

wrap = TreeDrivenEncoder.from_model

pd = pytest.importorskip("pandas")
xgb = pytest.importorskip("xgboost")


def forest(**settings):
    return RandomForestRegressor(
        **{"n_estimators": 3, "max_depth": 3, "random_state": 0} | settings
    )


def named_table():
    X, y = plain_table()
    return pd.DataFrame(X, columns=["a", "b", "c"]), y


@estimator_checks.parametrize_with_checks([TreeDrivenEncoder(), TreeDrivenEncoder(forest(), True)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
    ],
)
def test_feature_name_checks(check):
    getattr(estimator_checks, check)("TreeDrivenEncoder", TreeDrivenEncoder(forest()))


def test_bits_are_the_tests_of_the_forest():
    X, y = plain_table()
    encoder = TreeDrivenEncoder(forest()).fit(X, y)
    bits, trees = encoder.transform(X), encoder.forest_
    assert bits.dtype == np.uint8
    expected = X.astype(np.float32)[:, trees.feature] >= trees.threshold.numpy()
    np.testing.assert_array_equal(bits, expected)
    np.testing.assert_array_equal(bits, unpack(encode(encoder.to_tensor(X), trees), trees.n_nodes))
    assert encoder.transform(X[:0]).shape == (0, trees.n_nodes)


def test_unique_drops_repeats_and_keeps_the_trees():
    X, y = plain_table()
    model = xgb.XGBRegressor(n_estimators=20, max_depth=2, max_bin=4).fit(X, y)
    full, unique = wrap(model), wrap(model, unique=True)
    first = [" #" not in name for name in full.get_feature_names_out()]
    assert not all(first)
    np.testing.assert_array_equal(unique.transform(X), full.transform(X)[:, first])
    np.testing.assert_array_equal(unique.apply(X), model.apply(X))
    np.testing.assert_array_equal(unique.predict_margin(X), full.predict_margin(X))


def test_a_fitted_model_is_never_refitted():
    X, y = plain_table()
    booster = xgb.train({"max_depth": 2}, xgb.DMatrix(X, y), 5)
    encoder = wrap(booster)
    for same in (clone(encoder).fit(X, -y), pickle.loads(pickle.dumps(encoder))):
        np.testing.assert_array_equal(same.transform(X), encoder.transform(X))
    assert cross_val_score(make_pipeline(encoder, Ridge()), X, y, cv=2).min() > 0
    assert "Booster" in repr(encoder)
    with pytest.raises(ValueError, match="2 features"):
        clone(encoder).fit(X[:, :2])
    with pytest.raises(TypeError, match="from_model"):
        TreeDrivenEncoder(booster).fit(X, y)


def test_fit_parameters_reach_the_estimator():
    X, y = plain_table()
    weight = (X[:, 0] > 0) * 1.0
    encoder = TreeDrivenEncoder(forest()).fit(X, y, sample_weight=weight)
    np.testing.assert_array_equal(encoder.apply(X), forest().fit(X, y, weight).apply(X))


@pytest.mark.parametrize("method", ["transform", "apply", "predict_margin", "to_tensor"])
def test_unfitted(method):
    with pytest.raises(NotFittedError):
        getattr(TreeDrivenEncoder(), method)([[1.0]])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda X: X.drop(columns="b"), r"lacks columns.*\['b'\]"),
        (lambda X: X.rename(columns={"b": "B"}), r"\['b'\].*instead: \['B'\]"),
        (lambda X: X.to_numpy()[:, :2], "X has 2 features"),
        (lambda X: X.to_numpy()[0], "Reshape"),
        (lambda X: X.assign(b="tall"), "column 'b' must hold numbers.*tall"),
        (lambda X: X.assign(b=pd.Timestamp("2024-01-01")), "column 'b' must hold numbers"),
        (lambda X: xgb.DMatrix(X), "got a DMatrix"),
    ],
)
def test_bad_tables(change, cause):
    X, y = named_table()
    with pytest.raises((ValueError, TypeError), match=cause):
        wrap(forest().fit(X, y)).transform(change(X))


def test_every_container_gives_the_same_bits():
    pl = pytest.importorskip("polars")
    X, y = named_table()
    encoder = wrap(forest().fit(X, y))
    X = X.mask(X > 1)
    array = X.to_numpy()
    for same in [
        np.asfortranarray(array),
        array.astype(">f8"),
        array.tolist(),
        np.ma.masked_array(np.nan_to_num(array), np.isnan(array)),
        torch.tensor(array, requires_grad=True),
        X.astype("Float64"),
        X.astype("Float64").astype(object),
        X.astype("double[pyarrow]"),
        X.astype(pd.SparseDtype()),
        X.set_axis(X.index[::-1] * 0.5),
        pl.from_pandas(X),
        pl.from_pandas(X).to_arrow(),
    ]:
        np.testing.assert_array_equal(encoder.transform(same), encoder.transform(array))


def raw_table(n=200):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": rng.integers(36, 80, n) / 2,
            "city": rng.choice(np.array(["Köln", "Oslo", "Rome", None]), n),
            "plan": pd.Categorical(rng.choice([10, 20, 30], n)),
            "member": rng.random(n) < 0.5,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, n), "D"),
        }
    )
    y = 9 * (X.age >= 37.5) + 3 * (X.city == "Köln") + (X.plan == 20) + X.member
    return X, y + 2 * (X.joined >= "2020-02-15")


def test_default_estimator_takes_a_raw_table():
    X, y = raw_table()
    encoder = TreeDrivenEncoder().fit(X, y + 0.5)
    np.testing.assert_allclose(encoder.predict_margin(X), y + 0.5, atol=0.05)
    np.testing.assert_array_equal(
        encoder.apply(X), encoder.estimator_.apply(encoder.to_tensor(X).numpy())
    )
    unseen, gap = (encoder.transform(X.assign(city=city)) for city in ("Paris", None))
    np.testing.assert_array_equal(unseen, gap)
    names = {re.sub(r"( or missing)?( #\d+)?$", "", n) for n in encoder.get_feature_names_out()}
    assert {"age >= 37.5", "city in (Köln)", "plan in (20)", "joined >= 2020-02-15"} <= names
    pl = pytest.importorskip("polars")
    table = pl.from_pandas(X.astype({"plan": int}))
    np.testing.assert_array_equal(encoder.transform(table), encoder.transform(X))


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        (lambda y: np.where(y > 0, "yes", "no"), ()),
        (lambda y: pd.Series(classes(y, 3) * 10 + 5), (3,)),
        (lambda y: pd.Categorical(classes(y, 40)), (40,)),
        (lambda y: classes(y, 40).tolist(), ()),
        (lambda y: classes(y, 40).astype(str), (40,)),
        (lambda y: np.array(["1", "2", "unknown"])[classes(y, 3)], (3,)),
        (lambda y: np.stack([y, -y], axis=1), (2,)),
        (lambda y: y[:, None], ()),
    ],
)
def test_default_estimator_reads_the_task_from_y(target, shape):
    X, y = plain_table()
    assert TreeDrivenEncoder().fit(X, target(y)).predict_margin(X).shape == (len(X), *shape)


@pytest.mark.parametrize("missing", [0, -1, -999.9])
def test_default_estimator_finds_missing_among_the_users_numbers_only(missing):
    X, y = raw_table()
    X["stamp"] = np.where(y > 12, np.nan, 1.7e9 + np.arange(len(X)))
    X["small"] = np.where(y > 11, np.nan, X.age).astype(np.float32)
    marked = X.fillna({"stamp": missing, "small": np.float32(missing)}).drop(columns="member")
    X = X.drop(columns="member")
    encoder = TreeDrivenEncoder(missing=missing).fit(marked, y + 0.5)
    expected = TreeDrivenEncoder().fit(X, y + 0.5).transform(X)
    np.testing.assert_array_equal(encoder.transform(marked), expected)


def test_columns_are_found_by_name():
    pa = pytest.importorskip("pyarrow")
    X, y = named_table()
    batch = pa.RecordBatch.from_pandas(X[["c", "b", "a"]].assign(d=1))
    for encoder in (TreeDrivenEncoder().fit(X, y), TreeDrivenEncoder(forest()).fit(X, y)):
        np.testing.assert_array_equal(encoder.transform(batch), encoder.transform(X))


def test_its_own_fit_keeps_the_labels_that_xgboost_drops_or_cuts():
    X = pd.DataFrame({"town": pd.Categorical(["Köln", "Århus", "Łódź", "Zug"] * 10)})
    booster = xgb.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1)
    encoder = TreeDrivenEncoder(booster).fit(X, X.town == "Zug")
    assert encoder.to_tensor({"town": "Århus"}).item() == X.town.cat.codes[1]


def test_catboost_may_have_a_list_among_its_parameters():
    catboost = pytest.importorskip("catboost")
    model = catboost.CatBoostRegressor(
        iterations=2, ignored_features=[0], verbose=0, allow_writing_files=False
    )
    assert 0 not in TreeDrivenEncoder(model).fit(*plain_table()).forest_.feature
    assert not model.is_fitted()


def test_default_estimator_does_not_split_on_identifiers():
    X, y = named_table()
    encoder = TreeDrivenEncoder().fit(X.assign(id=[f"row {j}" for j in X.index]), y)
    assert set(encoder.forest_.feature.tolist()) == {0, 1, 2}


def test_default_estimator_refuses_a_bad_target():
    X, y = plain_table()
    with pytest.raises(ValueError, match=r"y contains NaN.*row 1"):
        TreeDrivenEncoder().fit(X, ["a", None] * 60)
    with pytest.raises(ValueError, match="120 rows, but y has 119"):
        TreeDrivenEncoder().fit(X, y[1:])
    with pytest.raises(ValueError, match="y must have a value for each row"):
        TreeDrivenEncoder().fit(X, "price")
    with pytest.raises(ValueError, match="takes no eval_set"):
        TreeDrivenEncoder().fit(X, y, eval_set=[(X, y)])


def test_default_estimator_leaves_numbers_as_they_are():
    X, y = plain_table()
    X = X + 2000
    X[y > 0.5, 1] = -1
    for table in (X, scipy.sparse.csr_array(X)):
        encoder = TreeDrivenEncoder(missing=-1).fit(table, y)
        model = xgb.XGBRegressor(missing=-1).fit(X, y)
        np.testing.assert_array_equal(encoder.apply(table), model.apply(X))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_pipeline_with_set_output(library):
    pytest.importorskip(library)
    X, y = raw_table()
    X.index += 1000
    pipeline = make_pipeline(TreeDrivenEncoder(unique=True), xgb.XGBRegressor(n_estimators=20))
    assert pipeline.set_output(transform=library).fit(X, y + 0.5).score(X, y + 0.5) > 0.99
    bits = pipeline[0].transform(X)
    assert list(bits.columns) == list(pipeline[:-1].get_feature_names_out())
    assert library == "polars" or bits.index.equals(X.index)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, scipy.sparse.csc_matrix])
def test_chunks_do_not_show(monkeypatch, container):
    X, y = plain_table()
    model = forest().fit(X, y)
    whole = wrap(model).transform(X)
    monkeypatch.setattr(encoder_module, "CHUNK_BYTES", 700)
    np.testing.assert_array_equal(wrap(model).transform(container(X)), whole)
    np.testing.assert_array_equal(wrap(model).apply(container(X)), model.apply(X))


@pytest.mark.parametrize("method", ["transform", "apply", "predict_margin"])
def test_memory_is_the_output_and_a_constant(method):
    X = scipy.sparse.random(
        20_000, 1000, density=0.001, format="csr", random_state=np.random.default_rng(0)
    )
    encoder = wrap(forest().fit(X[:500], np.arange(500)))
    tracemalloc.start()
    result = getattr(encoder, method)(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + encoder_module.CHUNK_BYTES


def test_input_rules_survive_json():
    X, y = raw_table()
    X = X.drop(columns="joined")
    model = HistGradientBoostingRegressor(max_iter=2, categorical_features=["city", "plan"])
    rules = import_model(model.fit(X, y)).rules
    loaded = restored(json.loads(json.dumps(rules.stored(), allow_nan=False)))
    assert loaded == rules
    np.testing.assert_array_equal(to_matrix(loaded, X), wrap(model).to_tensor(X))
    with pytest.raises(ValueError, match="out of range"):
        restored(rules.stored() | {"categorical": [9]})
