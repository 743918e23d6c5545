import pickle
import tempfile
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import mean_squared_error

from deeptlf_kernels import DeepTLFRegressor, NeuroTreeClassifier, NeuroTreeRegressor, load
from deeptlf_kernels.estimators.tables import parquet
from deeptlf_kernels.estimators.training import spill
from deeptlf_kernels.estimators.training.batches import Batch
from tests.estimators.common import STREAMING_CLASSIFIERS, STREAMING_REGRESSORS, problem, quick

from .common import frame, labelled, write


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a small file takes many chunks, blocks and buckets."""
    monkeypatch.setattr(parquet, "CHUNK_CELLS", 1)
    monkeypatch.setattr(spill, "BLOCK_BYTES", 30_000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.parquet"


@pytest.mark.parametrize("kind", STREAMING_REGRESSORS)
def test_a_file_sorted_by_its_target_trains_as_well_as_a_table(kind, path):
    rows, test = frame().sort_values("y"), frame(500, 1)
    model = quick(kind, max_epochs=5, batch_size=64)
    in_memory = model.fit(rows.drop(columns="y"), rows.y).score(test, test.y)
    assert model.fit_dataset(write(rows, path), target="y", sample_rows=400) is model
    assert list(model.feature_names_in_) == list(rows.columns[:-1])
    assert model.score(test, test.y) > max(in_memory - 0.03, 0.85)


@pytest.mark.parametrize("kind", STREAMING_CLASSIFIERS)
def test_late_classes_and_labels_are_learned(kind, path):
    rows, test = labelled(), labelled(500, 1)
    rows.loc[1985:, ["colour", "y"]] = ["gold", "golden"]
    rows.loc[1999, "y"] = "single"
    model = quick(kind, max_epochs=20, batch_size=64, patience=20)
    model.fit_dataset(write(rows, path), "y", sample_rows=150)
    assert model.classes_.tolist() == ["golden", "low", "mid", "single", "top"]
    assert model.score(test, test.y) > 0.8
    assert (model.predict(test[test.y == "top"]) == "top").mean() > 0.5
    assert (model.predict(rows[1985:1999]) == "golden").mean() > 0.5


def test_an_epoch_has_every_row_once_and_every_batch_is_a_fair_sample():
    def batch(values):
        column = torch.tensor(values, dtype=torch.float32)[:, None]
        return Batch((column, column[:, :0].long()), column, column, column)

    with tempfile.TemporaryFile() as file:
        rows = spill.Spill(file, batch([]), np.random.default_rng(0))
        for part in np.array_split(np.arange(10_000), 23):
            rows.add(batch(part), np.where(part < 100, part, -1), part >= 0)
        rows.flush()
        skip = np.arange(101) < 50
        epochs = [
            [b.target[:, 0] for b in spill.SpillBatches(rows, skip, 40, 250, generator)]
            for generator in (torch.Generator().manual_seed(seed) for seed in (1, 2))
        ]
    assert len(rows.blocks) > 4
    assert not torch.equal(*map(torch.cat, epochs))
    for batches in epochs:
        assert len(batches) == 40
        assert sorted(torch.cat(batches).tolist()) == list(range(50, 10_000))
        assert_allclose([b.mean() for b in batches], 5000, atol=800)


def test_every_form_of_source_gives_the_same_model(tmp_path):
    rows = frame(900).sort_values("colour", ignore_index=True)
    rows = rows[["size", "count", "town", "open", "day", "y", "colour"]]
    for name in ("parts", "hive"):
        (tmp_path / name).mkdir()
    for k in range(3):
        part = rows[300 * k : 300 * (k + 1)]
        # Files written apart differ in their types.
        part = part.astype({"count": ["int8", "int64", "float64"][k], "town": "category"})
        write(part, tmp_path / "parts" / f"{k}.parquet")
    (tmp_path / "parts" / "_SUCCESS").touch()
    rows.to_parquet(tmp_path / "hive", partition_cols=["colour"])
    file = write(rows, tmp_path / "file")
    more = ds.dataset(write(pd.concat([rows, rows.assign(count=-1)]), tmp_path / "more"))
    sources = [str(file), tmp_path / "parts", tmp_path / "hive", ds.dataset(file)]
    sources += [ds.dataset(pa.Table.from_pandas(rows)), more.filter(ds.field("count") >= 0)]
    sources.append(write(rows, tmp_path / "one group", row_group_size=900))

    def fit(source):
        return quick(NeuroTreeRegressor).fit_dataset(source, "y", sample_rows=200)

    expected = fit(file).predict(rows)
    for source in sources:
        model = fit(source)
        assert_array_equal(model.predict(rows), expected)
        assert_allclose(model.predict(source), expected, atol=1e-12)


def test_prediction_holds_one_chunk_at_a_time(path, monkeypatch):
    rows = frame()
    model = quick(NeuroTreeRegressor).fit(rows.drop(columns="y"), rows.y)
    chunks, tables, alive = parquet.ParquetSource.chunks, [], []

    def watched(*arguments):
        for first, table in chunks(*arguments):
            tables.append(weakref.ref(table))
            alive.append(sum(each() is not None for each in tables))
            yield first, table

    monkeypatch.setattr(parquet.ParquetSource, "chunks", watched)
    assert_allclose(model.predict(write(rows, path), offset=rows.y), model.predict(rows) + rows.y)
    assert len(alive) > 5
    assert max(alive) <= 2
    assert torch.equal(model.to_tensor(path).nan_to_num(), model.to_tensor(rows).nan_to_num())
    assert model.predict(write(rows[:0], path)).shape == (0,)
    with pytest.raises(ValueError, match=r"X lacks the columns \['day'\]"):
        model.predict(write(rows.drop(columns="day"), path))


def test_weights_and_offsets_count_alike_in_every_chunk(path):
    rng = np.random.default_rng(0)
    late, exposure = np.arange(4000) >= 2000, rng.uniform(1, 4, 4000)
    rows = pd.DataFrame({"x": 0, "weight": np.where(late, 3.0, 1.0), "log": np.log(exposure)})
    rows["claims"] = rng.poisson(exposure * np.where(late, 5, 1))
    rows.loc[:299, ["weight", "claims"]] = [0, 10**9]
    model = quick(NeuroTreeRegressor, loss="poisson", max_epochs=5)
    model.fit_dataset(write(rows, path), "claims", sample_weight="weight", offset="log")
    assert model.n_features_in_ == 1
    assert model.predict(rows[:1], 0)[0] == pytest.approx((1700 + 6000 * 5) / 7700, rel=0.04)


def test_balanced_classes_in_a_sorted_file(path):
    rows = pd.DataFrame({"x": 0, "y": np.arange(3000) >= 2400})
    model = quick(NeuroTreeClassifier, class_weight="balanced")
    model.fit_dataset(write(rows, path), "y", sample_rows=1500)
    assert model.predict_proba(rows[:1])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_several_targets_chosen_columns_an_eval_set_and_saving(path, tmp_path, monkeypatch):
    # `history_` scores a network before the intercept's last move.
    monkeypatch.setattr(
        "deeptlf_kernels.estimators.fitting.committee.balanced", lambda fitted, *_: fitted
    )
    rows, held = (each.assign(z=-each.y) for each in (frame(600), frame(200, 1)))
    model = quick(DeepTLFRegressor).fit_dataset(
        write(rows, path),
        ["y", "z"],
        columns=["town", "size"],
        eval_set=write(held, tmp_path / "held"),
    )
    prediction = model.predict(held[["size", "town"]])
    best = min(record["valid_loss"] for record in model.history_)
    assert mean_squared_error(held[["y", "z"]], prediction) == pytest.approx(best, rel=1e-4)
    model.save(tmp_path / "model")
    for copy in (load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict(held), prediction)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_given_ensemble(frozen, path, tmp_path):
    rows = frame(600)[["size", "count", "town", "y"]].astype({"town": "category"})
    booster = xgb.XGBRegressor(n_estimators=10, max_depth=3, n_jobs=1, enable_categorical=True)
    if frozen:
        booster = FrozenEstimator(booster.fit(rows.drop(columns="y"), rows.y))
    model = quick(DeepTLFRegressor, estimator=booster, use_columns=False, max_epochs=8)
    model.fit_dataset(write(rows, path), "y", sample_rows=300, checkpoint_dir=tmp_path / "run")
    assert model.score(rows.drop(columns="y"), rows.y) > 0.6
    assert_allclose(model.predict(path), model.predict(rows.drop(columns="y")), atol=1e-12)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({}, {"target": "Y"}, r"lacks the columns \['Y'\]"),
        ({}, {"target": np.zeros(3)}, "target must name columns"),
        ({}, {"sample_weight": np.ones(900)}, "sample_weight must name columns"),
        ({}, {"columns": ["size", "y"]}, "'y', which is the target"),
        ({}, {"sample_rows": 0}, "sample_rows"),
        ({"y": np.nan}, {}, "column 'y' contains NaN.*row 877"),
        ({"y": np.inf}, {}, "column 'y' contains NaN, infinity.*row 877"),
        ({"count": -1}, {"sample_weight": "count"}, "in the rows.*must not be negative"),
    ],
)
def test_bad_rows_and_arguments_are_named(change, arguments, message, path):
    rows = frame(900)
    for name, value in change.items():
        rows.loc[877, name] = value
    with pytest.raises((TypeError, ValueError), match=message):
        quick(NeuroTreeRegressor).fit_dataset(
            write(rows, path), **{"target": "y", "sample_rows": 20, **arguments}
        )


def test_bad_sources_are_named(path, tmp_path):
    model, rows = quick(NeuroTreeRegressor), frame(50)
    rows.to_csv(tmp_path / "rows.csv")
    (tmp_path / "cut").write_bytes(write(rows, path).read_bytes()[:-20])
    (tmp_path / "page").write_bytes(b"PAR1" + b"\xff" * 50 + path.read_bytes()[54:])
    for source, message in [
        (tmp_path / "page", "page cannot be read"),
        (rows, "use fit"),
        (tmp_path / "rows.csv", "rows.csv cannot be read: .*not a parquet file"),
        (tmp_path / "cut", "cut cannot be read"),
        (tmp_path / "absent", "absent"),
        (write(rows[:0], path), "source has no rows"),
        (write(rows[["y"]], tmp_path / "alone"), "no columns to learn from"),
    ]:
        with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
            model.fit_dataset(source, "y")
    many = write(pd.DataFrame({"x": 0, "y": np.arange(10_001)}), path, row_group_size=None)
    with pytest.raises(ValueError, match="more than 10,000 classes"):
        quick(NeuroTreeClassifier).fit_dataset(many, "y")
    with pytest.raises(TypeError, match="use fit_dataset"):
        model.fit(path, rows.y)


@pytest.mark.parametrize("key", ["count", "open", "colour"])
def test_a_folder_that_polars_partitioned(key, tmp_path):
    X, y = problem(NeuroTreeRegressor, 60)
    frame = pl.from_pandas(X.assign(y=y)).with_columns(pl.col("colour").cast(pl.Categorical))
    frame.write_parquet(tmp_path / "rows", partition_by=key)
    model = quick(NeuroTreeRegressor).fit_dataset(tmp_path / "rows", "y")
    assert list(model.feature_names_in_) == list(X.columns)
    assert_allclose(np.sort(model.predict(tmp_path / "rows")), np.sort(model.predict(X)))


def test_folders_above_the_source_are_no_columns(tmp_path):
    X, y = problem(NeuroTreeRegressor, 60)
    (tmp_path / "run=3").mkdir()
    X.assign(y=y).to_parquet(tmp_path / "run=3" / "rows.parquet")
    for source in (tmp_path / "run=3" / "rows.parquet", tmp_path / "run=3"):
        model = quick(NeuroTreeRegressor).fit_dataset(source, "y")
        assert list(model.feature_names_in_) == list(X.columns)
