"""Parquet reads as the frame that was written."""

import datetime as dt
import uuid
from decimal import Decimal

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator

from deeptlf_kernels import DeepTLFRegressor, NeuroTreeRegressor
from deeptlf_kernels.estimators.datasets.roles import assign_roles
from deeptlf_kernels.estimators.datasets.sample import draw
from deeptlf_kernels.estimators.ranks import ALONE
from deeptlf_kernels.estimators.tables import cells
from deeptlf_kernels.estimators.tables.parquet import ParquetSource
from deeptlf_kernels.estimators.tables.schema import Schema
from deeptlf_kernels.estimators.tables.targets import as_array
from deeptlf_runtime.reading.columns import is_gap
from tests.estimators.common import quick
from tests.runtime.importers.probes import examples

DAYS = [dt.date(1960, 1, 1), dt.date(2024, 2, 29), dt.date(2024, 3, 1)]
MOMENTS = [dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, 5, 6, 7, 8000), dt.datetime(2021, 7, 1)]
SPANS = [dt.timedelta(0), dt.timedelta(milliseconds=1500), dt.timedelta(days=-3)]
TIMES = [dt.time(0), dt.time(12, 30), dt.time(23, 59, 59, 5000)]
MONEY = [Decimal("1.10"), Decimal("-20.00"), Decimal("0.05")]
WORDS, CODES = ["a/b", "é =%20", "NA"], ["7", "07", "007"]
PANDAS = {
    "int8": ([-1, 0, 5], "Int8"),
    "int64": ([2**60, 2**60 + 1, 2**40], "Int64"),
    "uint64": ([2**64 - 1, 0, 5], "UInt64"),
    "float16": ([0.1, 2, -3], "float16"),
    "float32": ([0.1, 2, -3], "float32"),
    "float64": ([0.1, 2, 1e20], "float64"),
    "whole floats": ([1, 2, 3], "float64"),
    "bool": ([True, False, True], "boolean"),
    "text": (WORDS, "string"),
    "digits": (CODES, object),
    "true": (["true", "false", "true"], object),
    "bytes": ([b"a", b"bc", b"d"], object),
    "decimal": (MONEY, object),
    "date": (DAYS, object),
    "time": (TIMES, object),
    "datetime": (MOMENTS, "datetime64[ns]"),
    "zoned": (MOMENTS, "datetime64[us, Asia/Kolkata]"),
    "timedelta": (SPANS, "timedelta64[ns]"),
    "period": (["2020-01", "2020-02", "1999-12"], "period[M]"),
    "uuid": ([uuid.UUID(int=k) for k in (0, 1, 2**127)], object),
    "interval": (list(pd.interval_range(0, 3)), "interval"),
    **{
        f"category of {name}": (values, "category")
        for name, values in {
            "text": WORDS,
            "digits": CODES,
            "integers": [3, 10, 2**60 + 1],
            "floats": [0.1, 2.0, 3.5],
            "booleans": [True, False, True],
            "dates": MOMENTS,
            "nanoseconds": list(pd.DatetimeIndex(MOMENTS).as_unit("ns")),
            "zoned dates": list(pd.DatetimeIndex(MOMENTS, tz="Asia/Kolkata")),
        }.items()
    },
}
POLARS = {
    "int128": ([2**70, 0, -5], pl.Int128),
    "uint8": ([255, 0, 5], pl.UInt8),
    "float32": ([0.1, 2.0, -3.0], pl.Float32),
    "bool": ([True, False, True], pl.Boolean),
    "text": (WORDS, pl.String),
    "digits": (CODES, pl.String),
    "binary": ([b"a", b"bc", b"d"], pl.Binary),
    "categorical": (CODES, pl.Categorical),
    "enum": (CODES, pl.Enum(CODES)),
    "decimal": (MONEY, pl.Decimal(10, 2)),
    "date": (DAYS, pl.Date),
    "time": (TIMES, pl.Time),
    "datetime": (MOMENTS, pl.Datetime("ms")),
    "zoned": (MOMENTS, pl.Datetime("ns", "Asia/Kolkata")),
    "duration": (SPANS, pl.Duration("us")),
    "null": ([None] * 3, pl.Null),
    "list": ([[1], [2], []], pl.List(pl.Int8)),
}
SPARK = {
    "int": ([1, 20, -3], pa.int32()),
    "double": ([1.0, 2.5, 1e20], pa.float64()),
    "bool": ([True, False, True], pa.bool_()),
    "text": (WORDS, pa.string()),
    "digits": (CODES, pa.string()),
    "decimal": (MONEY, pa.decimal128(10, 2)),
    "date": ([*DAYS[1:], dt.date(9999, 12, 31)], pa.date32()),
    "int96": ([*MOMENTS[1:], dt.datetime(9999, 12, 31)], pa.timestamp("us")),
    "map": ([[("a", 1)], [], []], pa.map_(pa.string(), pa.int8())),
}
TYPES = {"pandas": PANDAS, "polars": POLARS, "spark": SPARK}
REFUSED = {"list": "column 'c'", "map": "column 'c'", "int128": "128-bit"}
# The writer has no folder name for these.
NO_PARTITION = {"polars": {"duration", "list", "null", "int128"}, "spark": {"map"}}
NO_PARTITION["pandas"] = {"period", "interval", "uuid"}
CASES = [
    (writer, name, partitioned)
    for writer, types in TYPES.items()
    for name in types
    for partitioned in (False, True)
    if not (partitioned and name in NO_PARTITION[writer])
]


