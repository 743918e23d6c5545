import datetime as dt
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from deeptlf_kernels.estimators.tables.schema import Schema

NAN = np.nan
DAYS = [dt.date(2024, 1, 1), dt.date(2024, 1, 2), dt.date(2024, 1, 4), None]
CELLS = {
    "n": [3, None, 1, 2],
    "text": ["b", "é", None, "b"],
    "flag": [True, False, None, True],
    "day": DAYS,
}
EXPECTED = [[3, 0, 1, -86400], [NAN, 1, 0, 0], [1, NAN, NAN, 172800], [2, 0, 1, NAN]]
FRAME = pd.DataFrame(CELLS)
FORMS = {
    "pandas": FRAME,
    "objects": FRAME.astype(object),
    "nullable": FRAME.convert_dtypes(),
    "arrow types": pa.table(CELLS).to_pandas(types_mapper=pd.ArrowDtype),
    "category": FRAME.astype({"text": pd.CategoricalDtype(["z", "é", "b"])}),
    "timestamps": FRAME.astype({"day": "datetime64[ns]", "n": "float32"}),
    "iso text": FRAME.assign(day=[day and day.isoformat() for day in DAYS]),
    "decimals": FRAME.assign(n=[n and Decimal(n) for n in CELLS["n"]]),
    "polars": pl.DataFrame(CELLS),
    "polars category": pl.DataFrame(CELLS).cast({"text": pl.Categorical}),
    "polars enum": pl.DataFrame(CELLS).cast({"text": pl.Enum(["é", "b"])}),
    "arrow": pa.table(CELLS),
    "arrow dictionary": pa.table({**CELLS, "text": pa.array(CELLS["text"]).dictionary_encode()}),
    "arrow batch": pa.record_batch(CELLS),
    "structured": FRAME.to_records(index=False),
    "records": pa.table(CELLS).to_pylist(),
    "wide integers": pl.DataFrame(CELLS).cast({"n": pl.Int128}),
    "numpy": FRAME.convert_dtypes().to_numpy(),
    "lists": [list(row) for row in zip(*CELLS.values(), strict=True)],
}


def column(values, **options):
    X = pd.DataFrame({"c": values})
    schema = Schema.fit(X, **options)
    return schema, schema.transform(X)[:, 0]


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("form", FORMS)
def test_every_container_gives_the_same_matrix(form):
    X = FORMS[form]
    assert_array_equal(Schema.fit(X).transform(X), np.float32(EXPECTED))
    fitted_on = FRAME if form == "records" else FORMS["lists"]
    assert_array_equal(Schema.fit(fitted_on).transform(X), np.float32(EXPECTED))


def test_masked_cells_are_gaps():
    X = np.ma.array([[1, 5], [2, 6], [3, 7]], mask=[[0, 0], [1, 0], [0, 0]])
    assert_array_equal(Schema.fit(X).transform(X), [[1, 5], [NAN, 6], [3, 7]])


def test_schema_survives_json_and_shows_values():
    schema = Schema.fit(FRAME)
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema
    shown = [c.show(v) for c, v in zip(schema.columns, EXPECTED[0], strict=True)]
    assert shown == ["3", "b", "1", "2024-01-01"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(-(2**50), 2**50), st.integers(-900, 900))
def test_float32_keeps_neighbours_apart_at_any_offset_and_size(start, exponent):
    _, stored = column(np.ldexp(start + np.arange(50.0), exponent))
    assert np.isfinite(stored).all()
    assert (np.diff(stored) > 0).all()


def test_an_outlier_or_infinity_does_not_flatten_the_rest():
    _, stored = column(pd.Series([-(10**400), *range(20), 1e300], dtype=object))
    assert np.isfinite(stored).all()
    assert (np.diff(stored) > 0).all()


def test_timestamps_a_millisecond_apart_stay_apart():
    _, stored = column(pd.date_range("2031-05-01", periods=100, freq="ms"))
    assert (np.diff(stored) > 0).all()


@pytest.mark.filterwarnings("error")
def test_declared_categories_match_by_value_in_any_type():
    for schema, _ in (column(pd.Categorical([10, 2, 10])), column([10, 2], categorical=["c"])):
        for later in ([2, 10, 7], [2.0, 10.0, NAN], ["2", "10", "x"]):
            assert_array_equal(schema.transform(pd.DataFrame({"c": later}))[:, 0], [1, 0, NAN])
    assert column(["007", "7"], categorical=[0])[0].columns[0].labels == ("007", "7")
    assert len(column([2**60, 2**60 + 1], categorical=[0])[0].columns[0].labels) == 2


