"""`export_onnx`: a fitted estimator as one ONNX file, tried in ONNX Runtime before it is kept."""

from __future__ import annotations

import copy
import importlib.util
import json
import os
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...fitting.fitted import Fitted
from ...storage import model_file
from ...tables.readers import SourceReader
from ...tables.schema import Schema

TOLERANCE = 1e-4
_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_PROBE_ROWS = 512


def export(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    if absent := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"export_onnx needs the onnx extra: pip install {' '.join(absent)}"
        )
    from . import graph

    path = os.fspath(path)
    classifies = fitted.target.loss.classifies
    given = _probe_rows(fitted)
    schema = fitted.reader if isinstance(fitted.reader, Schema) else None
    x = given[:, : len(schema.columns)] if schema else given
    with torch.no_grad():
        exact, fast = (_Predictor(fitted, schema, t) for t in (torch.float64, torch.float32))
        expected = exact(x).numpy()
        # Float32 is several times faster, but too coarse for a target in the thousands.
        predictor = fast if _error(fast(x).numpy(), expected) < TOLERANCE / 10 else exact
    output = "probabilities" if classifies else "prediction"
    model = graph.to_model(predictor, x[:3].clone(), output, given.shape[1])
    model.producer_name = "deeptlf_kernels"
    for key, value in _metadata(fitted, classifies).items():
        text = json.dumps(value, ensure_ascii=False, default=str)
        model.metadata_props.add(key=key, value=text.encode(errors="backslashreplace"))
    data = model.SerializeToString()
    if not (error := _error(_run(data, given), expected)) <= TOLERANCE:
        raise ValueError(
            f"cannot export to ONNX: on trial rows ONNX Runtime differs from the estimator by "
            f"{error:.2g}, and the limit is {TOLERANCE:g}"
        )
    model_file.write_bytes(path, data)


class _Predictor(torch.nn.Module):
    """`predict_proba` or `predict` from X's own columns, with the networks running in `dtype`."""

    center: Tensor
    scale: Tensor

    def __init__(self, fitted: Fitted, schema: Schema | None, dtype: torch.dtype) -> None:
        super().__init__()
        target = fitted.target
        self.committee = copy.deepcopy(fitted.module).to("cpu", dtype).eval().requires_grad_(False)
        self.target, self.schema = target, schema
        self.row_shape = fitted.classes.shape if target.loss.classifies else fitted.row_shape
        self.register_buffer("center", torch.tensor(target.center, dtype=torch.float64))
        self.register_buffer("scale", torch.tensor(target.scale, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        if self.schema and (parts := list(self.schema.calendar_parts(x, torch))):
            x = torch.cat([x, torch.stack(parts, 1).float()], 1)
        output = self.committee(x)[:, : len(self.center)].double()
        output = self.scale * output if self.target.loss.link == "identity" else output
        return self.target.prediction(self.center + output).reshape(-1, *self.row_shape)


def _probe_rows(fitted: Fitted) -> Tensor:
    """Rows of values on and between training quantiles, known codes, gaps, and far outliers."""
    reader, normalizer = fitted.reader, fitted.module.normalizer
    rng, shape = np.random.default_rng(0), (_PROBE_ROWS, len(reader.n_labels))
    x = rng.normal(size=shape) * 10 ** rng.uniform(-1, 4, shape)
    for j, knots in zip(normalizer.numbers.tolist(), normalizer.knots.cpu().numpy(), strict=True):
        places = rng.uniform(0, len(knots) - 1, _PROBE_ROWS - _PROBE_ROWS // 8)
        places[::2] = places[::2].round()
        x[_PROBE_ROWS // 8 :, j] = np.interp(places, np.arange(len(knots)), knots)
    for j, count in enumerate(reader.n_labels):
        if count:
            x[:, j] = rng.integers(count, size=_PROBE_ROWS)
    x[rng.random(shape) < 0.1] = np.nan
    wide = isinstance(reader, SourceReader) and reader.rules.conventions.keeps_float64
    return torch.from_numpy(x if wide else x.astype(np.float32))


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference; relative, times a million, where the prediction is beyond that."""
    with np.errstate(invalid="ignore"):
        error = abs(found - expected) / np.maximum(abs(expected) * 1e-6, 1)
    return float(np.where(found == expected, 0, error).max())


def _run(model: bytes, x: Tensor) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x.numpy()})[0]


def _metadata(fitted: Fitted, classifies: bool) -> dict[str, Any]:
    reader, names = fitted.reader, fitted.reader.names
    if isinstance(reader, Schema):
        categories: dict[str, Any] = {c.name: c.labels for c in reader.columns if c.labels}
        numbers: dict[str, Any] = {
            c.name: {"kind": c.kind, "origin": c.origin, "scale": c.scale}
            for c in reader.columns
            if not c.labels
        }
    else:
        rules = cast(SourceReader, reader).rules
        names = rules.tensor_names(names)
        labels = rules.labels.items()
        categories = {
            names[j]: [None if code == reader.missing else label for code, label in enumerate(held)]
            for j, held in labels
            if j not in rules.doubtful
        }
        as_it_is = {"kind": "number", "origin": 0.0, "scale": 1.0}
        numbers = {name: as_it_is for name in names if name not in categories}
    metadata: dict[str, Any] = {"column_names": names, "categories": categories, "numbers": numbers}
    if reader.missing is not None:
        metadata["missing"] = reader.missing
    return metadata | ({"classes": fitted.classes.tolist()} if classifies else {})
