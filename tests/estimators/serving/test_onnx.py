"""`export_onnx`, judged by running the file in ONNX Runtime on rows that it has not seen."""

import copy
import datetime
import json
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

import deeptlf_kernels as dk
from deeptlf_kernels.estimators import onnx as onnx_export
from deeptlf_kernels.estimators.onnx import graph
from deeptlf_kernels.ops.onnx import FORMS
from tests.estimators.common import problem, quick, scores, table
from tests.kernels.onnx.runtime import open_session

X, SIGNAL = table()
# An export takes seconds, so each estimator stands for a different task and architecture.
CASES = {
    dk.DeepTLFClassifier: (np.digitize(SIGNAL, [-0.5, 0.5]) * 10, {"n_networks": 2}),
    dk.DeepTLFRegressor: (np.exp(SIGNAL).round(), {"loss": "poisson", "activation": "swish"}),
    dk.NeuroTreeClassifier: (np.where(SIGNAL > 0, "sí", "no"), {"oblivious": True}),
    dk.NeuroTreeRegressor: (np.c_[SIGNAL, -SIGNAL], {"loss": "gaussian", "n_layers": 2}),
    dk.HybridClassifier: (SIGNAL > 0, {"members": ("booster", "mlp")}),
    # Prices, which float32 cannot give to four decimals. Without a split, all families are kept.
    dk.HybridRegressor: (3e5 + 1e5 * SIGNAL, {"validation_fraction": 0}),
}


@pytest.fixture(scope="module", params=CASES, ids=lambda kind: kind.__name__)
def exported(request, tmp_path_factory):
    y, settings = CASES[request.param]
    folder = tmp_path_factory.mktemp("onnx")
    model = quick(request.param, **settings).fit(X, y)
    model.save(folder / "model")
    dk.load(folder / "model").export_onnx(folder / "model.onnx")
    return model, folder / "model.onnx", open_session(folder / "model.onnx")


def new_rows(n=300):
    """Gaps in every column, unseen labels, and numbers far outside training."""
    rows, rng = table(n, seed=1)[0], np.random.default_rng(0)
    rows.loc[1::5, "town"], rows.loc[2::7, "colour"] = "Atlantis", "mauve"
    rows["size"] = rows["size"].mask(rng.random(n) < 0.1, rng.choice([np.inf, -np.inf, 1e30], n))
    return rows.mask(rng.random(rows.shape) < 0.15)


def metadata(session):
    return {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}


def assert_reproduces(session, model, rows, x=None):
    (found,) = session.run(None, {"x": model.to_tensor(rows).numpy() if x is None else x})
    expected = scores(model, rows)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("n_rows", [0, 1, 2, graph.BLOCK_ROWS, graph.BLOCK_ROWS + 1, 1001])
def test_predictions_at_any_batch_size(exported, n_rows):
    model, _, session = exported
    assert_reproduces(session, model, new_rows(1001)[:n_rows])


def test_the_graph_is_standard(exported):
    model, path, session = exported
    onnx.checker.check_model(path, full_check=True)
    stored = onnx.load(path)
    assert [opset.domain for opset in stored.opset_import] == [""] and not stored.functions
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("x", ["rows", X.shape[1]])]
    name = "probabilities" if hasattr(model, "classes_") else "prediction"
    assert [(y.name, y.shape[0]) for y in session.get_outputs()] == [(name, "rows")]
    assert str(Path(dk.__file__).parent).encode() not in path.read_bytes()


def test_the_metadata_is_enough_to_make_the_input(exported):
    model, _, session = exported
    rows, meta, columns = new_rows(), metadata(session), []
    assert meta["column_names"] == list(X.columns)
    assert meta["categories"]["colour"] == ["blü", "green", "red"]
    assert meta.get("classes", []) == list(getattr(model, "classes_", []))
    for name in meta["column_names"]:
        values = rows[name]
        if name in meta["categories"]:
            columns.append(values.map({k: j for j, k in enumerate(meta["categories"][name])}))
            continue
        number = meta["numbers"][name]
        if number["kind"] == "date":
            values = (values - pd.Timestamp(0)).dt.total_seconds()
        columns.append((values.astype(float) - number["origin"]) / number["scale"])
    assert_reproduces(session, model, rows, np.stack(columns, axis=1).astype(np.float32))


def test_the_recipe_of_the_docs_makes_the_input_and_the_graph_its_calendar(tmp_path):
    when = pd.Series(pd.date_range("2021-01-01", periods=5000, freq="229min", tz="Asia/Tokyo"))
    k = np.arange(len(when))
    rows = pd.DataFrame({"when": when, "grade": k % 4, "half": k % 3 / 2, "flag": k % 2 > 0})
    rows = rows.assign(wait=when - when[0], id=k.astype("U"))
    declared = ["grade", "half", "flag", "id"]
    model = quick(dk.NeuroTreeRegressor, max_epochs=1, categorical_features=declared)
    with pytest.warns(UserWarning, match="'id'.* ignored"):
        model.fit(rows, when.dt.day_of_week + when.dt.day + when.dt.hour)
    model.export_onnx(tmp_path / "model.onnx")
    meta = metadata(session := open_session(tmp_path / "model.onnx"))
    assert meta["column_names"] == list(rows.columns)

    page = (Path(__file__).parents[3] / "docs/deploy.md").read_text()
    recipe = {"metadata": meta, "np": np, "dt": datetime}
    exec(page[page.index("def cell(") : page.index("x = np.float32([row(")], recipe)
    seconds = pd.to_timedelta(np.random.default_rng(0).integers(-2e9, 2e9, 200), "s")
    other_years = rows[:200].assign(when=when[0] + seconds)
    # With a gap, integers become floats.
    for some in (rows[:200], rows[:200].shift(), other_years):
        x = np.float32([recipe["row"](record) for record in some.to_dict("records")])
        whole = model.to_tensor(some).numpy()
        np.testing.assert_array_equal(x, whole[:, :-4])
        assert_reproduces(session, model, some, x)
        assert_reproduces(session, model, some, whole)
    for width in (5, 7, 11):
        with pytest.raises(Exception, match="cannot be reshaped"):
            session.run(None, {"x": np.zeros((3, width), np.float32)})


