"""A few rows, and tables of numbers alone, are read by shorter ways than a large table."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from deeptlf_kernels.estimators.tables import schema as schemas
from deeptlf_kernels.estimators.tables.schema import Schema

CELLS = {
    "real": [0.1, None, -1e300, float("inf"), -999.0],
    "far": [2**60 + 2**36 + 1, 2**60, 2**60 + 2**40, None, -999],
    "small": [1, 2, 3, None, -999],
    "flag": [True, False, None, True, False],
    "text": ["a", "b", None, "a", "NA"],
    "code": [2**50 + 1, 2**50 + 2, 7, None, 7],
    "moment": list(pd.date_range("2024-02-28", periods=5, freq="7h13min")),
}
TABLE = pa.table(CELLS)
FORMS = {
    "pandas": lambda table: table.to_pandas(),
    "nullable": lambda table: table.to_pandas(integer_object_nulls=True).convert_dtypes(),
    "objects": lambda table: pd.DataFrame(table.to_pydict(), dtype=object),
    "arrow types": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "categories": lambda table: table.to_pandas(strings_to_categorical=True),
    "polars": pl.from_arrow,
    "arrow": lambda table: table,
    "records": lambda table: table.to_pylist(),
    "array": lambda table: table.to_pandas().to_numpy(),
}


def take_the_long_way(monkeypatch):
    monkeypatch.setattr(schemas, "_FEW_ROWS", 0)
    monkeypatch.setattr(schemas, "CELLS_AT_ONCE", 0)


@pytest.mark.filterwarnings("ignore:X does not have", "ignore:invalid value encountered in cast")
@pytest.mark.parametrize("missing", [None, -999])
@pytest.mark.parametrize("names", [list(CELLS), ["real", "far", "small"], ["small"]])
@pytest.mark.parametrize("form", FORMS)
def test_one_row_reads_as_it_does_in_a_large_table(monkeypatch, form, names, missing):
    schema = Schema.fit(TABLE.select(names), {"code"} & set(names), missing=missing)
    X = FORMS[form](TABLE.select(names))
    rows = [schema.transform(X[k : k + 1]) for k in range(len(X))]
    take_the_long_way(monkeypatch)
    assert_array_equal(np.concatenate(rows), schema.transform(X), strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "u1", "?"])
@pytest.mark.parametrize("shift", [0, 1e9])
def test_an_array_in_one_step_is_a_new_array_in_row_order(monkeypatch, dtype, shift):
    schema = Schema.fit(np.arange(12.0).reshape(4, 3) + shift)
    X = np.asfortranarray(np.arange(6).reshape(2, 3).astype(dtype))
    X[0, 0] = np.inf if "f" in dtype else 1
    found = schema.transform(X)
    assert found.flags.c_contiguous and not np.shares_memory(found, X)
    take_the_long_way(monkeypatch)
    assert_array_equal(found, schema.transform(X), strict=True)


def test_labels_are_indexed_once_and_the_index_is_not_pickled():
    X = pd.DataFrame({"c": [f"L{k}" for k in range(1000)]})
    schema = Schema.fit(X)
    before = pickle.dumps(schema)
    schema.transform(pd.DataFrame({"c": ["L1", "new"]}))
    assert pickle.dumps(schema) == before
    object.__setattr__(schema.columns[0], "labels", None)
    assert_array_equal(schema.transform(pd.DataFrame({"c": ["L0", "newer"]})), [[0], [np.nan]])
