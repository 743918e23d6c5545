"""What an estimator makes of a whole batch, and of records."""

import functools
import uuid
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from deeptlf_kernels import NeuroTreeRegressor
from deeptlf_kernels.estimators.tables import readers
from deeptlf_kernels.estimators.tables.column import FittedColumn
from deeptlf_kernels.estimators.tables.schema import Schema
from tests.estimators.common import quick, table

X, Y = table(300)
X["seldom"] = X["size"].where(X.index < 30)


@functools.cache
def model():
    return quick(NeuroTreeRegressor, max_epochs=1).fit(X, Y)


def test_records_predict_as_their_frame_does():
    records, expected = X.to_dict("records"), model().predict(X)
    assert_array_equal(model().predict(records), expected)
    assert_array_equal(model().predict(dict(reversed(records[3].items()), other=[])), expected[3:4])
    with pytest.raises(ValueError, match=r"'count' held numbers .* 'many'"):
        model().predict(records[0] | {"count": "many"})
    with pytest.raises(ValueError, match=r"lacks columns .*'count'"):
        model().predict({key: value for key, value in records[0].items() if key != "count"})


def test_a_model_without_names_refuses_records():
    with pytest.raises(ValueError, match="takes no records"):
        Schema.fit(np.eye(2)).transform({"b": 1, "a": 0})


@pytest.mark.parametrize("cells_at_once", [readers.CELLS_AT_ONCE, 7 * 299])
@pytest.mark.parametrize(("name", "cell"), [("size", np.nan), ("colour", "R"), ("day", None)])
def test_a_column_that_a_large_batch_has_lost_is_named(monkeypatch, name, cell, cells_at_once):
    monkeypatch.setattr(readers, "CELLS_AT_ONCE", cells_at_once)
    lost = X.assign(**{name: cell, "seldom": np.nan})
    with pytest.warns(UserWarning, match=f"column '{name}' holds only gaps.* 300 rows") as caught:
        model().predict(lost)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error", category=UserWarning):
        model().predict(lost[:50])
        model().predict(pd.concat([lost[:-1], X[:1]]))


def test_a_table_is_read_in_runs_of_rows(monkeypatch):
    expected = model().to_tensor(X)
    monkeypatch.setattr(readers, "CELLS_AT_ONCE", 7 * 120)
    assert [len(x) for x in readers.chunks(Schema.fit(X), X, "")] == [120, 120, 60]
    assert_array_equal(model().to_tensor(X), expected)


def test_what_the_release_read_from_parquet_as_bare_storage_still_matches(tmp_path):
    shops = [uuid.UUID(bytes=b"a" * 16), uuid.UUID(bytes=b"b" * 16)]
    months = pd.period_range("1970-03", periods=2, freq="M")
    pd.DataFrame({"month": months, "shop": shops}).to_parquet(tmp_path / "rows")
    shop = FittedColumn("shop", "category", ("a" * 16, "b" * 16))
    schema = Schema((FittedColumn("month", "number"), shop), named=True)
    assert_array_equal(*readers.chunks(schema, tmp_path / "rows", ""), [[2, 0], [3, 1]])
