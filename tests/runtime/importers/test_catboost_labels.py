"""CatBoost's one-hot and target-statistic splits, against CatBoost."""

import json
import pickle

import numpy as np
import pytest
import scipy.sparse

from deeptlf_kernels import DeepTLFRegressor, SoftForest, TreeDrivenEncoder, load
from deeptlf_runtime.derived import KINDS, Reads
from deeptlf_runtime.importers import import_model
from deeptlf_runtime.label_hash import label_hash
from deeptlf_runtime.rules import InputRules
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
    assert wrap(model).apply(ROWS[:0]).shape == (0, 30)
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


def test_every_container(model):
    pl = pytest.importorskip("polars")
    leaves, encoder = model.calc_leaf_indexes(ROWS), wrap(model)
    for rows in (
        ROWS.iloc[:, ::-1].assign(extra="?"),
        ROWS.astype({"city": "category", "shop": "category", "flag": "UInt8"}),
        ROWS.astype({"shop": str, "city": object}),
        ROWS.assign(city=ROWS.city.str.encode("utf-8")),
        ROWS.to_numpy(),
        ROWS.to_numpy().tolist(),
        pl.from_pandas(ROWS).cast({"city": pl.Categorical}),
    ):
        assert_agrees(encoder, rows, leaves)
    check(model, ROWS.assign(flag=ROWS.flag > 0))
    check(model, [[3, 0.5, 1, 0], [3, 1.5, 2, 1]])
    integers = np.random.default_rng(0).integers(0, 3, (30, 4))
    check(model, integers)
    check(model, scipy.sparse.csr_matrix(integers))


@pytest.mark.parametrize("cell", [None, np.nan, 1.0])
def test_gaps_and_floats_are_refused_as_catboost_refuses_them(model, cell):
    with pytest.raises(ValueError, match=r"column 'shop' holds .* only text and integers"):
        wrap(model).apply(ROWS.assign(shop=cell))


@pytest.mark.parametrize("missing", [0, 1])
def test_missing_applies_to_numbers_and_not_to_derived_columns(model, missing):
    leaves = model.calc_leaf_indexes(ROWS.assign(a=ROWS.a.replace(missing, np.nan)))
    assert_agrees(wrap(model, missing=missing), ROWS, leaves)


def test_rules_name_what_they_combine(model):
    names = " ".join(wrap(model).get_feature_names_out())
    assert "Borders(city & shop; prior 0.5/1) > " in names
    assert f"(flag is #{label_hash(b'0') % 2**32:08x}) > 0.5" in names


def test_stored_without_catboost(tmp_path, model):
    model.save_model(str(tmp_path / "model"))
    data = pickle.dumps(TreeDrivenEncoder.from_file(tmp_path / "model"))
    assert b"catboost.core" not in data
    check(model, ROWS, pickle.loads(data))
    rules = import_model(model).rules
    stored = json.loads(json.dumps(rules.to_json()))
    assert InputRules.from_json(stored) == rules
    stored["derived"]["counts"] = {"shape": [1], "base64": "AAAAAA=="}
    with pytest.raises(ValueError, match="inconsistent"):
        InputRules.from_json(stored)


def test_inside_the_modules_and_estimators(tmp_path, model):
    frame, y = table()
    x = wrap(model).to_tensor(ROWS)
    found = SoftForest.from_model(model, frame)(x, hard=True).detach()[:, 0]
    np.testing.assert_allclose(found, model.predict(ROWS), atol=1e-4)
    network = DeepTLFRegressor(estimator=wrap(model).estimator, n_networks=1, max_epochs=1)
    network.fit(frame, y).save(tmp_path / "network")
    assert network.n_features_in_ == 4
    np.testing.assert_array_equal(load(tmp_path / "network").predict(ROWS), network.predict(ROWS))
