"""Numbers and dates as people type them give the clean column, or an error that names it."""

import datetime as dt
import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deeptlf_kernels.estimators.tables.schema import Schema

pytestmark = pytest.mark.filterwarnings("error", "ignore:column 'c' holds numbers as text")

NAN = np.nan
RNG = np.random.default_rng(0)
AMOUNTS = (RNG.choice([-1, 1], 60) * 10 ** RNG.uniform(0, 7, 60)).round(2)
MOMENTS = pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(0, 2 * 10**6, 60), "min")
SWAPPED = str.maketrans(".,", ",.")


def frame(values):
    return pd.DataFrame({"c": values})


def fitted(values):
    return Schema.from_json(json.loads(json.dumps(Schema.fit(frame(values)).to_json())))


def read(values, later=None):
    return fitted(values).transform(frame(values if later is None else later))[:, 0]


@pytest.mark.parametrize(
    "typed",
    [
        lambda v: f"{v:,.2f}",
        lambda v: f"{v:,.2f}".translate(SWAPPED),
        lambda v: f"{v:.2f}".translate(SWAPPED),
        lambda v: f"{v:,.2f}".replace(",", "'"),
        lambda v: f"{v:,.2f} €".translate(SWAPPED).replace(".", "\u202f"),
        lambda v: f"${v:,.2f}",
        lambda v: f"-R$ {-v:.2f}" if v < 0 else f"R$ {v:.2f}",
        lambda v: f"(${-v:,.2f})" if v < 0 else f" ${v:,.2f} ",
        lambda v: f"{-v}-" if v < 0 else v,
        lambda v: f"{v} kg".replace("-", "\N{MINUS SIGN}"),
        lambda v: f"{v * 100:.0f}%",
        lambda v: f"{v:.9E}",
    ],
)
def test_a_typed_number_is_that_number(typed):
    texts = [typed(float(v)) for v in AMOUNTS]
    assert_array_equal(read(texts), np.float32(AMOUNTS))
    assert_array_equal(read(texts, texts[:1]), np.float32(AMOUNTS[:1]))


@pytest.mark.parametrize(
    ("form", "unit"),
    [
        ("%d/%m/%Y", "D"),
        ("%m/%d/%y", "D"),
        ("%Y/%m/%d %H:%M", "min"),
        ("%d.%m.%Y, %H:%M:%S.%f", "min"),
        ("%m-%d-%Y %I:%M %p", "min"),
        ("%d-%b-%y", "D"),
        ("%A, %B %dth, %Y", "D"),
        ("%b %Y", "M"),
        ("%Y-%m", "M"),
    ],
)
def test_a_typed_date_is_that_date(form, unit):
    assert_array_equal(read(MOMENTS.strftime(form)), read(MOMENTS.to_period(unit).to_timestamp()))


@pytest.mark.parametrize(
    ("texts", "later", "expected"),
    [
        (["1.5", " ", "?", " 20"], None, [1.5, NAN, NAN, 20]),
        ([1.5, "n/a", 20], None, [1.5, NAN, 20]),
        (["12,34,567.5", "1,000"], None, [1234567.5, 1000]),
        (["1.234", "0", "56.789"], None, [1.234, 0, 56.789]),
        (["3.1415", "2.2020"], None, [3.1415, 2.202]),
        (["2020.5", "1999.1"], None, [2020.5, 1999.1]),
        (["\uff11\uff0e\uff15", "2"], None, [1.5, 2]),
        (["$1,500", "$900"], None, [1500, 900]),
        (["1,5", "2"], ["1.500", "1,500", 7.5], [1500, 1.5, 7.5]),
        (["1.5", "2"], ["1.500", "1,500"], [1.5, 1500]),
        (["5%", "0"], ["1.5%", "1,5 %", 0], [0.015, 0.015, 0]),
        (["$5", "$7"], [6], [6]),
        (["1.5k", "20k", "0"], None, [1.5, 20, 0]),
        (
            ["31/01/2024", "30/01/2024", "29/01/2024"],
            ["01/02/2024", "2024-01-30", dt.date(2024, 1, 31)],
            [86400, -86400, 0],
        ),
        (["01/31/2024 10:00 +01:00", "01/30/2024 9:00Z"], ["01/31/2024 10:00Z"], [36000]),
        (["9:30", "0:00:05", "1:00 PM"], None, [34200, 5, 46800]),
    ],
)
def test_the_reading_of_the_fit_holds_at_prediction(texts, later, expected):
    (column,) = fitted(texts).columns
    start = pd.Timestamp("2024-01-31").timestamp() * (column.kind == "date")
    assert_allclose(read(texts, later).astype(float) + column.origin - start, expected, 1e-6)


