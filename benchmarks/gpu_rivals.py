"""XGBoost's GPU predictor and NVIDIA's FIL, given the trees, leaves and rows of a workload.

Both wait for the GPU, so no graph can hold them, and they are timed by the whole call. FIL is now
the package `nvforest`. Given CPU tensors, as in the tests, they run on the CPU.
"""

import functools
import json
import tempfile
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deeptlf_kernels import Forest

from .measure import Call
from .workloads import Workload, xgboost_model


def obstacle(library: str, device: str) -> str | None:
    """Why the library cannot be timed here."""
    needed = ["nvforest"] if library == "FIL" else ["xgboost", *["cupy"] * (device == "cuda")]
    if missing := [name for name in needed if not find_spec(name)]:
        return f"it needs {' and '.join(missing)}"
    if library == "XGBoost" and device == "cuda":
        import xgboost

        return None if xgboost.build_info()["USE_CUDA"] else "this XGBoost is built without CUDA"
    return None


def prepared(library: str, workload: Workload) -> Call:
    """The library's call, once it has given the kernel's result."""
    x, forest, leaves, *cover = workload.inputs
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        file.write(json.dumps(_model(forest, leaves, *cover)))
        file.flush()
        call = _fil(file.name, x) if library == "FIL" else _xgboost(file.name, x, bool(cover))
    (ours,), theirs = workload.calls["kernel"](), torch.as_tensor(call()).cpu()
    slack = 2e-4 * float(ours.abs().max())
    torch.testing.assert_close(theirs.reshape(ours.shape), ours.cpu(), rtol=0, atol=slack)
    return call


def _model(forest: Forest, leaves: Tensor, cover: Tensor | None = None) -> dict[str, Any]:
    """The trees must be complete, as `workloads.generated` makes them."""

    def by_tree(*parts: Tensor) -> np.ndarray:
        return np.hstack([part.cpu().view(forest.n_trees, -1) for part in parts])

    feature = by_tree(forest.feature, forest.feature.new_zeros(forest.n_leaves))
    weight = None if cover is None else by_tree(cover)
    return xgboost_model(feature, by_tree(forest.threshold, leaves), forest.n_features, weight)


def _rows(x: Tensor) -> Any:
    if x.is_cpu:
        return x.numpy()
    import cupy

    return cupy.asarray(x)


def _xgboost(path: str, x: Tensor, explains: bool) -> Call:
    import xgboost

    booster = xgboost.Booster({"device": x.device.type}, model_file=path)
    if explains:  # this takes only a DMatrix, which is made outside the timing
        return functools.partial(booster.predict, xgboost.DMatrix(_rows(x)), pred_contribs=True)
    return functools.partial(booster.inplace_predict, _rows(x))


def _fil(path: str, x: Tensor) -> Call:
    import nvforest

    device = "gpu" if x.is_cuda else "cpu"
    model = nvforest.load_model(path, model_type="xgboost_json", device=device)
    # It chooses its layout and its chunks by trial, on these very rows.
    return functools.partial(model.optimize(data=_rows(x)).predict, _rows(x))
