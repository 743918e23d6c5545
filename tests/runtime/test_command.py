"""`python -m deeptlf_runtime` gives the library's answers, or an error and no file."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose

from deeptlf_runtime import __main__ as command
from tests import only

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age in years": np.where(RNG.random(300) < 0.1, np.nan, RNG.normal(40, 10, 300)),
        "plan": pd.Categorical(RNG.choice(list("abc"), 300), list("cab")),
        # Parquet forgets that these were categories, and they could pass for codes.
        "zone": pd.Categorical(RNG.choice([3, 1, 2], 300)),
    }
)
Y = (X["age in years"] > 40) * 1 + (X.plan == "b") + (X.zone == 2)
QUIET = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "CELLS", 500)
    rows = X.assign(id=range(300), note="unused", offset=np.linspace(-1, 1, 300))
    rows.iloc[:, ::-1].to_parquet("in.parquet", row_group_size=128)
    return tmp_path


@pytest.fixture
def booster(folder):
    model = xgboost.XGBRegressor(
        n_estimators=5, objective="count:poisson", enable_categorical=True, n_jobs=1
    )
    model.fit(X, Y).save_model("model.json")
    return model


def score(*options, model="model.json", source="in.parquet"):
    command.main([model, source, "out.parquet", *options])
    return pd.read_parquet("out.parquet")


def test_rows_keep_their_order_and_the_columns_asked_for(booster, capsys):
    out = score("--keep", "id", "plan")
    assert list(out) == ["id", "plan", "prediction"]
    assert out.id.tolist() == list(range(300)) and out.plan.tolist() == X.plan.tolist()
    assert_allclose(out.prediction, booster.predict(X), rtol=1e-5)
    assert "100%" in capsys.readouterr().err


def test_margins_with_an_offset_and_fewer_rounds(booster):
    out = score("--margin", "--base-margin=offset", "--n-rounds=2")
    expected = booster.predict(
        X, output_margin=True, base_margin=np.linspace(-1, 1, 300), iteration_range=(0, 2)
    )
    assert_allclose(out.margin, expected, atol=1e-5)


def test_lightgbm_finds_a_name_that_it_respelled():
    model = LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1, min_data_per_group=5).fit(X, Y)
    model.booster_.save_model("model.txt")
    out = score(model="model.txt")
    assert list(out) == [f"prediction_{k}" for k in range(4)]
    assert_allclose(out, model.predict_proba(X), atol=1e-6)


def test_outputs_are_named_by_their_classes():
    labels = np.array(["none", "low", "mid", "high"])[Y]
    model = CatBoostClassifier(5, cat_features=["plan", "zone"], **QUIET).fit(X, labels)
    model.save_model("model.cbm")
    out = score(model="model.cbm")
    assert list(out) == [f"prediction_{label}" for label in model.classes_]
    assert_allclose(out, model.predict_proba(X), atol=1e-6)


def test_a_model_without_names_takes_neither_the_index_nor_what_is_kept():
    x = RNG.normal(size=(50, 2))
    model = xgboost.XGBRegressor(n_estimators=3, n_jobs=1).fit(x, x[:, 0] - x[:, 1])
    model.save_model("model.json")
    rows = pd.DataFrame({"id": range(50), "a": x[:, 0], "b": x[:, 1]}, RNG.permutation(50))
    rows.to_parquet("in.parquet")
    assert_allclose(score("--keep", "id").prediction, model.predict(x), atol=1e-6)


def test_labels_that_the_model_lacks_come_from_a_file(folder):
    codes = X.assign(plan=X.plan.cat.codes, zone=X.zone.cat.codes)
    rows = xgboost.DMatrix(
        codes.to_numpy(), Y, feature_names=list(X), feature_types=["q", "c", "c"], nthread=1
    )
    model = xgboost.train({"nthread": 1}, rows, 5)
    model.save_model("model.json")
    with pytest.raises(SystemExit, match="categories"):
        score()
    (folder / "labels.json").write_text(json.dumps({"plan": list("cab"), "zone": [1, 2, 3]}))
    assert_allclose(score("--categories=labels.json").prediction, model.predict(rows), atol=1e-5)


def test_a_file_of_no_rows_gets_the_columns(booster):
    pq.write_table(pq.read_schema("in.parquet").empty_table(), "in.parquet")
    out = score("--keep", "id")
    assert (len(out), list(out)) == (0, ["id", "prediction"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.json in.parquet in.parquet", "in.parquet is an input"),
        ("model.json in.parquet link", "link is an input"),
        ("model.json in.parquet model.json", "model.json is an input"),
        ("model.json in.parquet .", "is not a file"),
        ("model.json in.parquet absent/out", "there is no folder absent"),
        ("model.json absent out", "absent is not there"),
        ("model.json . out", "is not a single file"),
        ("in.parquet model.json out", "in.parquet"),
        ("model.json model.json out", "model.json was not scored.*[Pp]arquet"),
        ("model.json cut out", "cut was not scored"),
        ("model.json narrow out", "narrow was not scored.*plan"),
        ("model.json twice out", "several columns are named 'plan'"),
        ("model.json late out --unseen=error", "batch from row 250.*'new'"),
        ("model.json late out --keep prediction", "'prediction', which is a column of the result"),
        ("model.json in.parquet out --keep key", "no column 'key'"),
        ("model.json in.parquet out --base-margin note", "base_margin"),
        ("model.json in.parquet out --categories cut", "cut is not JSON"),
    ],
)
def test_an_error_names_its_cause_and_changes_no_file(arguments, message, booster, folder):
    X.drop(columns="plan").to_parquet("narrow")
    X.assign(plan=[*X.plan[:-1], "new"], prediction=0).to_parquet("late")
    pq.write_table(pa.table(X).append_column("plan", pa.nulls(300)), "twice")
    (folder / "cut").write_bytes((folder / "in.parquet").read_bytes()[:-100])
    (folder / "link").symlink_to("in.parquet")
    (folder / "out").write_text("an earlier result")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        command.main(arguments.split())
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_memory_does_not_grow_with_a_row_group(booster, monkeypatch):
    monkeypatch.setattr(command, "CELLS", 40_000)
    rows = X.sample(1_000_000, replace=True, random_state=0, ignore_index=True)
    rows.assign(**{"age in years": RNG.random(len(rows))}).to_parquet("in.parquet")
    before, held, predict = pa.total_allocated_bytes(), [], command.TreeModel.predict

    def watched(*args, **kwargs):
        held.append(pa.total_allocated_bytes() - before)
        return predict(*args, **kwargs)

    monkeypatch.setattr(command.TreeModel, "predict", watched)
    assert len(score()) == len(rows)
    assert max(held) < 6e6  # the ages alone take 8 MB


def test_a_stopped_run_leaves_nothing(booster, folder):
    with pq.ParquetWriter("in.parquet", (rows := pa.table(X).take([0] * 10**6)).schema) as writer:
        for _ in range(10):
            writer.write_table(rows)
    before = set(folder.iterdir())
    arguments = [sys.executable, "-m", "deeptlf_runtime", "model.json", "in.parquet", "out"]
    with subprocess.Popen(arguments) as run:
        while run.poll() is None and not any(folder.glob(".out.*/*")):
            time.sleep(0.001)
        run.terminate()
    assert run.returncode == 128 + signal.SIGTERM
    assert set(folder.iterdir()) == before


def test_it_needs_the_parquet_extra_and_nothing_else(booster, folder):
    call = ("deeptlf_runtime.__main__:main", ["model.json", "in.parquet", "out.parquet"])
    with pytest.raises(AssertionError, match="needs the parquet extra"):
        only.call(["./runtime"], *call, cwd=folder)
    only.call(["./runtime[parquet]"], *call, cwd=folder)
    assert_allclose(pd.read_parquet("out.parquet").prediction, booster.predict(X), rtol=1e-5)