@pytest.mark.filterwarnings("ignore:column 'c' holds .* unseen")
@pytest.mark.parametrize(
    ("fitted", "later", "codes"),
    [
        (["00501", "12345", "A1"], [501, 12345, 7], [0, 1, np.nan]),
        (["01", "001", "2.50"], [3, 2.5], [np.nan, 2]),
        ([501, 7], ["00501", "x", "7.0"], [0, np.nan, 1]),
        ([True, False], ["True"], [1]),
        (np.float32([0.1, 0.2]), ["0.1"], [0]),
        (DAYS[:2], ["2024-01-02T00:00"], [1]),
        (["Köln", "Oslo"], ["Ko\u0308ln", " Oslo ", "oslo"], [0, 1, np.nan]),
        (["1.1", "2"], ["1.10", "2"], [np.nan, 1]),
        (["FALSE", "TRUE"], [True, None, False], [1, np.nan, 0]),
        (["2024-01-01 00:00:00", "x"], DAYS[:2], [0, np.nan]),
        ([0.1, 0.2], np.float32([0.2, 0.1]), [1, 0]),
        (pd.array([2**60 + 1, 2**60 + 2, None], "Int64"), [2**60 + 2, 2**60], [1, np.nan]),
        ([2**60 + 1, 2**60 + 2], pd.Categorical([2**60 + 2, None]), [1, np.nan]),
    ],
)
def test_labels_that_a_reader_converted_keep_their_codes(fitted, later, codes):
    schema = Schema.fit(pd.DataFrame({"c": fitted}), ["c"])
    assert_array_equal(schema.transform(pd.DataFrame({"c": later}))[:, 0], codes)


def test_blanks_and_unicode_forms_make_no_second_label():
    schema, codes = column([" Köln", " Köln", "Ko\u0308ln", "Oslo", "Oslo "], min_count=2)
    assert schema.columns[0].labels == (" Köln", "Oslo")
    assert_array_equal(codes, [0, 0, 0, 1, 1])


def test_names_that_the_fit_never_saw_are_a_warning():
    with pytest.warns(UserWarning, match="fitted without feature names"):
        Schema.fit(np.eye(2)).transform(pd.DataFrame({"b": [1], "a": [2]}))


def test_rare_labels_count_as_unseen():
    assert_array_equal(column(["a", "b", "a"], min_count=2)[1], [0, NAN, 0])


@pytest.mark.parametrize("values", [["x", "y", "z"], [NAN] * 3, pd.Categorical([1, 2, 3])])
def test_a_column_that_is_dropped_is_named(values):
    with pytest.warns(UserWarning, match=r"columns \['c'\] are ignored"):
        assert column(values, min_count=2)[0].columns[0].kind == "empty"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "labels", [["7", "07", "007"], ["1,5", "?"], ["2024-01-01", "2024-01-02"], [False, True]]
)
def test_a_category_dtype_is_labels_whatever_they_look_like(labels):
    schema, codes = column(pd.Categorical(labels))
    assert schema.n_labels == [len(set(codes))] == [len(labels)]


@pytest.mark.parametrize(
    ("fitted", "later"),
    [
        (["01", "001", "2"], [1]),
        ([2**24 + 1, 7], np.float32([2**24 + 1, 7])),
        ([2**60 + 1, 7], [float(2**60 + 1)]),
    ],
)
def test_a_converted_label_that_could_be_several_is_refused(fitted, later):
    schema = Schema.fit(pd.DataFrame({"c": fitted}), ["c"])
    with pytest.raises(ValueError, match=f"column 'c' holds .* any of .*{fitted[0]}"):
        schema.transform(pd.DataFrame({"c": later}))


@pytest.mark.parametrize(("fitted", "later"), [(["3.0", "4.5"], ["3"]), (["NA", "ZA"], [None])])
def test_a_label_that_may_have_been_converted_warns(fitted, later):
    schema = Schema.fit(pd.DataFrame({"c": fitted}), ["c"])
    schema = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    with pytest.warns(UserWarning, match="unseen and so counts as a gap. The fit saw"):
        assert np.isnan(schema.transform(pd.DataFrame({"c": later}))).all()


@pytest.mark.filterwarnings("error")
def test_a_new_identifier_beside_a_known_one_is_simply_new():
    schema = Schema.fit(pd.DataFrame({"c": [10**9, 10**9 + 1]}), ["c"])
    assert np.isnan(schema.transform(pd.DataFrame({"c": [10**9 + 2]}))).all()


def test_a_marker_for_gaps_reads_as_nan_does():
    X = pd.DataFrame({"a": [1e9, 1e9 + 1, -999, -999], "b": pd.Categorical([1, 2, -999, 1])})
    schema, clean = Schema.fit(X, missing=-999), X.mask(X == -999)
    assert schema.columns == Schema.fit(clean).columns
    assert_array_equal(Schema.from_json(schema.to_json()).transform(X), schema.transform(clean))


def test_columns_match_by_name():
    schema = Schema.fit(FRAME)
    shuffled = FRAME[FRAME.columns[::-1]].assign(extra=1)
    assert_array_equal(schema.transform(shuffled), np.float32(EXPECTED))
    with pytest.raises(ValueError, match=r"lacks columns .*\['flag'\]"):
        schema.transform(FRAME.drop(columns="flag"))
    with pytest.warns(UserWarning, match="fitted order"):
        schema.transform(FORMS["lists"])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", ["1", "two"]),
        ("n", DAYS[:2]),
        ("day", [1, 2]),
        ("text", [1.5, 2.5]),
        ("n", ["1,5"] * 2),
    ],
)
def test_a_column_that_changed_kind_is_named(name, values):
    with pytest.raises(ValueError, match=f"column '{name}' held"):
        Schema.fit(FRAME).transform(FRAME[:2].assign(**{name: values}))


