"""`device="auto"` on a real GPU. Nothing here needs a tree library."""

import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose

import deeptlf_kernels as dk
from deeptlf_kernels.training.ranks import ALONE, join

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every = pytest.mark.parametrize("family", ["DeepTLF", "NeuroTree"])


def problem(family):
    """A regressor, and a table with gaps and a column of many labels."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(400, 2)), rng.integers(12, size=400)])
    y = X[:, 0] + X[:, 2] % 2
    X[::9, 1] = np.nan
    settings = {"n_networks": 1, "max_epochs": 10, "learning_rate": 0.02, "random_state": 0}
    if family == "DeepTLF":
        forest = dk.Forest.from_arrays([0, 0, 1], [-0.5, 0.5, 0], [True] * 3)
        return dk.DeepTLFRegressor(forest, hidden_sizes=(16,), **settings), X, y
    return dk.NeuroTreeRegressor(n_trees=8, categorical_features=[2], **settings), X, y


@pytest.fixture
def own_group(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("own_group")
def test_a_gpu_without_an_index_joins_the_callers_group():
    assert join(torch.device("cuda")) == ALONE


@needs_gpu
@every
def test_fit_then_save_pickle_and_export(family, tmp_path):
    model, X, y = problem(family)
    assert all(weight.is_cuda for weight in model.fit(X, y).module_.parameters())
    assert model.score(X, y) > 0.6
    path, expected = tmp_path / "model", model.predict(X)
    model.save(path)
    for again in (dk.load(path), dk.load(path, "cpu"), pickle.loads(pickle.dumps(model))):
        assert_allclose(again.predict(X), expected, atol=1e-4)

    runtime, _ = map(pytest.importorskip, ["onnxruntime", "onnxscript"])
    model.export_onnx(path)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_allclose(session.run(None, {"x": model.to_tensor(X).numpy()})[0], expected, atol=1e-3)


@needs_gpu
@every
def test_fit_dataset_resumes(family, tmp_path):
    arrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    (model, X, y), source = problem(family), tmp_path / "rows.parquet"
    parquet.write_table(arrow.table([*X.T, y], names=list("abcy")), source)
    for epochs in (2, 10):
        model.set_params(max_epochs=epochs)
        model.fit_dataset(source, "y", sample_rows=200, checkpoint_dir=tmp_path / "checkpoints")
    assert all(weight.is_cuda for weight in model.module_.parameters())
    assert model.score(source, y) > 0.6