@pytest.mark.parametrize(
    ("texts", "later"),
    [
        (["225", "900"], "26.386"),
        (["1.500", "26.386"], "225"),
        (["1.5", "2"], "1,5"),
        ([1.5, 2], "1,500"),
        (["$5", "$7"], "€5"),
        (["5%", "7%"], "5"),
        (["1.5M", "2M"], "900"),
        (["1.5k", "2k"], 1500),
        (["5%", "7%"], 5.0),
        (["5", "7"], "5%"),
        (["5", "7"], "seven"),
        (["31/01/2024"], "01/31/2024"),
        (["2024-01-31"], "01/02/2024"),
    ],
)
def test_a_later_cell_in_another_or_an_open_notation_is_refused(texts, later):
    with pytest.raises(ValueError, match="column 'c' held"):
        read(texts, [later])


@pytest.mark.parametrize(
    ("texts", "readings"),
    [
        (["225", "26.386"], [26.386, 26386]),
        (["$900", "($1.500)"], [-1.5, -1500]),
        (["900%", "1,500%"], [15, 0.015]),
        (["01/01/2024", "01/02/2024"], [pd.Timestamp("2024-02-01"), pd.Timestamp("2024-01-02")]),
    ],
)
def test_an_ambiguous_column_is_refused_with_a_conversion_for_each_reading(texts, readings):
    with pytest.raises(ValueError, match="column 'c' can be read in 2 ways") as caught:
        fitted(texts)
    calls = re.findall(r": (pd\..*)", str(caught.value))
    assert [eval(call, {"pd": pd, "X": frame(texts)})[1] for call in calls] == readings


@pytest.mark.parametrize(
    "texts",
    [
        ["1.5", "2.5", "3,5"],
        ["$5", "$6", "€7"],
        ["5%", "6%", "0.07"],
        ["1.5k", "2k", "900"],
        ["31/01/2024", "01/31/2024"],
        [*map(str, range(100)), *"abcdefghijk"],
        ["12/31/68", "12/31/70"],
    ],
)
def test_a_column_that_no_notation_fits_is_refused(texts):
    with pytest.raises(ValueError, match=r"column 'c' (is mostly numbers|has years of two)"):
        fitted(texts)


@pytest.mark.parametrize(
    "texts",
    [
        [*"01234", "5+"] * 2,
        ["01/01/2024", "01/02/2024"] * 2,
        [*map(str, range(100)), *(f"V{k}" for k in range(11))] * 10,
        [f"{k}{'ABCDEF'[k % 6]}" for k in range(40)],
        [f"10.0.{k}.1" for k in range(40)],
        [f"555-010-{k:04}" for k in range(40)],
        [f"room {k}" for k in range(40)],
        ["2 rooms", "3 rooms"] * 2,
        ["unknown", "none"],
    ],
)
def test_repeated_values_and_codes_stay_labels(texts):
    assert fitted(texts).columns[0].labels == tuple(sorted(set(texts)))


@pytest.mark.parametrize("clean", [AMOUNTS, MOMENTS])
def test_a_few_stray_words_are_named_and_read_as_gaps(clean):
    texts = [*map(str, clean), "pending", "0000-00-00"]
    with pytest.warns(UserWarning, match=r"column 'c' holds \['0000-00-00', 'pending'\]"):
        schema = fitted(texts)
    expected = [*read(clean), NAN, NAN]
    assert_array_equal(schema.transform(frame(texts))[:, 0], expected)
    assert np.isnan(schema.transform({"c": "pending"})).all()
    with pytest.warns(UserWarning, match=r"column 'c' holds \['lost'\]"):
        assert_array_equal(schema.transform(frame([*texts[:-1], "lost"]))[:, 0], expected)


def test_numbers_as_text_might_be_labels():
    with pytest.warns(UserWarning, match=r"as text.* decimal commas, taking \['\?'\] as gaps"):
        fitted(["1,5", "?"])
