"""The three families with `device="auto"` on a real GPU. Only the Hybrid's fit needs XGBoost."""

import json
import pickle
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import deeptlf_kernels as dk
from tests.estimators.common import FIXTURES, fixture_rows, scores

STORED = json.loads((FIXTURES / "expected.json").read_bytes())


def problem(family):
    """A regressor, and a table with gaps and a column of many labels."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(400, 2)), rng.integers(12, size=400)])
    y = X[:, 0] + X[:, 2] % 2
    X[::9, 1] = np.nan
    settings = {"n_networks": 1, "max_epochs": 10, "learning_rate": 0.02, "random_state": 0}
    if family == "DeepTLF on a given forest":
        forest = dk.Forest.from_arrays([0, 0, 1], [-0.5, 0.5, 0], [True] * 3)
        return dk.DeepTLFRegressor(forest, hidden_sizes=(16,), **settings), X, y
    if family != "NeuroTree":
        pytest.importorskip("xgboost")
    return getattr(dk, f"{family}Regressor")(categorical_features=[2], **settings), X, y


def devices(model):
    return {weight.device.type for weight in model.module_.parameters()}


@pytest.mark.parametrize("name", STORED["predictions"])
def test_a_stored_model_predicts_and_has_the_gradients_of_the_cpu(triton_device, name):
    """These hold forests that XGBoost grew, and the Hybrids have a member of every family.

    It also runs without a GPU, so that it cannot fall behind the estimators unseen.
    """
    model, on_cpu = dk.load(FIXTURES / name), dk.load(FIXTURES / name, "cpu")
    assert devices(model) == {triton_device}
    rows = fixture_rows(STORED["rows"], model, name)
    assert_allclose(
        scores(model, rows, offset=0), STORED["predictions"][name], rtol=1e-4, atol=1e-4
    )

    def gradients(model, device):
        module, x = model.module_.requires_grad_(), model.to_tensor(rows).repeat(50, 1).to(device)
        total = module(x).square().mean()
        found = torch.autograd.grad(total, list(module.parameters()), materialize_grads=True)
        return torch.cat([gradient.flatten().cpu() for gradient in found])

    ours, expected = gradients(model, triton_device), gradients(on_cpu, "cpu")
    assert (ours - expected).abs().max() < 1e-3 * expected.abs().max()


@pytest.mark.parametrize("family", ["NeuroTree", "DeepTLF on a given forest", "DeepTLF", "Hybrid"])
def test_fit_then_save_pickle_and_export(gpu, family, tmp_path):
    model, X, y = problem(family)
    assert devices(model.fit(X, y)) == {gpu}
    assert model.score(X, y) > 0.6
    path, expected = tmp_path / "model", model.predict(X)
    model.save(path)
    for again in (dk.load(path), dk.load(path, "cpu"), pickle.loads(pickle.dumps(model))):
        assert_allclose(again.predict(X), expected, atol=1e-4)

    runtime, _ = map(pytest.importorskip, ["onnxruntime", "onnxscript"])
    model.export_onnx(path)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_allclose(session.run(None, {"x": model.to_tensor(X).numpy()})[0], expected, atol=1e-3)


@pytest.mark.parametrize("family", ["NeuroTree", "DeepTLF on a given forest"])
def test_fit_dataset_resumes(gpu, family, tmp_path):
    arrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
    (model, X, y), source = problem(family), tmp_path / "rows.parquet"
    parquet.write_table(arrow.table([*X.T, y], names=list("abcy")), source)
    for epochs in (2, 10):
        model.set_params(max_epochs=epochs)
        model.fit_dataset(source, "y", sample_rows=200, checkpoint_dir=tmp_path / "checkpoints")
    assert devices(model) == {gpu}
    assert model.score(source, y) > 0.6


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["NeuroTree", "DeepTLF on a given forest"])
def test_more_steps_wait_for_the_gpu_no_more_often(family):
    model, X, y = problem(family)
    model.set_params(max_epochs=2).fit(X, y)

    def waits(batch_size):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                model.set_params(batch_size=batch_size).fit(X, y)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    # Some 80 steps against 4. Copying the table to the GPU is itself a wait.
    assert 0 < waits(8) < waits(200) + 20