def test_a_frozen_ensemble_keeps_its_precision_and_labels(tmp_path):
    """Float32 would merge these timestamps, in the forest and in the network's own columns."""
    grades = pd.CategoricalDtype(["low", "high"], ordered=True)
    rows = X[["size"]].assign(
        time=1.7e9 + 300 * SIGNAL,
        grade=X["open"].map({False: "low", True: "high"}).astype(grades),
        town=X["town"].astype("category"),
    )
    booster = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1).fit(rows, SIGNAL)
    model = quick(dk.DeepTLFRegressor, estimator=FrozenEstimator(booster)).fit(rows, SIGNAL)
    model.export_onnx(tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    assert session.get_inputs()[0].type == "tensor(double)"
    assert_reproduces(session, model, rows.assign(time=rows["time"] + 0.5, town=new_rows()["town"]))
    towns = sorted(set(X["town"]))
    assert metadata(session)["categories"] == {"grade": ["low", "high"], "town": towns}


def test_a_frozen_catboosts_metadata_says_which_columns_it_derives(tmp_path):
    rows = X[["size", "town"]].fillna(0)
    booster = catboost.CatBoostRegressor(5, cat_features=["town"], allow_writing_files=False)
    frozen = FrozenEstimator(booster.fit(rows, SIGNAL, verbose=0))
    model = quick(dk.DeepTLFRegressor, estimator=frozen, new_rows=True).fit(rows, SIGNAL)
    model.export_onnx(tmp_path / "model.onnx")
    meta, x = metadata(session := open_session(tmp_path / "model.onnx")), model.to_tensor(rows)
    kinds = [meta["numbers"][name]["kind"] for name in meta["column_names"]]
    assert kinds == ["number", "empty", *["derived"] * (x.shape[1] - 2)] and len(kinds) > 2
    assert x[:, 1].isnan().all()
    assert_reproduces(session, model, rows)


def test_a_table_with_nothing_to_split_on(tmp_path):
    rows = pd.DataFrame({"constant": 1.0, "empty": None}, X.index)
    model = quick(dk.HybridRegressor, validation_fraction=0).fit(rows, SIGNAL)
    model.export_onnx(tmp_path / "model.onnx")
    assert_reproduces(open_session(tmp_path / "model.onnx"), model, rows)


@pytest.fixture
def small():
    return quick(dk.NeuroTreeRegressor, max_epochs=1).fit(*problem(dk.NeuroTreeRegressor))


def test_two_threads_export_at_once_and_one_model_is_altered(small, tmp_path):
    altered = copy.deepcopy(small)
    altered.module_ = torch.nn.Sequential(altered.module_.train(), torch.nn.ELU())
    models, filters = {tmp_path / "a": small, tmp_path / "b": altered}, list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda path: models[path].export_onnx(path), models))
    assert warnings.filters == filters and not torch.compiler.is_compiling()
    assert small._fitted.program
    for path, model in models.items():
        assert_reproduces(open_session(path), model, X)


def test_a_graph_that_disagrees_is_refused_and_the_old_file_kept(small, tmp_path, monkeypatch):
    neurotree = FORMS["neurotree"]

    def wrong(x, weight, bias, leaves):
        return neurotree(x, weight, bias, leaves + 0.01)

    monkeypatch.setitem(FORMS, "neurotree", wrong)
    (path := tmp_path / "model.onnx").write_text("old")
    before = small.predict(X)
    with pytest.raises(ValueError, match=r"differs from the estimator by 0\.0"):
        small.export_onnx(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(small.predict(X), before)


def test_a_model_too_large_for_one_file(monkeypatch):
    monkeypatch.setattr(graph, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="one ONNX file holds 100"):
        graph.to_model(torch.nn.Linear(6, 6).double(), torch.ones(3, 6).double(), "y", 6)


@pytest.mark.parametrize("package", onnx_export._PACKAGES)
def test_a_missing_package_is_named(small, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"onnx extra: pip install {package}"):
        small.export_onnx(tmp_path / "model.onnx")


def test_unfitted(tmp_path):
    with pytest.raises(NotFittedError):
        dk.HybridClassifier().export_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("kind", "y", "settings"),
    [
        (dk.HybridRegressor, SIGNAL, {"loss": "quantile", "members": ("booster", "mlp")}),
        (dk.DeepTLFClassifier, np.c_[SIGNAL > 0, SIGNAL < 1], {}),
    ],
    ids=["quantiles", "labels"],
)
def test_constrained_models_of_several_outputs(kind, y, settings, tmp_path):
    model = quick(kind, monotonic_cst={"size": 1}, validation_fraction=0, **settings).fit(X, y)
    model.export_onnx(tmp_path / "model.onnx")
    assert_reproduces(open_session(tmp_path / "model.onnx"), model, new_rows())