@pytest.mark.parametrize("gap", [None, NAN, pd.NA, pd.NaT])
def test_a_column_of_gaps_suits_any_kind(gap):
    X = pd.DataFrame({name: [gap] for name in CELLS})
    assert np.isnan(Schema.fit(FRAME).transform(X)).all()


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (scipy.sparse.eye(3), "sparse"),
        (pl.DataFrame(CELLS).lazy(), "collect"),
        (np.zeros(3), "Reshape"),
        (np.zeros((0, 3)), "0 sample"),
        (pd.DataFrame({"deep": [[1], [2]]}), "'deep' holds a nested"),
        (pl.DataFrame({"deep": [{"a": 1, "b": 2}]}), "'deep' holds a nested"),
        ({"a": [1, 2]}, "'a' holds a nested"),
        ([{"a": 1}, {"b": 2}], "lacks the key 'a'"),
        ([{"a": 1}, {"a": 2, "b": 2}], "first record lacks a key"),
        (object(), "got a object$"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "'a'"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), "'1'"),
    ],
)
def test_unreadable_tables(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Schema.fit(X)


@pytest.mark.parametrize("blank", ["", " ", b""])
def test_blank_text_is_a_gap(blank):
    schema, codes = column(pd.Series(["a", blank, "b", blank], dtype=object))
    assert schema.columns[0].labels == ("a", "b")
    assert_array_equal(codes, [0, NAN, 1, NAN])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spelling", ["Male", "male.", "\uff4dale"])
def test_a_respelled_label_is_a_gap_with_a_warning(spelling):
    schema, _ = column(["female", "male"])
    with pytest.warns(UserWarning, match=f"column 'c' holds '{spelling}'.* saw 'male'"):
        codes = schema.transform(pd.DataFrame({"c": [spelling, "female"]}))
    assert_array_equal(codes[:, 0], [NAN, 0])
    schema.transform(pd.DataFrame({"c": [spelling, "new", "newer"]}))


def test_a_fitted_name_that_stands_twice_is_refused():
    with pytest.raises(ValueError, match="two columns named 'n'"):
        Schema.fit(FRAME).transform(pd.concat([FRAME, FRAME.n + 1], axis=1))


NAIVE = pd.Series(pd.date_range("2024-04-01", periods=3, freq="5h"))
ZONED = NAIVE.dt.tz_localize("Asia/Tokyo")
DATE_FORMS = [
    lambda dates: pd.DataFrame({"c": dates}),
    lambda dates: pd.DataFrame({"c": dates.astype(object)}),
    lambda dates: pd.DataFrame({"c": dates.astype(str)}),
    lambda dates: pl.DataFrame({"c": dates}),
    lambda dates: pa.table({"c": dates}),
]


@pytest.mark.parametrize("form", DATE_FORMS)
def test_dates_keep_their_zone_or_their_lack_of_one(form):
    for fitted, later in ((NAIVE, ZONED), (ZONED, NAIVE)):
        for first, second in ((form, DATE_FORMS[0]), (DATE_FORMS[0], form)):
            with pytest.raises(ValueError, match=r"column 'c' held dates with.* a time zone"):
                Schema.fit(first(fitted)).transform(second(later))
    moved = Schema.fit(form(ZONED)).transform(form(ZONED.dt.tz_convert("America/Lima")))
    assert_array_equal(moved[:, 0], [-18_000, 0, 18_000])


def test_dates_with_and_without_a_zone_do_not_mix():
    with pytest.raises(ValueError, match="column 'c' holds dates with a time zone and"):
        column(["2024-01-01 10:00", "2024-01-01 10:00+09:00"])


def test_an_extra_column_is_never_read():
    table = pl.DataFrame(CELLS).with_columns(extra=pl.lit([1, 2]))
    assert_array_equal(Schema.fit(FRAME).transform(table), np.float32(EXPECTED))


def test_a_renamed_column_is_shown_beside_the_absent_one():
    with pytest.raises(ValueError, match=r"\['flag'\]. It has these instead: \[' Flag'\]"):
        Schema.fit(FRAME).transform(FRAME.rename(columns={"flag": " Flag"}))


def test_a_number_that_is_both_a_name_and_a_position_is_refused():
    X = pd.DataFrame([[5, 6], [7, 8]], columns=[1, 2])
    with pytest.raises(ValueError, match="name as text, '1' or '2'"):
        Schema.fit(X, [1])
    assert Schema.fit(X, ["1"]).n_labels == [2, 0]
    assert Schema.fit(X.set_axis([0, 1], axis=1), 1).n_labels == [0, 2]
