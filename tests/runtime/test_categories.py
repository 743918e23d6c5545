"""Labels never reach the wrong column, and a frame's own codes are never trusted."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from deeptlf_runtime import TreeModel
from tests.runtime.shops import LIBRARIES, TOWNS, assert_close, fitted, table, unfitted

X, y = table()
LABELS = {"town": TOWNS, "chain": range(101, 113)}
CODES = X.assign(town=X.town.cat.codes, chain=X.chain.cat.codes)
RECORDS = X.to_dict("records")


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
@pytest.mark.parametrize("named", [True, False])
def test_a_model_without_labels_needs_them_given(library, named):
    codes = CODES if named else CODES.to_numpy()
    if library == "xgboost":
        booster = unfitted(library, feature_types=list("qcqc")).fit(codes, y)
    else:
        booster = unfitted(library).fit(codes, y, categorical_feature=[1, 3])
    expected, model = booster.predict(codes), TreeModel.from_model(booster)
    assert_close(model.predict(CODES), expected)
    for rows in (X, X.astype({"town": str, "chain": int}), *[RECORDS] * named):
        with pytest.raises(ValueError, match=r"categories=\{('town'|1)"):
            model.predict(rows)
    given = LABELS if named else {1: np.array(TOWNS), 3: X.chain.cat.categories}
    model = TreeModel.from_model(booster, categories=given)
    few = X[X.town == "Rome"].astype({"town": str}).astype({"town": "category"})
    assert_close(model.predict(few), expected[few.index])
    assert_close(model.predict(CODES.to_numpy()), expected)
    if named:
        assert_close(model.predict(RECORDS), expected)


def test_lightgbms_lists_go_to_the_frames_categories_where_counts_differ():
    ranked = X.assign(town=X.town.cat.as_ordered())
    booster = unfitted("lightgbm").fit(ranked, y)
    expected, model = booster.predict(ranked), TreeModel.from_model(booster)
    assert model.categories_ is None
    assert_close(model.predict(ranked.iloc[:, ::-1]), expected)
    assert_close(model.predict(CODES.to_numpy()), expected)
    for rows in (RECORDS, X.astype({"town": str}), X.astype({"chain": int}), CODES):
        with pytest.raises(ValueError, match=r"without their columns.*categories="):
            model.predict(rows)
    with pytest.raises(ValueError, match="none of the lists"):
        model.set_categories({"town": sorted(TOWNS)})
    assert_close(model.set_categories({"town": TOWNS}).predict(X.astype({"town": str})), expected)
    assert_close(model.set_categories(LABELS).predict(RECORDS), expected)


def test_lightgbms_list_is_not_given_to_an_integer_column_that_it_split_as_a_category():
    frame = X[["staff"]].assign(grade=pd.Categorical(X.chain.cat.codes + 1, ordered=True))
    booster = unfitted("lightgbm").fit(frame, y, categorical_feature=["staff"])
    model = TreeModel.from_model(booster)
    assert_close(model.predict(frame), booster.predict(frame))
    with pytest.raises(ValueError, match="categories="):
        model.predict(frame.to_dict("records"))
    model.set_categories({"grade": range(1, 13)})
    assert_close(model.predict(frame.to_dict("records")), booster.predict(frame))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_labels_that_are_numbers(library):
    model = TreeModel.from_model(fitted(library), unseen="missing")
    database = X.astype({"chain": int}).assign(staff=list(map(Decimal, X.staff.tolist())))
    assert_close(model.predict(database), fitted(library).predict(X))
    with pytest.raises(ValueError, match=r"chain.*labels or its codes"):
        model.predict(CODES)
    with pytest.raises(ValueError, match=r"chain.*'1...*labels are numbers"):
        model.predict(X.astype({"chain": str}))
    with pytest.raises(ValueError, match=r"town.*labels are text"):
        model.predict(RECORDS[0] | {"town": 1})
    with pytest.raises(ValueError, match=r"staff.*stores no labels"):
        model.predict(X.astype({"staff": "category"}))


def test_scikit_learn_fitted_on_codes_takes_their_labels():
    booster = unfitted("histogram", categorical_features=list(LABELS)).fit(CODES, y)
    model = TreeModel.from_model(booster, categories=LABELS)
    for rows in (X, RECORDS, CODES.to_numpy()):
        assert_close(model.predict(rows), booster.predict(CODES))
    own = TreeModel.from_model(fitted("histogram"), categories={"chain": range(100, 120)})
    assert_close(own.predict(X), fitted("histogram").predict(X))
    with pytest.raises(ValueError, match="the model stores"):
        own.set_categories({"chain": TOWNS})


@pytest.mark.parametrize("one_hot_max_size", [2, 20])
def test_catboost_refuses_labels_that_it_was_not_fitted_on(one_hot_max_size):
    booster = unfitted("catboost", one_hot_max_size=one_hot_max_size).fit(CODES, y)
    for key, labels in LABELS.items():
        with pytest.raises(ValueError, match=f"{key}.*fitted on codes"):
            TreeModel.from_model(booster, categories={key: labels})
    model = TreeModel.from_model(booster, categories={"town": range(5), "chain": range(12)})
    assert_close(model.predict(CODES), booster.predict(CODES))


def test_lightgbms_list_for_a_column_of_gaps_can_be_given():
    frame = X.assign(void=pd.Categorical([None] * len(X)))
    booster = unfitted("lightgbm").fit(frame, y)
    model = TreeModel.from_model(booster, categories=LABELS | {"void": []})
    assert_close(model.predict(frame.to_dict("records")), booster.predict(frame))


@pytest.mark.parametrize("ordered", [False, True])
def test_text_labels_that_came_back_as_numbers_are_not_read_as_codes(ordered):
    staff = X.staff % 8 + 1
    frame = X[["floor area"]].assign(staff=pd.Categorical(staff.astype(str), ordered=ordered))
    model = TreeModel.from_model(unfitted("lightgbm").fit(frame, y))
    with pytest.raises(ValueError, match=r"labels are text|without their columns"):
        model.predict(frame.assign(staff=staff)[staff < 8])


@pytest.mark.parametrize("cell", [5, True, date(2020, 1, 2), pd.Timestamp(0), ("Rome",)], ids=str)
def test_a_label_of_another_type_is_not_just_unseen(cell):
    model = TreeModel.from_model(fitted("lightgbm"))
    for rows in (RECORDS[0] | {"town": cell}, X[:1].assign(town=[cell])):
        with pytest.raises(ValueError, match=r"town.*labels are text"):
            model.predict(rows)


def test_fractions_are_labels_and_never_codes():
    frame = X.assign(staff=pd.Categorical(X.staff / 10))
    booster = unfitted("lightgbm").fit(frame, y)
    found = TreeModel.from_model(booster).predict(frame.astype({"staff": float}))
    assert_close(found, booster.predict(frame))


def test_nan_in_a_record_is_a_gap_where_none_is_a_label():
    def towns(cells):
        return X.assign(town=pd.Series(cells, dtype=object))

    frame = towns([None if town == "Rome" else town for town in X.town])
    booster = unfitted("histogram", categorical_features=list(LABELS)).fit(frame, y)
    for cell in (None, np.nan):
        found = TreeModel.from_model(booster).predict([r | {"town": cell} for r in RECORDS])
        assert_close(found, booster.predict(towns([cell] * len(X))))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("key", "label"), [("town", "Nice"), ("chain", 999)])
def test_unseen_labels(library, key, label):
    booster, record = fitted(library), RECORDS[0] | {key: label}
    frame = pd.DataFrame([record]).astype({"town": "category", "chain": "category"})
    gap = X[:1].assign(**{key: X[key][:1].where([False])})
    expected = booster.predict(frame if library == "catboost" else gap)
    usual, lenient = TreeModel.from_model(booster), TreeModel.from_model(booster, unseen="missing")
    strict = TreeModel.from_model(booster, unseen="error")
    for rows in (record, frame):
        assert_close(lenient.predict(rows), expected)
        for model in (strict, usual):
            if model is usual and library != "xgboost":
                assert_close(model.predict(rows), expected)
                continue
            with pytest.raises(ValueError, match=f"{key}.*{label}"):
                model.predict(rows)
    declared = X.assign(**{key: X[key].cat.add_categories([label])})
    for rows in (declared, RECORDS):
        assert_close(strict.predict(rows), booster.predict(X))


def test_catboost_cannot_tell_an_unseen_label_from_one_hot_tests_alone():
    booster = unfitted("catboost", one_hot_max_size=20).fit(X, y)
    with pytest.raises(ValueError, match="categories="):
        TreeModel.from_model(booster, unseen="error")
    model = TreeModel.from_model(booster, unseen="error", categories=LABELS)
    assert_close(model.predict(X.astype({"chain": str})), booster.predict(X))
    with pytest.raises(ValueError, match=r"town.*Nice"):
        model.predict(RECORDS[0] | {"town": "Nice"})
    with pytest.raises(ValueError, match=r"town.*a gap"):
        model.predict(RECORDS[0] | {"town": None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": [TOWNS]}, "must be a dict"),
        ({"categories": {"city": TOWNS}}, "'city'.*'town'"),
        ({"categories": {9: TOWNS}}, "key 9"),
        ({"categories": {"town": set(TOWNS)}}, "training order"),
        ({"categories": {"town": "Oslo"}}, "training order"),
        ({"categories": {"town": ["Oslo", "Oslo"]}}, "once"),
        ({"categories": {"town": ["Oslo", None]}}, "no gap"),
        ({"categories": {"town": sorted(TOWNS)}}, "the model stores"),
        ({"unseen": "ignore"}, "unseen must be"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TreeModel.from_model(fitted("xgboost"), **options)
