"""CatBoost's one-hot and target-statistic splits, against CatBoost."""

import json
import pickle

import numpy as np
import pytest
import scipy.sparse

from deeptlf_runtime import TreeModel
from deeptlf_runtime._native import label_hash
from deeptlf_runtime.derived import KINDS, Reads
from deeptlf_runtime.importers import import_model
from tests.runtime.importers import probes
from tests.runtime.importers.probes import assert_agrees, wrap
from tests.runtime.importers.test_catboost import POLICIES, SMALL, cb, check, check_files, pd

LABELLED = ["city", "shop", "flag"]


def table(seed=0, levels=6, rows=500):
    """Labels matter in pairs and with a number, so that CatBoost combines them."""
    rng = np.random.default_rng(seed)
    city, shop, flag = rng.integers(0, [levels, levels, levels // 3], (rows, 3)).T
    a = np.where(rng.random(rows) < 0.1, np.nan, rng.integers(0, 3, rows))
    names = [f"Zürich {'x' * 19 * c}" for c in city]
    frame = pd.DataFrame({"city": names, "a": a, "shop": shop - 2, "flag": flag})
    y = (city + shop) % 3 + 2.0 * (city % 2 == flag) + 3 * ((a > 0) == shop % 2) + 2 * flag
    return frame, y + rng.normal(size=rows) / 4


def fit(kind=None, target=lambda y: y, **params):
    frame, y = table()
    params = SMALL | {"iterations": 12, "depth": 5, "learning_rate": 0.3} | params
    return (kind or cb.CatBoostRegressor)(cat_features=LABELLED, **params).fit(frame, target(y))


@pytest.fixture(scope="module")
def model():
    # Fewer than 200 iterations get no combinations unless they are asked for.
    return fit(iterations=30, max_ctr_complexity=3, nan_mode="Max")


ROWS = table(1, levels=9)[0]  # with labels, and pairs of them, that training did not have


def test_hash_of_every_length(tmp_path):
    rng = np.random.default_rng(0)
    labels = ["".join(rng.choice(list("abcé"), size)) for size in range(200)]
    labels += ["a" * size for size in range(200)]
    pool = cb.Pool([[label] for label in labels], np.arange(400), cat_features=[0])
    cb.CatBoostRegressor(**SMALL).fit(pool).save_model(str(tmp_path / "m"), "json", pool=pool)
    stored = json.loads((tmp_path / "m").read_bytes())["features_info"]["cat_features_hash"]
    expected = {entry["value"]: entry["hash"] for entry in stored}
    assert {label: label_hash(label.encode()) % 2**32 for label in labels} == expected


def test_combinations_of_labels_and_tests(tmp_path, model):
    derived = import_model(model).rules.derived
    assert set(derived.parts[:, 1]) == {Reads.LABEL, Reads.LABEL_IS, Reads.ABOVE_OR_MISSING}
    assert np.count_nonzero(derived.table_parts, axis=1).max() >= 3
    check(model, ROWS)
    check(model, ROWS[:1])
    check_files(model, tmp_path)
    assert wrap(model).predict_leaves(ROWS[:0]).shape == (0, 30)
    assert_agrees(wrap(model, n_rounds=2), ROWS, model.calc_leaf_indexes(ROWS, ntree_end=2))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("one_hot", [0, 2, 255])
def test_classes_and_tree_shapes(tmp_path, policy, one_hot):
    params = {"grow_policy": policy, "one_hot_max_size": one_hot, "iterations": 4}
    model = fit(cb.CatBoostClassifier, lambda y: probes.classes(y, 4), **params)
    check(model, ROWS)
    check_files(model, tmp_path)


@pytest.mark.parametrize(
    "statistic",
    [
        "Borders:TargetBorderCount=3:Prior=0.3",
        "Buckets:TargetBorderCount=3:Prior=-1:Prior=2",
        "Buckets",
        "BinarizedTargetMeanValue:TargetBorderCount=7",
        "Counter:CtrBorderCount=200",
    ],
)
def test_each_kind_of_statistic(tmp_path, statistic):
    model = fit(simple_ctr=[statistic], combinations_ctr=[statistic], max_ctr_complexity=2)
    kinds = import_model(model).rules.derived.table_kind
    assert KINDS.index(statistic.partition(":")[0]) in kinds
    check(model, ROWS)
    check_files(model, tmp_path)


def test_edited_models(model):
    other = cb.CatBoostRegressor(cat_features=LABELLED, nan_mode="Max", **SMALL).fit(*table(2))
    summed = cb.sum_models([model, other], [0.3, 2])
    check(summed, ROWS)
    assert import_model(summed).margin.link.name == "identity"
    summed.shrink(1)
    summed.drop_unused_features()
    pool = cb.Pool(ROWS, cat_features=LABELLED)
    assert_agrees(wrap(summed), ROWS, summed.calc_leaf_indexes(pool), summed.predict(pool))


def test_tables_of_a_dropped_column_are_left_unread(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"noise": rng.integers(5, size=300), "a": rng.integers(5, size=300)})
    model = cb.CatBoostRegressor(cat_features=[0, 1], **SMALL | {"iterations": 60, "depth": 2})
    model.fit(X, 9.0 * (X.a == 1) + rng.normal(size=300))
    assert model.feature_importances_[0] > 0
    model.shrink(1)
    model.drop_unused_features()
    assert "noise" not in model.feature_names_
    np.testing.assert_allclose(wrap(model).predict(X), model.predict(X))


def test_json_that_may_have_lost_tables_is_refused(tmp_path, model):
    both = fit(loss_function="MultiRMSE", target=lambda y: np.stack([y, y % 2], axis=1))
    cuts = fit(simple_ctr=["Borders:Prior=0", "Borders:TargetBorderCount=3:Prior=1"])
    summed = cb.sum_models([model, fit(target=np.cos, nan_mode="Max")], [1, 1], "KeepAllTables")
    for refused in (both, cuts):
        check(refused, ROWS)
    for refused in (both, cuts, summed):
        refused.save_model(str(tmp_path / "model"), format="json")
        with pytest.raises(ValueError, match=r"Save the model as \.cbm"):
            TreeModel.from_file(tmp_path / "model")
    both.get_metadata()["params"] = "{}"
    both.save_model(str(tmp_path / "model"), format="json")
    with pytest.raises(ValueError, match=r"Save the model as \.cbm"):
        TreeModel.from_file(tmp_path / "model")


def test_every_container(model):
    pl = pytest.importorskip("polars")
    leaves, served = model.calc_leaf_indexes(ROWS), wrap(model)
    for rows in (
        ROWS.iloc[:, ::-1].assign(extra="?"),
        ROWS.astype({"city": "category", "shop": "category", "flag": "UInt8"}),
        ROWS.astype({"shop": str, "city": object}),
        ROWS.assign(city=ROWS.city.str.encode("utf-8")),
        ROWS.to_numpy(),
        ROWS.to_numpy().tolist(),
        pl.from_pandas(ROWS).cast({"city": pl.Categorical}),
    ):
        assert_agrees(served, rows, leaves)
    check(model, ROWS.assign(flag=ROWS.flag > 0))
    check(model, [[3, 0.5, 1, 0], [3, 1.5, 2, 1]])
    integers = np.random.default_rng(0).integers(0, 3, (30, 4))
    check(model, integers)
    check(model, scipy.sparse.csr_matrix(integers))


@pytest.mark.parametrize("cell", [None, np.nan, 1.0])
def test_gaps_and_floats_are_refused_as_catboost_refuses_them(model, cell):
    with pytest.raises(ValueError, match=r"column 'shop' holds .* only text and integers"):
        wrap(model).predict_leaves(ROWS.assign(shop=cell))


@pytest.mark.parametrize("missing", [0, 1])
def test_missing_applies_to_numbers_and_not_to_derived_columns(model, missing):
    leaves = model.calc_leaf_indexes(ROWS.assign(a=ROWS.a.replace(missing, np.nan)))
    assert_agrees(wrap(model, missing=missing), ROWS, leaves)


def test_stored_without_catboost(model):
    data = pickle.dumps(wrap(model))
    assert b"catboost.core" not in data
    check(model, ROWS, pickle.loads(data))