def written(writer, name, picks, folder, partitioned):
    """A frame whose column `c` has these picks of three values and a gap, also as Parquet."""
    values, dtype = TYPES[writer][name]
    values, row = [[*values, None][k] for k in picks], np.arange(len(picks))
    by = ["c"] if partitioned else None
    if writer == "pandas":
        frame = pd.DataFrame({"row": row, "c": pd.Series(values, dtype=dtype)})
        frame.to_parquet(folder / "rows", partition_cols=by)
    elif writer == "polars":
        frame = pl.DataFrame({"row": row, "c": pl.Series(values, dtype=dtype)})
        frame.write_parquet(folder / "rows", partition_by=by)
    else:
        frame = pa.table({"row": row, "c": pa.array(values, dtype)})
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        if partitioned:
            pq.write_to_dataset(frame, folder / "rows", by)
            for path in (folder / "rows").rglob("*.parquet"):
                pq.write_table(pq.ParquetFile(path).read(), path, **options)
        else:
            pq.write_table(frame, folder / "rows", **options)
    return frame, ParquetSource(folder / "rows")


def whole(source, columns=("row", "c")):
    return source.sample(list(columns), np.arange(source.n_rows), ALONE)


@pytest.mark.filterwarnings("ignore:column 'c' holds numbers as", "ignore:the columns")
@pytest.mark.parametrize(("writer", "name", "partitioned"), CASES)
@examples(2)
@given(picks=st.lists(st.integers(0, 3), max_size=5))
def test_file_and_frame_agree(tmp_path_factory, writer, name, partitioned, picks):
    case = (writer, name, [0, 1, 2, *picks], tmp_path_factory.mktemp("p"), partitioned)
    if name in REFUSED:
        with pytest.raises((TypeError, ValueError), match=REFUSED[name]):
            check_agreement(*written(*case))
    else:
        check_agreement(*written(*case))


def check_agreement(frame, source):
    table = whole(source)
    order = np.argsort(table["row"])
    by_frame, by_file = Schema.fit(frame), Schema.fit(table)
    assert by_frame.n_labels == by_file.n_labels
    for schema in (by_frame, by_file):
        streamed = np.concatenate([schema.transform(t) for t in source.tables(schema.names)])
        assert_array_equal(streamed[order], schema.transform(frame))

    target = as_array(frame["c"])
    if not any(map(is_gap, target)):
        roles = assign_roles(source, None, None, "c", None, None)
        rows = draw(source, roles, 1, True, None, np.random.default_rng(0), ALONE)
        classes = roles.split(source.sample(roles.columns, rows, ALONE))[1]
        assert len(set(classes)) == len(set(target))
        assert set(map(meaning, classes)) == set(map(meaning, target))


def meaning(cell):
    """A folder's name, without pandas's record of its type, may stay the text of a number."""
    return cells.value_of(cells.label(cell)) or cells.label(cell)


ROWS = pd.DataFrame({"a": np.arange(40.0), "b": np.arange(40) % 3, "y": np.arange(40) % 2})


def test_an_index_that_any_file_stored_is_no_feature(tmp_path):
    ROWS[:10].to_parquet(tmp_path / "0.parquet")
    ROWS.loc[[11, 12, 15]].to_parquet(tmp_path / "1.parquet")
    ROWS.loc[[21, 22, 25]].rename_axis("id").to_parquet(tmp_path / "2.parquet")
    assert ParquetSource(tmp_path).columns == ["a", "b", "y"]


@pytest.mark.parametrize("filtered", [False, True])
def test_a_column_that_one_file_lacks_is_refused(tmp_path, filtered):
    ROWS.to_parquet(tmp_path / "0.parquet")
    ROWS.rename(columns={"a": "A"}).to_parquet(tmp_path / "1.parquet")
    source = ParquetSource(
        ds.dataset(tmp_path).filter(ds.field("b") >= 0) if filtered else tmp_path
    )
    with pytest.raises(ValueError, match=r"1.parquet lacks the columns \['a'\]"):
        whole(source, "ab")
    assert len(whole(source, "b")) == 80


def test_a_file_outside_the_partitions_needs_their_column(tmp_path):
    ROWS.to_parquet(tmp_path, partition_cols=["b"])
    ROWS.drop(columns="b").to_parquet(tmp_path / "late.parquet")
    with pytest.raises(ValueError, match=r"late.parquet lacks the columns \['b'\]"):
        whole(ParquetSource(tmp_path), "b")
    ROWS.to_parquet(tmp_path / "late.parquet")
    assert whole(ParquetSource(tmp_path), "b")["b"].to_pylist() == [*sorted(ROWS.b), *ROWS.b]


