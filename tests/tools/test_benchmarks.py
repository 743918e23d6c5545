"""The kernels' benchmarks run, on their smallest shapes. No time is judged."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from threadpoolctl import threadpool_limits

from benchmarks import (
    accuracy,
    boosters,
    datasets,
    defaults,
    deploy,
    explanations,
    gpu,
    kernels,
    modules,
    raw_rows,
    reading,
    sweep,
    updates,
    workloads,
)
from tests.estimators.common import table
from tests.runtime import shops


@pytest.fixture(autouse=True)
def usual_threads(set_threads):
    """The commands set the threads of their process."""
    with threadpool_limits():
        yield


@pytest.mark.parametrize("case", gpu.cases("cpu", tiny=True), ids=lambda case: case.name)
def test_what_a_gpu_times_agrees_with_its_rival(case):
    workloads.check(replace(case, rivals=case.rivals[:1]).workload())


def test_a_rival_that_disagrees_is_refused():
    calls = {"kernel": lambda: [torch.ones(2)], "wrong": lambda: [torch.tensor([1, 1.001])]}
    with pytest.raises(AssertionError, match="wrong"):
        workloads.check(workloads.Workload(calls, 1, 1))


@pytest.mark.parametrize("family", ["NeuroTree", "DeepTLF"])
def test_the_timed_fit_learns(family):
    figures = gpu.fit(family, "cpu", rows=500)
    assert figures["r2"] > 0.5 and figures["fit"] > 0


@pytest.mark.parametrize("name", boosters.CASES)
def test_each_booster_is_timed_beside_its_library_and_only_true_rivals(name):
    case = boosters.CASES[name]._replace(options={"n_estimators": 3})
    x = np.random.default_rng(0).standard_normal((60, 3), np.float32)
    model = boosters.fit(case, x, x.argmax(1) if name == "classes" else x[:, 0] > 0)
    true = {"true": getattr(model, "predict_proba", model.predict)}
    times = boosters.compare(case.library, model, [x[:1], x[1:]], true, budget=0)
    assert list(times) == ["TreeModel", "HardForest", "library", "true"]
    assert min(times.values()) > 0
    with pytest.raises(AssertionError, match="wrong does not predict"):
        boosters.compare(case.library, model, [x], {"wrong": lambda rows: rows}, budget=0)


@pytest.mark.parametrize("library", raw_rows.LIBRARIES)
def test_raw_rows_are_timed_only_where_the_predictions_agree(library):
    X, y = shops.table(100)
    model, own = raw_rows.fit(library, X, y > 2, n_trees=3)
    for ours, theirs in raw_rows.inputs(X[:3], 70).values():
        assert min(raw_rows.compare(model, own, ours, theirs, budget=0).values()) > 0
    with pytest.raises(AssertionError):
        raw_rows.compare(model, lambda rows: 1 - own(rows), [X], [X], budget=0)


def test_kernels_writes_measurements_and_no_verdict(tmp_path, capsys):
    path = tmp_path / "kernels.json"
    kernels.main(["--only", "encode 1 x", "--no-compile", "--seconds", "0", "--json", str(path)])
    (case,) = json.loads(path.read_text())["cases"]
    assert case["seconds"].keys() == {"kernel", "eager", "eager, to bools"}
    assert min(case["seconds"].values()) > 0
    assert "target" not in path.read_text() + capsys.readouterr().out


def test_sweep_writes_its_points_and_a_plot(tmp_path):
    sweep.main(["--only", "hard_forest depth", "--seconds", "0", "--out", str(tmp_path)])
    points = json.loads((tmp_path / "sweep.json").read_text())["points"]
    assert [point["depth"] for point in points] == sweep.AXES["depth"]
    assert all(point["kernel"] > 0 and point["eager"] > 0 for point in points)
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_reading_prints_a_row_for_each_shape(monkeypatch, capsys):
    monkeypatch.setattr(reading, "SHAPES", [(2, 1, 3)])
    reading.main(["--seconds", "0"])
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 2 | 1 | 3 | ")


@pytest.fixture
def tables(tmp_path):
    X, y = table(100)
    X.assign(y=y, exposure=1.0, claims=(y > 0) * 2).to_parquet(tmp_path / "rows.parquet")
    entry = {"file": "rows.parquet", "task": "regression", "target": "claims", "drop": ["y", "day"]}
    (tmp_path / "datasets.json").write_text(json.dumps({"adult": entry | {"exposure": "exposure"}}))
    return tmp_path


def test_accuracy_resumes_and_fills_its_page(tables, monkeypatch):
    monkeypatch.setattr(accuracy, "workers", lambda _: ThreadPoolExecutor(1))
    page, results = tables / "page.md", tables / "results.json"
    page.write_text("Before\n<!-- loss -->\nstale\n<!-- end -->\nAfter\n")
    command = ["--data", str(tables), "--results", str(results), "--page", str(page), "--models"]
    accuracy.main([*command, "xgboost", "--threads", "1"])
    first = accuracy.read(results)
    accuracy.main([*command, "xgboost", "lightgbm"])
    second = accuracy.read(results)
    assert first.items() < second.items()
    losses = (second[f"adult/{model}/0"]["loss"] for model in ("xgboost", "lightgbm"))
    assert (
        "| adult | {:#.4g} | {:#.4g} |\n\n<!-- end -->\nAfter".format(*losses) in page.read_text()
    )
    assert "stale" not in page.read_text()


def test_one_job_records_the_bags_and_their_blend(tables, monkeypatch):
    monkeypatch.setattr(accuracy, "workers", lambda _: ThreadPoolExecutor(1))
    monkeypatch.setattr("benchmarks.accuracy_rivals.ROUNDS", 5)
    results = tables / "results.json"
    accuracy.main(["--data", str(tables), "--results", str(results), "--models", "bagged_blend"])
    *bags, blend = sorted(accuracy.read(results).values(), key=lambda result: result["fit_s"])
    assert len(bags) == 3 and blend["fit_s"] >= sum(bag["fit_s"] for bag in bags)
    assert blend["loss"] < max(bag["loss"] for bag in bags)


def test_a_setting_is_scored_without_the_test_rows(tables):
    data = datasets.load(tables, "adult")
    parts = [*defaults.validation_split(data), accuracy.split(data, 0)[1]]
    assert sorted(row for part in parts for row in part) == list(range(100))


def test_updates_are_scored_on_the_rows_that_follow(tmp_path, capsys):
    X, y = table(400)
    late = X.day > X.day.quantile(0.6)
    X.assign(y=y + 5 * late).to_parquet(tmp_path / "rows.parquet")
    entry = {"file": "rows.parquet", "task": "regression", "target": "y"}
    (tmp_path / "datasets.json").write_text(json.dumps({"rows": entry}))
    updates.main(["--data", str(tmp_path), "--tables=rows", "--models=NeuroTree", "--networks=1"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == ["XGBoost", "NeuroTree"]
    assert all(float(row[3]) < float(row[2]) / 3 for row in rows)


def test_deploy_prints_each_way_beside_xgboost(monkeypatch, capsys):
    monkeypatch.setattr(deploy, "TRAINING_ROWS", 100)
    monkeypatch.setattr(deploy, "BATCH_ROWS", 8)
    deploy.main(["--only=NeuroTree", "--networks=1", "--epochs=1", "--seconds=0", "--onnx"])
    rival, native, exported = (
        row.split(" | ") for row in capsys.readouterr().out.splitlines()[-3:]
    )
    assert (rival[0], rival[2]) == ("| XGBoost, inplace_predict", "1.00")
    assert (native[0], exported[0]) == ("| NeuroTree, predict_proba", "| NeuroTree, ONNX Runtime")


def test_modules_prints_its_three_tables(capsys):
    modules.main(["--steps", "2", "--seconds", "0", "--classes", "3"])
    out = capsys.readouterr().out
    assert out.count("--:|\n") == 3 and "| `HardForest` |" in out and "nan" not in out


def test_explanations_are_timed_beside_rivals_that_give_the_same_values(tmp_path, capsys):
    x = np.random.default_rng(0).standard_normal((120, 3))
    pd.DataFrame(x, columns=list("abc")).assign(y=1 * (x[:, 0] > 0)).to_parquet(tmp_path / "x.pq")
    entry = {"file": "x.pq", "task": "binary", "target": "y"}
    (tmp_path / "datasets.json").write_text(json.dumps({"higgs": entry}))
    explanations.main([str(tmp_path), "--trees=3", "--rows=8", "--seconds=0"])
    rivals = [
        row.split(" | ")[4] for row in capsys.readouterr().out.splitlines() if ", " in row[:12]
    ]
    assert {rival.split()[0] for rival in rivals} >= {"XGBoost", "shap", "LightGBM", "CatBoost"}
    with pytest.raises(AssertionError, match="wrong gives other values"):
        explanations.seconds(explanations.Race("", 1, lambda: x, "wrong", lambda: x + 0.01), 0)
