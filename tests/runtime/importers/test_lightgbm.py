import re

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from deeptlf_runtime import TreeModel
from deeptlf_runtime.importers import import_model
from tests.runtime.importers import probes
from tests.runtime.importers.probes import assert_agrees, import_file, plain_table, wrap

lgb = pytest.importorskip("lightgbm")
pd = pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
SMALL = {
    "n_estimators": 3,
    "num_leaves": 7,
    "min_child_samples": 2,
    "min_data_in_bin": 1,
    "min_data_per_group": 1,
    "cat_smooth": 0,
    "n_jobs": 1,
    "verbose": -1,
}
VARIANTS = {
    "nan": {},
    "none": {"use_missing": False},
    "zero": {"zero_as_missing": True},
    "dart": {"boosting_type": "dart", "drop_rate": 0.9, "skip_drop": 0},
    "rf": {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1},
}


def check(model, X, served=None):
    leaves, margin = model.predict(X, pred_leaf=True), model.predict(X, raw_score=True)
    assert_agrees(served or wrap(model), X, leaves, margin)


@pytest.mark.parametrize("categories", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
@probes.examples(6)
@given(data=st.data(), n_classes=st.sampled_from([3, 0, 2]))
def test_routes_as_lightgbm_does(variant, categories, data, n_classes):
    X, y = data.draw(probes.tables(categories=categories))
    model = (lgb.LGBMClassifier if n_classes else lgb.LGBMRegressor)(**SMALL, **VARIANTS[variant])
    y = probes.classes(y, n_classes) if n_classes else y
    model.fit(X, y, categorical_feature=[1] if categories else "auto")
    served = wrap(model)
    for rows in probes.precisions(probes.probe(model, X)):
        check(model, rows, served)
        check(model.booster_, scipy.sparse.csr_matrix(rows), served)


def test_linear_trees_route_but_have_no_margin():
    X, y = plain_table()
    model = lgb.LGBMRegressor(linear_tree=True, **SMALL).fit(X, y)
    served = wrap(model)
    rows = probes.probe(model, X)
    assert_agrees(served, rows, model.predict(rows, pred_leaf=True))
    with pytest.raises(ValueError, match="linear leaves"):
        TreeModel.from_model(model)


def test_integers_are_rounded_in_an_array_but_not_in_a_frame():
    stamps = 1_700_000_000 + np.arange(200)[:, None]
    model = lgb.LGBMRegressor(**SMALL).fit(stamps.astype(float), np.arange(200) > 90)
    for rows in (stamps, stamps.astype(object), pd.DataFrame(stamps, dtype="int32")):
        check(model.booster_, rows)
    check(model, stamps.astype(object))
    assert (
        wrap(model).predict_leaves(stamps) != wrap(model).predict_leaves(pd.DataFrame(stamps))
    ).any()


def test_early_stopping_and_files(tmp_path):
    X, y = plain_table()
    booster = lgb.train(
        {"learning_rate": 1, "verbose": -1, "early_stopping_round": 3, "min_data": 2},
        lgb.Dataset(X, y),
        valid_sets=[lgb.Dataset(*plain_table(1))],
        keep_training_booster=True,
    )
    assert probes.n_trees(import_model(booster)) == booster.best_iteration < booster.num_trees()
    assert (
        probes.n_trees(import_model(booster, n_rounds=booster.num_trees())) == booster.num_trees()
    )
    check(booster, X)
    path = tmp_path / "model.txt"
    booster.save_model(path)
    probes.assert_same_ensemble(import_file(path), import_model(booster))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    probes.assert_same_ensemble(import_file(path), import_model(booster))


def test_model_stored_without_its_parameters():
    model, frame = labelled()
    text = re.sub(r"(?s)\nparameters:.*end of parameters", "", model.booster_.model_to_string())
    check(lgb.Booster(model_str=text), frame)


def test_tree_without_a_split():
    X, y = plain_table()
    model = lgb.LGBMRegressor(**SMALL | {"min_child_samples": 100}).fit(X, y + 5)
    assert not len(import_model(model).trees.feature)
    check(model, X)


def labelled():
    X, y = plain_table()
    frame = pd.DataFrame(
        {
            "grade": pd.cut(X[:, 1], 4, labels=["low", "fair", "good", "top"]),
            "floor area": X[:, 0],
            "city": pd.Categorical.from_codes(np.arange(len(X)) % 5 - 1, ["Ulm", "Köln", "A", "B"]),
            "zone": pd.Categorical(np.arange(len(X)) % 3 * 10),
        }
    )
    y = y + 3 * (frame.city == "Köln") + 3 * (frame.zone == 10) + 2 * frame.grade.cat.codes
    return lgb.LGBMRegressor(**SMALL).fit(frame, y), frame


def test_labels_are_recoded_and_unseen_ones_are_missing():
    model, frame = labelled()
    check(model, frame)
    changed = frame.assign(
        grade=frame.grade.cat.reorder_categories(["top", "low", "good", "fair"]),
        city=frame.city.cat.rename_categories({"Ulm": "Paris"}),
        zone=pd.Categorical(np.arange(len(frame)) % 4 * 10 + 10),
    )
    check(model, changed)
    pl = pytest.importorskip("polars")
    table = pl.from_pandas(frame.astype({"zone": int}).drop(columns="zone"))
    model.fit(frame.drop(columns="zone"), frame.city == "Köln")
    expected = model.predict(frame.drop(columns="zone"), pred_leaf=True)
    assert_agrees(wrap(model), table, expected)


def test_frames_that_lightgbm_would_misread():
    model, frame = labelled()
    with pytest.raises(ValueError, match="3 lists of labels"):
        wrap(model).predict(frame.astype({"zone": int}))
    shuffled = frame[["city", "floor area", "grade", "zone"]]
    assert_agrees(wrap(model), shuffled, model.predict(frame, pred_leaf=True))


@pytest.mark.parametrize(
    ("size", "last"), [(None, np.nan), (None, "y"), (1.0, np.nan), (1.0, None)]
)
def test_a_row_whose_gaps_have_no_type_keeps_its_labels(size, last):
    rng = np.random.default_rng(0)
    kinds = {"first": pd.CategoricalDtype(["a", "b"]), "last": pd.CategoricalDtype(["x", "y"])}
    labels = {name: rng.choice(kind.categories, 100) for name, kind in kinds.items()}
    frame = pd.DataFrame({"size": rng.normal(size=100), **labels}).astype(kinds)
    y = frame["size"] + 4 * (frame["first"] == "a") + 2 * (frame["last"] == "x")
    model = lgb.LGBMRegressor(**SMALL).fit(frame, y)
    for first in "ab":
        row = pd.DataFrame([{"size": size, "first": first, "last": last}])
        expected = model.predict(row.astype({"size": float, **kinds}), pred_leaf=True)
        np.testing.assert_array_equal(wrap(model).predict_leaves(row), expected)


def test_polars_keeps_float64():
    pl = pytest.importorskip("polars")
    table = pl.DataFrame({"at": 1_700_000_000 + np.arange(200), "gap": [None, 1.5] * 100})
    y = (np.arange(200) > 90) + np.arange(200) % 2
    check(lgb.LGBMRegressor(**SMALL).fit(table.to_pandas(), y), table)


def test_unfitted():
    with pytest.raises(ValueError, match="LGBMClassifier is not fitted"):
        import_model(lgb.LGBMClassifier())


@pytest.mark.parametrize("labels", ["", "\npandas_categorical:null\n"])
def test_files_from_version_two(tmp_path, labels):
    X, y = plain_table()
    booster = lgb.LGBMClassifier(**SMALL).fit(X, probes.classes(y, 3)).booster_
    trees = booster.model_to_string().partition("end of trees")[0]
    trees = re.sub("(num_tree_per_iteration|tree_sizes|is_linear)=.*\n", "", trees)
    (tmp_path / "old").write_text(f"{trees}\nfeature importances:\nColumn_0=9\n{labels}")
    probes.assert_same_ensemble(import_file(tmp_path / "old"), import_model(booster))
    check(lgb.Booster(model_file=tmp_path / "old"), X, wrap(booster))


def test_labels_are_not_given_to_a_column_that_may_not_own_them():
    rng = np.random.default_rng(0)
    size = pd.Categorical.from_codes(rng.integers(0, 4, 200), ["S", "M", "L", "XL"], ordered=True)
    frame = pd.DataFrame({"size": size, "shop": rng.integers(0, 4, 200)})
    model = lgb.LGBMRegressor(**SMALL).fit(frame, frame.shop % 2, categorical_feature=["shop"])
    check(model, frame)
    records, served = frame.to_dict("records"), wrap(model)
    with pytest.raises(ValueError, match="size"):
        served.predict(records)
    served.set_categories({"size": size.categories})
    assert list(served.categories_) == ["size"]
    np.testing.assert_allclose(served.predict(records), model.predict(frame))

    # Numbers in the wrong column would not show.
    for unused in ([], [5], [5, 6, 7, 8]):
        frame["size"] = size.rename_categories([1, 2, 3, 4]).add_categories(unused)
        model.fit(frame, frame.shop % 2, categorical_feature=["shop"])
        assert wrap(model).categories_ is None
        check(model, frame)


def test_names_with_tabs():
    X, y = plain_table()
    frame = pd.DataFrame(X, columns=["\ta", "b c", "d\t"])
    check(lgb.LGBMRegressor(**SMALL).fit(frame, y), frame)