def test_periods_of_two_lengths_are_refused(tmp_path):
    for length in "MD":
        periods = pd.period_range("2020", periods=2, freq=length)
        pd.DataFrame({"c": periods}).to_parquet(tmp_path / length)
    with pytest.raises(ValueError, match=r"column 'c' .*period\[D\].*period\[M\]"):
        whole(ParquetSource(tmp_path), "c")


def test_a_dataset_does_not_cut_a_later_file_to_its_first_one(tmp_path):
    ROWS.to_parquet(tmp_path / "0.parquet")
    ROWS.assign(b=0.5).to_parquet(tmp_path / "1.parquet")
    assert whole(ParquetSource(tmp_path), "b")["b"][-1].as_py() == 0.5
    with pytest.raises(ValueError, match=r"column 'b' of .*1.parquet"):
        whole(ParquetSource(ds.dataset(tmp_path)), "b")


def test_a_file_that_changes_is_refused(tmp_path):
    path = tmp_path / "rows.parquet"
    ROWS.to_parquet(path, row_group_size=20)
    dataset = ds.dataset(path)
    sources = [ParquetSource(path), ParquetSource(dataset)]
    ROWS.to_parquet(path, row_group_size=5)
    for source in (*sources, ParquetSource(dataset)):
        with pytest.raises(ValueError, match="has changed since"):
            whole(source, "a")
    ROWS.to_parquet(path, compression=None, write_statistics=False)
    filtered = ParquetSource(ds.dataset(path).filter(ds.field("a") < 20))
    ROWS.assign(a=ROWS.a + 0.5 - 10).to_parquet(path, compression=None, write_statistics=False)
    with pytest.raises(ValueError, match="has changed since"):
        whole(filtered, "a")


@pytest.mark.parametrize("filtered", [False, True])
def test_reading_does_not_run_ahead_of_its_use(tmp_path, filtered):
    table = pa.table({f"c{j}": np.random.default_rng(j).random(60_000) for j in range(100)})
    plain = {"compression": None, "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, tmp_path / "f", row_group_size=1000, **plain)
    dataset = ds.dataset(tmp_path)
    source = ParquetSource(dataset.filter(ds.field("c0") > 0.8) if filtered else dataset)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in source.chunks(source.columns)]
    assert max(held) < table.nbytes / 2


def test_a_dataset_keeps_its_read_options(tmp_path):
    table = pa.table({"end": [dt.datetime(9999, 12, 31)], "code": ["07"]})
    pq.write_table(table, tmp_path / "f", use_deprecated_int96_timestamps=True, store_schema=False)
    options = {"coerce_int96_timestamp_unit": "ms", "dictionary_columns": ["code"]}
    source = ParquetSource(ds.dataset(tmp_path, format=ds.ParquetFileFormat(options)))
    found = whole(source, table.column_names)
    assert found.to_pylist() == table.to_pylist()
    assert pa.types.is_dictionary(found["code"].type)


def test_a_list_of_files(tmp_path):
    ROWS.to_parquet(tmp_path / "rows", partition_cols=["b"])
    files = sorted((tmp_path / "rows").glob("*/*"), reverse=True)
    model = quick(NeuroTreeRegressor, max_epochs=1).fit_dataset(files, "y")
    assert list(model.feature_names_in_) == ["a", "b"]
    expected = model.predict(ROWS.sort_values("b", ascending=False, kind="stable"))
    assert_array_equal(model.predict([str(files[0]), files[1].parent, files[2]]), expected)
    assert_array_equal(model.predict(files[:1]), expected[:13])


def test_a_partition_may_start_with_an_underscore_and_bookkeeping_is_skipped(tmp_path):
    ROWS.rename(columns={"b": "_b"}).to_parquet(tmp_path, partition_cols=["_b"])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_temporary").mkdir()
    ROWS.to_parquet(tmp_path / "_temporary" / "0.parquet")
    source = ParquetSource(tmp_path)
    assert (source.columns, source.n_rows) == (["a", "y", "_b"], 40)


def test_a_zoned_target_in_a_partition_stays_a_date(tmp_path):
    frame, source = written("pandas", "zoned", [0, 1, 2], tmp_path, partitioned=True)
    assert sorted(whole(source)["c"].to_pylist()) == frame["c"].tolist()


def test_a_frozen_ensemble_reads_a_category_of_integers(tmp_path):
    X = ROWS[["a"]].assign(b=pd.Categorical(10 * ROWS.b + 5))
    booster = lightgbm.LGBMRegressor(n_estimators=2, min_child_samples=2, verbose=-1).fit(X, ROWS.b)
    X.assign(y=ROWS.b).to_parquet(tmp_path / "rows")
    model = quick(DeepTLFRegressor, estimator=FrozenEstimator(booster), max_epochs=1)
    model.fit_dataset(tmp_path / "rows", "y")
    assert_array_equal(model.predict(tmp_path / "rows"), model.predict(X))
